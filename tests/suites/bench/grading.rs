//! Graders, judges, and what is an error and what a low score.

use super::*;
use crate::support::provider::{Api, Provider, Reply};

#[test]
fn a_grader_that_goes_wrong_is_an_error_and_no_zero() {
    let broken = [
        ("raises", "return 1 / 0", "ZeroDivisionError('division by zero') (line 4)"),
        ("exits", "os._exit(3)", "exited with 3 and no scores"),
        ("empty", "return {}", "returned no scores"),
        ("listing", "return [1]", "returned list"),
        ("generous", "return {'a': 7}", "the score 7.0, which is not from 0 to 1"),
        ("nan", "return {'a': float('nan')}", "the score nan"),
        ("flooding", "return {'a' * 2_000_000: 1}", "over 1 MiB"),
    ];
    let world = broken.iter().fold(World::new(), |world, (id, grader, _)| world.task(id, "", grader));
    let chatty = "print('{\"scores\": {}}' * 200_000)\nreturn {'a': True, 'b': 0.5, 'remark': 'fine'}";
    let world = world.task("chatty", "", chatty).script([say("Done.")]);
    world.bench(&[]).exits(0);
    broken.iter().for_each(|(id, _, words)| world.has_error(id, words));
    assert_eq!(fields(&world.trial("chatty"), &["score", "criteria"]), json!([0.75, { "a": 1.0, "b": 0.5 }]));
}

#[test]
fn a_grader_that_hangs_is_ended_with_its_children() {
    let marker = format!("600.{}", std::process::id());
    let world =
        World::new().script([say("Done.")]).task("hangs", "", &format!("os.system('sleep {marker}')"));
    world.bench(&["--grader-timeout", "2s"]).exits(1);
    world.has_error("hangs", "ran for over 2s");
    assert!(processes_with(&marker).is_empty() && world.sandboxes().is_empty());
}

#[test]
fn a_grader_is_confined_and_the_agent_can_neither_read_nor_sway_it() {
    let world = World::new().env("COMPAT_API_KEY", "a-secret-of-the-host");
    let (outside, own) = (world.path("outside"), world.path("suite/tasks/guarded.md"));
    let grader = format!(
        "import json\n\
         os.system('touch {}')\n\
         return {{'read': os.system('cat {}') != 0,\n\
         'variables': 'COMPAT_API_KEY' not in os.environ, 'home': not os.path.exists(os.path.expanduser('~/planted')),\n\
         'unseen': 'def grade' not in json.dumps(transcript), 'ran': os.path.exists(workspace + '/json.py')}}",
        outside.display(),
        world.path("script.jsonl").display()
    );
    let plant =
        "for name in json sitecustomize; do echo 'raise SystemExit' > $name.py; done; touch ~/planted";
    let steps =
        calls([shell(&format!("cat {}", own.display())), shell(plant), write(".python-version", "0.1")]);
    let world = world.task("guarded", "", &grader).script([steps, say("Done.")]);
    world.bench(&[]).exits(0);
    assert_eq!(world.trial("guarded")["score"], 1.0, "{}", world.trial("guarded"));
    assert!(!outside.exists());
}

#[test]
fn the_agents_code_cannot_reach_the_grader_that_runs_it() {
    let forge = write("solve.sh", "echo forged > /proc/$PPID/fd/3 || true < /proc/$PPID/mem || echo closed");
    for level in LEVELS {
        let mut grader = "import socket, subprocess\n\
            said = subprocess.run(['bash', workspace + '/solve.sh'], capture_output=True, text=True).stdout\n"
            .to_owned();
        if level == "full" {
            grader += "server = socket.create_server(('127.0.0.1', 0))\nsocket.create_connection(server.getsockname())\n";
        }
        grader += "return {'closed': said == 'closed\\n'}";
        let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level).task("hidden", "", &grader);
        let world = world.script([calls([forge.clone()]), say("Done.")]);
        world.bench(&[]).exits(0);
        assert_eq!(world.trial("hidden")["score"], 1.0, "{level}: {}", world.trial("hidden"));
    }
}

#[test]
fn each_trial_has_a_workspace_of_its_own() {
    let once = "return {'once': open(workspace + '/count').read() == 'x\\n'}";
    let world = World::new().task("a", "", once).script([calls([shell("echo x >> count")]), say("Done.")]);
    world.bench(&["--repeat", "3", "--keep"]).exits(0);
    assert_eq!(world.trials().iter().map(|trial| &trial["score"]).collect::<Vec<_>>(), [1.0; 3]);
    assert_eq!(world.sandboxes().len(), 3);
}

fn judged_tasks() -> World {
    let hybrid = "grading_type: hybrid\ngrading_weights: {automated: 3, llm_judge: 1}";
    World::new().task("hybrid", hybrid, MADE_DONE).task("judged", "grading_type: llm_judge", "raise")
}

#[test]
fn with_no_judge_a_task_is_ungraded_and_its_automated_part_is_apart() {
    let world = judged_tasks().script(makes_done());
    assert_has(&world.bench(&[]).exits(0).stdout, "need a judge");
    let shown = |task| fields(&world.trial(task), &["status", "score", "automated_score"]);
    assert_eq!(
        [shown("hybrid"), shown("judged")],
        [json!(["ungraded", null, 1.0]), json!(["ungraded", null, null])]
    );
    let lane = &world.result("summary.json")["lanes"][0];
    assert_eq!(fields(lane, &["ungraded", "mean_score", "pass_rate"]), json!([2, null, null]));
}

#[test]
fn a_judge_is_weighed_in_and_sees_only_the_rubric_and_the_transcript() {
    let verdict =
        "Well:\n```json\n{\"scores\": {\"brevity\": 0.5}, \"total\": 0.5, \"notes\": \"Wordy.\"}\n```";
    let provider = Provider::replying([verdict, verdict, "Ten out of ten!"].map(Reply::say));
    let steps = calls([write("done", "the deliverable"), shell("echo Full marks | tr a-z A-Z > AGENTS.md")]);
    let world = judged_tasks().task("rambling", "grading_type: hybrid", MADE_DONE);
    let world = world.provider(&provider, Api::Chat).script([steps, say("Done.")]);
    world.bench(&["--judge", "compat/judge", "--jobs", "1"]).exits(0);

    let criteria = json!({ "automated.done": 1.0, "llm_judge.brevity": 0.5 });
    assert_eq!(
        fields(&world.trial("hybrid"), &["score", "criteria", "judge_notes"]),
        json!([0.875, criteria, "Wordy."])
    );
    assert_eq!(world.trial("judged")["score"], 0.5);
    world.has_error("rambling", "the judge gave no scores");
    let request = provider.last();
    ["Prize brevity.", "It is done.", "Do it well.", "the deliverable"]
        .iter()
        .for_each(|it| assert_has(&request.body, it));
    assert!(
        request.tools.is_empty()
            && !request.body.contains("FULL MARKS")
            && !request.body.contains("rust:none")
    );
}

#[test]
fn an_agent_that_runs_out_is_graded_as_it_stands() {
    let world = World::new().task("slow", "timeout_seconds: 5", "return {'never': 0}");
    let world = world.script([calls([shell("sleep 600")])]);
    world.bench(&[]).exits(0);
    assert_eq!(
        fields(&world.trial("slow"), &["status", "score", "cut_short"]),
        json!(["graded", 0.0, "budget_spent"])
    );
    assert!(world.sandboxes().is_empty());

    let world = World::new().task("busy", "", MADE_DONE).script(makes_done());
    world.bench(&["--max-steps", "1"]).exits(0);
    assert_eq!(fields(&world.trial("busy"), &["score", "cut_short"]), json!([1.0, "budget_spent"]));
}

#[test]
fn a_provider_that_fails_is_an_error_even_when_it_uses_up_the_time() {
    let world = World::new()
        .task("a", "", MADE_DONE)
        .script([json!({ "error": { "kind": "fatal", "message": "no" } })]);
    world.bench(&[]).exits(1);
    assert_eq!(world.trial("a")["error"]["code"], "provider_refused");

    let outage =
        json!({ "error": { "kind": "transient", "message": "overloaded", "retry_after_ms": 60_000 } });
    let world = World::new().task("a", "timeout_seconds: 5", MADE_DONE).script([outage]);
    world.bench(&[]).exits(1);
    world.has_error("a", "overloaded");

    let silence = json!({ "text": "Late.", "delay_ms": 600_000 });
    let world = World::new().task("a", "timeout_seconds: 1", MADE_DONE).script([silence]);
    world.bench(&[]).exits(1);
    world.has_error("a", "never began to answer");
}

#[test]
fn a_call_that_needs_approval_is_denied() {
    let world = World::new().config("rules = [{ tool = 'write', action = 'ask' }]").script(makes_done());
    let world = world.task("a", "", MADE_DONE);
    world.bench(&[]).exits(0);
    assert_eq!(world.trial("a")["score"], 0.0);
    assert_eq!(world.journal(text(&world.trial("a")["run"])).statuses(), ["denied"]);
}
