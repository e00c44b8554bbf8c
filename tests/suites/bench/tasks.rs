//! Reading suites.

use super::*;
use crate::support::provider::{Api, Provider, Reply};

#[test]
fn how_a_task_was_saved_changes_no_result() {
    let front_matter = "id: same\nworkspace_files:\n  - path: a.txt\n    content: |\n      one\n      two";
    let grader = "return {\n\
        'file': open(workspace + '/a.txt', 'rb').read() == b'one\\ntwo\\n',\n\
        'prompt': transcript[0]['message']['content'][0]['text'] == 'Do the task.\\nDo it well.',\n\
        'never': 0, 'half': 0.5}";
    let plain = task(front_matter, grader);
    let recased =
        plain.replace("## Prompt\n\n", "## PROMPT\n\n").replace("Automated Checks", "automated checks");
    let windows = format!("\u{feff}{}", recased.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();

    let results = [plain.into_bytes(), recased.into_bytes(), windows.into_bytes(), wide].map(|file| {
        let world = World::new().script([say("Done.")]).suite_file("tasks/any.md", file);
        world.bench(&[]).exits(0);
        assert_eq!(world.trial("same")["score"], 0.625);
        (world.trial("same")["criteria"].take(), world.result("summary.json")["suite"]["digest"].take())
    });
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
}

#[test]
fn a_broken_task_is_an_error_for_that_task_alone() {
    let files = |entry: &str| format!("workspace_files: [{entry}]");
    let broken = [
        ("missing", files("{source: gone.csv, dest: a}"), "the asset gone.csv cannot be read"),
        ("climbing", files("{source: ../tasks/good.md, dest: a}"), "not a file inside the suite's assets"),
        ("linked", files("{source: link, dest: a}"), "not a file inside the suite's assets"),
        ("escaping", files("{path: ../a, content: b}"), "not a file inside the workspace"),
        ("clashing", files("{path: a, content: b}, {path: a/b, content: c}"), "cannot put a/b"),
        ("halved", files("{source: data.bin}"), "needs `source` and `dest`"),
        ("garbled", "id: [".to_owned(), "front matter is wrong"),
        ("hasty", "timeout_seconds: -1".to_owned(), "timeout_seconds must be above 0"),
        ("typed", "grading_type: vibes".to_owned(), "is not automated, llm_judge or hybrid"),
        ("lonely", "multi_session: true".to_owned(), "there are no sessions"),
        (
            "weightless",
            "grading_type: hybrid\ngrading_weights: {automated: 0, llm_judge: 0}".to_owned(),
            "not both 0",
        ),
    ];
    let copied = "return {'same': open(workspace + '/in/copy', 'rb').read() == b'\\xff\\r\\n'}";
    let mut world = World::new().script([say("Done.")]).suite_file("assets/data.bin", b"\xff\r\n");
    world = world
        .task("good", &files("{source: data.bin, dest: in/copy}"), copied)
        .task("twin", "id: good", copied);
    world = world.task("TASK_TEMPLATE", "", copied).suite_file("tasks/README.md", "# About");
    world = world.suite_file("tasks/task_bare.md", "Just words.");
    world = broken.iter().fold(world, |world, (id, front_matter, _)| world.task(id, front_matter, copied));
    std::os::unix::fs::symlink(world.path("script.jsonl"), world.path("suite/assets/link")).unwrap();

    world.bench(&[]).exits(0);
    broken.iter().for_each(|(id, _, words)| world.has_error(id, words));
    world.has_error("task_bare", "no front matter");
    world.has_error("tasks/twin.md", "another task has the id");
    let lane = &world.result("summary.json")["lanes"][0];
    assert_eq!(fields(lane, &["graded", "errors"]), json!([1, broken.len() + 2]));
    assert_eq!(lane["mean_score"]["mean"], 1.0);
}

#[test]
fn a_manifest_chooses_and_orders_the_tasks() {
    let manifests = [
        "\u{feff}tasks:\r\n  - c\r\n  - a.md\r\n  - gone",
        "run_first: [c]\ncategories: {x: [a, c], y: [gone]}",
    ];
    for manifest in manifests {
        let world = ["a", "b", "c"].iter().fold(World::new(), |world, id| world.task(id, "", MADE_DONE));
        let world = world.script(makes_done()).suite_file("tasks/manifest.yaml", manifest);
        world.bench(&["--jobs", "1"]).exits(0);
        assert_eq!(
            world.trials().iter().map(|trial| text(&trial["task"])).collect::<Vec<_>>(),
            ["c", "a", "gone"]
        );
        world.has_error("gone", "there is no tasks/gone.md");
    }
}

/// A trial of three turns, the last of them in a new thread.
fn three_sessions() -> (World, Provider) {
    let replies = [Reply::calls([write("note", "kept")]), Reply::say("One."), Reply::say("Two.")];
    let replies = replies.into_iter().chain([Reply::calls([shell("cat note")]), Reply::say("Three.")]);
    let provider = Provider::replying(replies.map(|reply| reply.usage(1000, 10)));
    let sessions = "multi_session: true\n\
        sessions: [{id: a, prompt: First}, {id: b, prompt: Second}, {id: c, prompt: Third, new_session: true}]";
    let grader = "said = [line['message'] for line in transcript]\n\
        call = said[1]['content'][0]\n\
        return {'roles': ''.join(message['role'][0] for message in said) == 'uatauauata',\n\
        'call': call['type'] == 'toolCall' and call['arguments'] == call['params'] and call['name'] == 'write',\n\
        'workspace': said[8]['content'][0]['text'] == 'kept'}";
    let world = World::new().provider(&provider, Api::Chat).task("turns", sessions, grader);
    world.bench(&[]).exits(0);
    (world, provider)
}

#[test]
fn sessions_share_a_workspace_and_a_new_one_has_no_history() {
    let (world, provider) = three_sessions();
    assert_eq!(provider.requests()[2].user_texts(), ["First", "Second"]);
    assert_eq!(provider.last().user_texts(), ["Third"]);

    let trial = world.trial("turns");
    assert_eq!(fields(&trial, &["score", "steps", "run"]), json!([1.0, 5, trial["runs"][2]]), "{trial}");
    assert_eq!(trial["usage"]["input_tokens"], 5000);
    assert!(trial["wall_ms"].is_u64() && trial["host_ms"].is_u64());
    let trajectory = world.result(text(&trial["trajectory"]));
    let sources: String =
        trajectory["steps"].as_array().unwrap().iter().map(|step| &text(&step["source"])[..1]).collect();
    assert_eq!(sources, "suaauasuaa");
    assert_eq!(
        fields(&trajectory["final_metrics"], &["total_prompt_tokens", "total_steps"]),
        json!([5000, 10])
    );
    assert!(!world.read("out/report.html").contains("scripted"));
}

#[test]
#[ignore = "needs TEST_CHECKERS_PYTHON, which tests/run sets"]
fn harbor_accepts_the_trajectory_of_several_sessions() {
    let (world, _provider) = three_sessions();
    world.validate_trajectory(&format!("out/{}", text(&world.trial("turns")["trajectory"]))).exits(0);
}

#[test]
fn what_cannot_work_is_refused_before_any_trial() {
    World::new().script(makes_done()).bench(&[]).refused(&["is not a suite"]);
    let world = World::new().task("alpha", "", MADE_DONE);
    world.bench(&[]).refused(&["no model is set"]);
    let world = world.script(makes_done());
    world.bench(&["--task", "alhpa"]).refused(&["did you mean alpha?"]);
    world.bench(&["--lane", "rust:wasm"]).refused(&["is not a lane"]);
    world.bench(&["--judge", "opnai/x"]).refused(&["did you mean \"openai\"?"]);
    world.bench(&["--max-cost", "1"]).refused(&["needs the price"]);
    world.bench(&["--repeat", "0"]).refused(&["--repeat"]);
    world.bench(&["--profile", "contained"]).refused(&["does not sandbox commands"]);
    let readable = format!("[sandbox]\nreadable = [{:?}]", world.path("suite"));
    let world = world.config(&readable);
    world.bench(&[]).refused(&["an agent could read", "alpha.md"]);
    assert!(world.trials().is_empty() && world.sandboxes().is_empty());
}

#[test]
fn a_task_can_bring_a_folder_and_a_setup_command() {
    let front_matter =
        "workspace_files: [{source: site, dest: .}]\nsetup: cat deep/page > made; test -d empty";
    let grader = "return {'made': open(workspace + '/made').read() == 'page'}";
    let world = World::new().script([say("Done.")]).suite_file("assets/site/deep/page", "page");
    let world = world.suite_file("assets/leaky/a", "").task("good", front_matter, grader);
    let world = world.task("leaky", "workspace_files: [{source: leaky, dest: b}]", grader);
    let world = world.task("failing", "setup: echo no luck >&2; exit 3", grader);
    fs::create_dir(world.path("suite/assets/site/empty")).unwrap();
    std::os::unix::fs::symlink(world.path("suite/tasks"), world.path("suite/assets/leaky/link")).unwrap();
    world.bench(&[]).exits(0);
    assert_eq!(world.trial("good")["score"], 1.0);
    world.has_error("leaky", "leaky/link leads out of");
    world.has_error("failing", "the task's setup exited with 3. no luck");

    world.suite_file("assets/site/deep/page", "new").bench(&[]).refused(&["the task good has changed"]);
}

#[test]
fn an_unknown_key_is_a_warning_and_a_solution_that_fails_is_a_failure() {
    let solved_by = |file: &str| {
        let script = [calls([write(file, "")]), say("Done.")].map(|reply| reply.to_string()).join("\n");
        format!("{}\n## Reference Solution\n\n```json\n{script}\n```\n", task("timeout: 5", MADE_DONE))
    };
    let world = World::new().suite_file("tasks/right.md", solved_by("done"));
    let warning = "the key \"timeout\" is not known, and is ignored; did you mean timeout_seconds?";
    assert_has(&world.bench(&["--reference"]).exits(0).stderr, warning);
    let world = world.suite_file("tasks/wrong.md", solved_by("other"));
    assert_has(&world.bench(&["--reference"]).exits(1).stderr, "does not pass its own task: wrong\n");
}
