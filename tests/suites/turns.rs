//! A turn from its prompt to its reply: tools, threads, events and exit codes.

use std::fs;

use serde_json::json;

use crate::support::*;

#[test]
fn the_demo_writes_runs_and_mends_a_program_in_a_new_workspace() {
    let world = World::new();
    let ran = world.cli(&["run", "--json", "--model", "script/demo", "Make it work"]).exits(0);
    assert_eq!(ran.each("tool.completed", "tool"), ["write", "shell", "edit", "shell"]);
    assert_eq!(ran.statuses(), ["ok", "error", "ok", "ok"]);
    let started = &ran.all("run.started")[0];
    let facts = ["profile", "worker", "isolation", "visibility"].map(|field| text(&started[field]));
    assert_eq!(facts, ["sandboxed", "rust", "process", "blind"]);
    assert_eq!(started["scripted"], true);
    assert_ne!(started["sandbox_level"], "none");
    let workspace = std::path::Path::new(text(&started["workspace"]));
    assert!(workspace.starts_with(world.home().join("workspaces")));
    assert_has(&fs::read_to_string(workspace.join("sum.sh")).unwrap(), "-le 10");
}

#[test]
fn stdout_has_the_reply_alone() {
    let ran =
        World::new().script([calls([shell("echo noise")]), say("The answer.")]).cli(&["run", "Go"]).exits(0);
    assert_eq!(ran.stdout, "The answer.\n");
    assert_has(&ran.stderr, "(scripted)");
    assert_has(&ran.stderr, "shell echo noise");
}

#[test]
fn live_events_are_the_stored_ones_and_count_up_by_one() {
    let world = World::new().script([calls([write("a", "1"), shell("cat a")]), say("Done.")]);
    let ran = world.run(&["--isolation", "none"]).exits(0);
    let (stored, deltas): (Vec<_>, Vec<_>) =
        ran.events().into_iter().partition(|event| event["seq"].is_u64());
    assert_eq!(stored, world.journal(&ran.id()).events());
    assert!(stored.iter().zip(1..).all(|(event, seq)| event["seq"] == seq && event["run"] == ran.id()));
    assert!(deltas.iter().all(|event| event["type"] == "model.delta"));
    assert_eq!(world.cli(&["events", "--json", &ran.id()[..6], "--after", "3"]).events(), stored[3..]);

    let mut shown = world.show(&ran.id());
    let files = shown.as_object_mut().unwrap().remove("files");
    assert_eq!(files, Some(json!([{ "path": "a", "change": "added" }])));
    for event in [&stored[0], &ran.stopped()] {
        let mut fields = event
            .as_object()
            .unwrap()
            .iter()
            .filter(|(name, _)| !["type", "seq", "at_ms"].contains(&name.as_str()));
        assert!(fields.all(|(name, value)| shown[name] == *value), "{shown} lacks some of {event}");
    }
    assert_eq!(world.cli(&["runs", "--json"]).events(), [shown]);
}

#[test]
fn resuming_a_finished_run_repeats_its_last_line_and_nothing_else() {
    let world = World::new().script([calls([shell("echo x >> log")]), say("Done.")]);
    let ran = world.run(&[]).exits(0);
    assert_eq!(world.resume(&ran.id(), &[]).exits(0).events(), [ran.stopped()]);
    assert_eq!(world.cli(&["resume", &ran.id()]).exits(0).stdout, "Done.\n");
    assert_eq!(world.read("log"), "x\n");
}

#[test]
fn bad_calls_get_results_and_never_run() {
    let deep = format!(r#"{{"path": "deep", "content": {}0{}}}"#, "[".repeat(126), "]".repeat(126));
    let world = World::new().script([
        calls([
            call("launch_rocket", json!({})),
            call("write", json!({ "path": "wrong", "content": 4 })),
            call("write", json!(r#"{"path": "cut", "content": "ab"#)),
            call("write", json!(deep)),
            call("write", json!("[]")),
            call("search", json!("")),
        ]),
        json!({ "calls": [write("whole", "x")], "truncated": true }),
        say("Done."),
    ]);
    let ran = world.run(&[]).exits(0);
    assert_eq!(ran.statuses(), ["invalid", "invalid", "invalid", "invalid", "invalid", "ok", "invalid"]);
    for (output, cause) in
        ran.outputs().iter().zip(["no tool named", "\"content\"", "cut off", "nest", "object"])
    {
        assert_has(output, cause);
    }
    assert_eq!(ran.each("tool.started", "tool"), ["search"]);
    assert_eq!(fs::read_dir(world.workspace()).unwrap().count(), 0);
    assert_eq!(world.journal(&ran.id()).statuses().len(), 7);
}

#[test]
fn reads_overlap_and_effects_keep_the_models_order() {
    let read = || call("read", json!({ "path": "a" }));
    let world = World::new()
        .script([calls([write("a", "one"), read(), read(), write("a", "two"), read()]), say("Done.")]);
    let ran = world.run(&[]).exits(0);
    let order: String = (ran.events().iter())
        .filter_map(|event| ["tool.started", "tool.completed"].iter().position(|kind| event["type"] == *kind))
        .map(|index| ['(', ')'][index])
        .collect();
    assert_eq!(order, "()(())()()");
    assert_eq!(
        ran.outputs().iter().map(|output| output.contains("one")).collect::<Vec<_>>(),
        [false, true, true, false, false]
    );
}

#[test]
fn a_follow_up_keeps_the_workspace_and_waits_for_an_unfinished_run() {
    let world = World::new().script([calls([shell("echo x >> log; wc -l < log")]), say("Done.")]);
    let first = world.cli(&["run", "--json", "One"]).exits(0);
    let thread = first.thread();
    let second = world.cli(&["run", "--json", "--thread", &thread[..8], "--ask", "shell", "Two"]).exits(3);
    world.cli(&["run", "--thread", &thread, "Three"]).refused(&[&second.id(), "resume", "steer", "cancel"]);
    world.cli(&["approve", &second.id()]).exits(0);
    assert_eq!(world.resume(&second.id(), &[]).exits(0).outputs()[0].trim(), "2");
}

#[test]
fn the_step_limit_parks_and_usage_survives_it() {
    let usage = json!({ "input_tokens": 100, "output_tokens": 10 });
    let world = World::new().script([
        json!({ "calls": [shell("echo {step} >> log")], "usage": usage, "repeat": 3 }),
        json!({ "text": "Done.", "usage": usage }),
    ]);
    let parked = world.run(&["--max-steps", "2"]).exits(3);
    assert_eq!(parked.stopped()["reason"], "budget");
    assert_eq!(
        parked.stopped()["error"]["remedies"],
        json!([{ "action": "set_option", "name": "max_steps" }])
    );
    assert_has(text(&parked.stopped()["error"]["message"]), "--max-steps");
    assert_has(&world.cli(&["show", &parked.id()]).stdout, "resume it with a higher --max-steps");
    assert!(world.resume(&parked.id(), &[]).exits(3).all("model.completed").is_empty());
    let done = world.resume(&parked.id(), &["--max-steps", "4"]).exits(0).stopped();
    assert_eq!(
        done["usage"],
        json!({ "input_tokens": 400, "cached_tokens": null, "output_tokens": 40, "cost_usd": null })
    );
    assert_eq!(world.read("log"), "0\n1\n2\n");
}

#[test]
fn an_empty_reply_is_never_passed_off_as_an_answer() {
    let ran = World::new().script([say(" \n")]).run(&[]).exits(1);
    assert_eq!(ran.stopped()["error"]["code"], "empty_reply");
    assert_eq!(ran.stopped()["reply"], json!(null));
}

#[test]
fn an_idempotency_key_gives_one_run() {
    let world = World::new().script([calls([shell("echo x >> log")]), say("Done.")]);
    let first = world.run(&["--key", "k"]).exits(0);
    assert_eq!(world.run(&["--key", "k"]).exits(0).events(), [first.stopped()]);
    world.cli(&["run", "--key", "k", "Something else"]).refused(&[&first.id(), "another request"]);
    assert_eq!(world.read("log"), "x\n");
}

#[test]
fn bad_input_is_refused_before_anything_starts() {
    let world = World::new().script([say("Done.")]);
    let home = world.home();
    let cases: [(&[&str], &[&str]); 9] = [
        (&[" "], &["prompt is empty"]),
        (&["Go", "--deny", "shel"], &["did you mean shell"]),
        (&["Go", "--workspace", "missing"], &["missing"]),
        (&["Go", "--workspace", ".."], &[home.to_str().unwrap()]),
        (&["Go", "--thread", "ffff"], &["no thread"]),
        (&["Go", "--max-steps", "0"], &["above 0"]),
        (&["Go", "--max-cost", "1"], &["price"]),
        (&["Go", "--worker", "rsut"], &["rust"]),
        (&["Go", "--model", "gpt"], &["PROVIDER/MODEL"]),
    ];
    for (arguments, words) in cases {
        world.cli(&[&["run"], arguments].concat()).refused(words);
    }
    fs::write(world.path("prompt"), "x".repeat(4 * 1024 * 1024 + 1)).unwrap();
    let mut command = world.command(&["run", "-"]);
    command.stdin(fs::File::open(world.path("prompt")).unwrap());
    Live::start(command).finish().refused(&["prompt", "4 MiB"]);
    assert_eq!(world.cli(&["runs", "--json"]).stdout, "");
    assert!(!home.join("workspaces").exists());
    world.without("TURNHOST_MODEL").cli(&["run", "Go"]).refused(&["TURNHOST_MODEL", "script/demo"]);
}

#[test]
fn the_debug_log_follows_a_run_and_holds_none_of_its_content() {
    let steps =
        [calls([write("planted-path", "planted text"), shell("echo planted")]), say("Planted reply.")];
    let world = World::new().script(steps).env("TURNHOST_LOG", "debug");
    let ran = world.cli(&["run", "--json", "--deny", "shell", "A planted prompt."]).exits(0);
    let span = format!("run{{run={} thread={}}}", ran.id(), ran.thread());
    let lines: Vec<_> = ran.stderr.lines().filter(|line| line.contains(&span)).collect();
    for expected in ["model_call{step=2", "tool=write}", "status=denied", "the run stopped"] {
        assert_has(&lines.join("\n"), expected);
    }
    assert!(!ran.stderr.to_lowercase().contains("planted"), "{}", ran.stderr);
}
