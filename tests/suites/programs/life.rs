//! A program's start and end, and what the host's commands make of its run.

use std::fs;

use serde_json::json;

use super::*;
use crate::support::provider::{Gate, Reply};

/// A world whose program never calls its model.
fn with_script(script: &str) -> World {
    World::new().script([say("Of a loop.")]).shell_program(script)
}

#[test]
fn a_program_gets_the_prompt_word_for_word_and_its_stdout_is_the_reply() {
    let prompt = "Say \"$HOME\" `id` {model} {prompt} 'é'\n\nand stop.";
    let by_argument = with_script("printf %s \"$1\"; cat; echo noise >&2");
    let by_stdin = World::new().script([say("Unused.")]).manifest("agent = ['cat']");
    for world in [by_argument, by_stdin] {
        assert_eq!(world.cli(&["run", prompt]).exits(0).stdout, format!("{prompt}\n"));
    }
}

#[test]
fn a_manifest_gives_variables_and_files_beneath_the_runs_own() {
    let provider = Provider::replying([]);
    let world = served_by(&provider, Api::Chat).manifest(
        "\u{feff}agent = ['sh', 'agent.sh', '{model}']\r\nreadable = ['data']\r\nenv = { A = 'manifest', B = 'manifest' }\r\n",
    );
    let script = "cd \"${0%/*}\"; echo $1 $A $B; cat data; cat other || echo closed";
    for (name, content) in [("agent.sh", script), ("data", "open\n"), ("other", "open\n")] {
        fs::write(world.path("program").join(name), content).unwrap();
    }
    let ran = world.run(&["--env", "B=flag"]).exits(0);
    assert_eq!(reply(&ran), "mock manifest flag\nopen\nclosed\n");
    assert_eq!(ran.all("run.started")[0]["env"], json!(["A", "B"]));
}

#[test]
fn a_long_reply_keeps_its_end_and_says_so() {
    let ran = with_script("head -c 3000000 /dev/zero; echo end").run(&[]).exits(0);
    let reply = reply(&ran);
    assert!(reply.starts_with("[The first 1951428 bytes are left out.]\n") && reply.ends_with("\0end\n"));
}

#[test]
fn a_program_that_fails_or_is_missing_fails_the_run_with_the_cause() {
    let failed = with_script("echo half; echo broken >&2; exit 7").run(&[]).exits(1);
    assert_eq!(failed.stopped()["error"]["code"], "worker_failed");
    ["the code 7", "half", "broken"].iter().for_each(|part| assert_has(&error(&failed), part));
    let missing = with_script("").manifest("agent = ['no-such-program']").run(&[]).exits(1);
    assert_has(&error(&missing), "no-such-program did not start");
}

#[test]
fn what_a_program_could_not_honour_is_refused_before_it_starts() {
    let world = with_script("touch began").env("TURNHOST_API_KEY", KEY);
    for rule in [["--ask", "shell"], ["--deny", "shell"], ["--ask", "*"]] {
        world.run(&rule).refused(&["`shell`", "no per-call approvals"]);
    }
    world.run(&["--system", "Be brief."]).refused(&["system prompt of its own"]);
    fs::write(world.path("schema.json"), "{}").unwrap();
    world.run(&["--output-schema", "../schema.json"]).refused(&["leave --output-schema out"]);
    fs::write(world.path("schema.json"), r#"{"type": "object"}"#).unwrap();
    world.run(&["--output-schema", "../schema.json"]).refused(&["cannot be asked to correct"]);
    world.run(&["--isolation", "process"]).refused(&["worker.toml:sandbox"]);
    fs::write(world.path("long.txt"), "word ".repeat(30_000)).unwrap();
    world.run(&["--attach", "../long.txt"]).refused(&["127 KiB", "on stdin"]);
    let narrow = "[[rules]]\naction = 'deny'\ntool = 'shell'\npattern = 'rm *'";
    let mut world = world.config(narrow);
    world.run(&["--allow", "shell"]).refused(&["a rule denies `shell`"]);

    world = world.config("");
    for (manifest, cause) in [
        ("agent = []".to_owned(), "`agent` is empty"),
        ("agent = ['a']\ncommand = ['b']".to_owned(), "exactly one of"),
        ("agent = ['a']\nvisibility = 'blind'".to_owned(), "cannot be blind"),
        ("agent = ['a']\nimage = 'b'".to_owned(), "remove `image`"),
        ("agent = ['a']\ngrants = ['tools']".to_owned(), "remove `grants`"),
        ("agent = ['a']\nreadable = ['b']".to_owned(), "does not exist"),
        (format!("agent = ['a', '{KEY}']"), "host's own secrets"),
        (format!("agent = ['a']\nenv = {{ A = '{KEY}' }}"), "host's own secrets"),
    ] {
        world = world.manifest(&manifest);
        world.run(&[]).refused(&[cause]);
    }
    assert!(!world.workspace().join("began").exists());
    assert_eq!(world.shell_program("").cli(&["runs", "--json"]).exits(0).stdout, "");
}

#[test]
fn a_manifest_that_its_program_could_rewrite_is_refused() {
    let world = with_script("touch began");
    let cause = ["could rewrite its own manifest", "outside the workspace"];
    fs::copy(world.path("program/worker.toml"), world.workspace().join("own.toml")).unwrap();
    world.run(&["--worker", "own.toml"]).refused(&cause);
    let writable = format!("[sandbox]\nwritable = [{:?}]", world.path("program"));
    let world = world.config(&writable);
    world.run(&[]).refused(&cause);
    assert!(!world.workspace().join("began").exists());
}

#[test]
fn a_rule_about_another_tool_is_said_to_have_no_effect() {
    let ran = with_script("").run(&["--deny", "write"]).exits(0);
    assert!(ran.warnings().iter().any(|warning| warning.contains("deny \"write\" has no effect")));
}

#[test]
fn a_run_is_labelled_wherever_it_is_shown() {
    let provider = Provider::replying([Reply::calls([shell("ls")]).usage(100, 7)]);
    let world = served_by(&provider, Api::Chat).python_program("ask()\nprint('Done.')");
    let (words, caveats) = (
        "no per-call approvals and no recovery in mid-turn",
        json!(["no_call_approvals", "no_mid_turn_recovery"]),
    );
    let progress = world.cli(&["run", "Do the task."]).exits(0).stderr;
    [words, "· shell ls", "✓ agent python3 /"].iter().for_each(|line| assert_has(&progress, line));
    let listed = world.cli(&["runs", "--json"]).exits(0).events().remove(0);
    let run = text(&listed["run"]);
    ["show", "events"]
        .iter()
        .for_each(|command| assert_has(&world.cli(&[command, run]).exits(0).stdout, words));

    let export = |format| world.cli(&["export", run, "--format", format]).exits(0);
    let (trajectory, transcript) =
        (export("atif").events().remove(0), export("pinchbench").events().remove(0));
    let server = world.serve(&[]);
    let served = server.get(&format!("/v1/runs/{run}")).json(200);
    server.stop();
    for shown in [&listed, &world.journal(run).all("run.started")[0], &trajectory["agent"]["extra"], &served]
    {
        assert_eq!(
            (&shown["caveats"], text(&shown["isolation"]), text(&shown["visibility"])),
            (&caveats, "sandbox", "resolved")
        );
    }
    assert_eq!(
        (&transcript[1]["message"]["caveats"], &transcript[2]["message"]["usage"]["totalTokens"]),
        (&caveats, &json!(107))
    );
    let steps = &trajectory["steps"];
    assert_eq!(
        steps[2]["observation"]["results"][0]["source_call_id"],
        steps[2]["tool_calls"][0]["tool_call_id"]
    );
    assert_eq!((&steps[3]["metrics"]["prompt_tokens"], text(&steps[4]["message"])), (&json!(100), "Done.\n"));

    let key = world.cli(&["key"]).exits(0).stdout;
    for (format, has_content) in [("receipt", true), ("receipt-without-content", false)] {
        let receipt = export(format).stdout;
        assert!(
            receipt.contains("no_call_approvals") && receipt.contains("Hello") == has_content,
            "{receipt}"
        );
        fs::write(world.path("receipt"), receipt).unwrap();
        world.cli(&["verify", "../receipt", "--public-key", key.trim()]).exits(0);
    }
}

#[test]
#[ignore = "needs TEST_CHECKERS_PYTHON, which tests/run sets"]
fn harbor_takes_a_programs_trajectory() {
    let provider = Provider::replying([Reply::calls([shell("ls")]), Reply::say("Hi").then_cut_off()]);
    let world = served_by(&provider, Api::Chat).python_program("ask()\nask(n=2)\nask(stream=True)");
    let run = world.run(&[]).exits(0).id();
    fs::write(
        world.path("trajectory.json"),
        world.cli(&["export", &run, "--format", "atif"]).exits(0).stdout,
    )
    .unwrap();
    world.validate_trajectory("../trajectory.json").exits(0);
}

#[test]
fn a_crash_never_runs_a_program_again_unasked_and_hides_nothing_that_it_spent() {
    for (decision, code, log) in [("approve", 0, "began\nbegan\n"), ("deny", 1, "began\n")] {
        let provider = Provider::replying([Reply::say("Hm").then_stall(), Reply::say("Hi").usage(0, 0)]);
        let program = "print('began', file=open('log', 'a'), flush=True)\nask(stream=True)";
        let world = served_by(&provider, Api::Chat).python_program(program);
        let mut live = world.start(&[]);
        let run = live.id();
        provider.wait_for_stalls(1);
        live.crash();

        // A server takes up interrupted runs by itself.
        let server = world.serve(&[]);
        let parked = server.settle(&format!("/v1/runs/{run}"));
        server.stop();
        assert_eq!(
            (text(&parked["reason"]), text(&parked["pending"][0]["tool"])),
            ("unknown_outcome", "agent")
        );
        assert_eq!(used(&parked), [provider.last().body.len() as u64 / 3, 0, 1]);
        world.resume(&run, &[]).exits(3);
        world
            .resume(&run, &["--worker", "rust"])
            .refused(&["cannot change between an agent program and a loop"]);
        assert_eq!(world.read("log"), "began\n");

        world.cli(&[decision, &run]).exits(0);
        world.resume(&run, &[]).exits(code);
        assert_eq!(world.read("log"), log);
    }
}

#[test]
fn a_cancel_kills_the_program_and_its_request_and_keeps_the_thread() {
    let provider = Provider::replying([Reply::say("Hm").then_stall(), Reply::say("Next.")]);
    let program = "import subprocess\nsubprocess.Popen(['setsid', 'sleep', '600'])\nask(stream=True)";
    let world = served_by(&provider, Api::Chat).python_program(program);
    let mut live = world.start(&[]);
    let run = live.id();
    provider.wait_for_stalls(1);
    world.cli(&["steer", &run, "Hurry."]).refused(&["takes no input"]);
    world.cli(&["cancel", &run]).exits(0);
    let ran = live.finish();
    assert_eq!(
        (text(&ran.stopped()["status"]), ran.statuses()),
        ("cancelled", vec!["interrupted".to_owned()])
    );
    assert!(used(&ran.stopped())[0] > 0);
    provider.wait_for_hang_ups(1);
    wait_until("the program's tree is dead", || world.processes().is_empty());
    assert_eq!(reply(&world.run(&["--thread", &ran.thread(), "--worker", "rust"]).exits(0)), "Next.");
}

#[test]
fn a_follow_up_has_the_thread_so_far_whether_a_program_or_a_loop_takes_it() {
    let provider = Provider::replying([Reply::say("Of a loop.")]);
    let world = served_by(&provider, Api::Chat)
        .shell_program("printf %s \"$1\" > prompt; echo x >> ~/turns; wc -l < ~/turns");
    let turn = |words: &[&str]| world.cli(&[&["run", "--json", "--workspace", "."], words].concat()).exits(0);
    turn(&["One."]);
    assert_eq!(reply(&turn(&["--continue", "Two."])), "2\n");
    assert_eq!(
        world.read("prompt"),
        "Earlier in this conversation:\n\nUser: One.\n\nYou: 1\n\nThe task now:\n\nTwo."
    );

    turn(&["--continue", "--worker", "rust", "Three."]);
    let request = provider.last();
    assert_eq!(request.user_texts(), ["One.", "Two.", "Three."]);
    assert!(request.system.starts_with("You are an agent") && !request.tools.contains(&"agent".to_owned()));
}

#[test]
fn a_fork_starts_the_task_over_and_replay_and_check_say_why_they_cannot_work() {
    let world = with_script("echo \"$1\" >> log");
    let run = world.run(&[]).exits(0).id();
    world.cli(&["fork", &run, "--at", "0"]).exits(0);
    assert_eq!(world.read("log"), "Do the task.\nDo the task.\n");
    world.cli(&["fork", &run, "--at", "1"]).refused(&["agent program", "fork at step 0"]);
    world.cli(&["replay", &run]).refused(&["agent program", "cannot be replayed"]);

    let of_a_loop = world.run(&["--worker", "rust"]).exits(0).id();
    world.cli(&["replay", &of_a_loop, "--worker", "../program"]).refused(&["does not speak the wire"]);
    world.cli(&["worker", "check", "../program"]).refused(&["does not speak the wire"]);
}

#[test]
fn a_program_is_a_lane_of_the_benchmark() {
    let provider = Provider::answering(|_| Reply::say("Hi").usage(100, 7));
    let world = served_by(&provider, Api::Chat).python_program("ask()");
    let words = ["bench", "run", "--out", "../out", "--lane", "../program", "--task", "long_line"];
    let table = world.cli(&words).exits(0).stdout;
    let row = table.lines().find(|line| line.contains("program:sandbox")).unwrap();
    assert_has(&table, "how tools work");
    assert!(row.split_whitespace().any(|cell| cell == "107"), "{table}");
    world.cli(&[&words[..], &["--reference"]].concat()).refused(&["is an agent program"]);
}

#[test]
fn a_server_that_is_told_to_stop_still_serves_a_running_program() {
    let gate = Gate::default();
    let provider = Provider::replying([Reply::say("Hi").after(&gate), Reply::say("Hi")]);
    let world = served_by(&provider, Api::Chat).python_program("print(ask()[:3], ask()[:3])");
    let server = world.serve(&[]);
    let run = server.start(json!({}));
    provider.wait_for_requests(1);
    server.process.signal(rustix::process::Signal::TERM);
    wait_until("the server drains", || server.get("/healthz").status == 503);
    gate.open();
    server.process.finish().exits(0);
    assert_eq!(world.show(run.rsplit('/').next().unwrap())["reply"], "200 200\n");
}

#[test]
fn what_a_program_changed_is_shown_and_undone_even_after_a_crash() {
    let world =
        with_script("printf %s \"$1\" >> prompts; [ \"$1\" != Crash. ] || { touch began; sleep 600; }");
    let run = world.run(&[]).exits(0).id();
    assert_has(&world.cli(&["diff", &run]).exits(0).stdout, "+Do the task.");
    world.cli(&["undo", &run]).exits(0);
    assert!(!world.workspace().join("prompts").exists());
    let next = world.cli(&["run", "--json", "--continue", "Again."]).exits(0);
    assert_eq!(next.all("run.started")[0]["isolation"], "sandbox");
    assert!(
        world.read("prompts").contains("Note: [A note from the host")
            && world.read("prompts").ends_with("Again.")
    );
    world.cli(&["undo", &next.id()]).exits(0);

    let mut live = Live::start(world.command(&["run", "--json", "--workspace", ".", "Crash."]));
    let crashed = live.id();
    world.wait_for_file("began");
    live.crash();
    world.resume(&crashed, &[]).exits(3);
    world.cli(&["cancel", &crashed]).exits(0);
    world.cli(&["undo", &crashed]).exits(0);
    assert_eq!(fs::read_dir(world.workspace()).unwrap().count(), 0);
}
