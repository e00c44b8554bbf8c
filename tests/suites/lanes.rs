//! Every lane runs the same turn the same way, and a run can move between lanes.

mod confinement;
mod conformance;
mod installation;
mod jail;

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::*;

fn python_folder() -> PathBuf {
    repository().join("worker/python")
}

/// The Python worker with one change.
fn edited_python(world: &World, from: &str, to: &str) -> String {
    let read = |name| fs::read_to_string(python_folder().join(name)).unwrap();
    assert_has(&read("worker.py"), from);
    world.outside_worker(&read("worker.toml"), "worker.py", read("worker.py").replace(from, to))
}

/// A world whose run parks before each of its three writes.
fn gated_world() -> World {
    let steps = ["1", "2", "3"].map(|name| calls([write(name, "x")]));
    World::new().log_wire().script(steps.into_iter().chain([say("Done.")]))
}

/// Approves what is pending and resumes. Gives the worker's name, and the checkpoint that it was handed.
#[track_caller]
fn go_on(world: &World, run: &str, flags: &[&str], code: i32) -> (String, Value) {
    world.cli(&["approve", run]).exits(0);
    world.resume(run, flags).exits(code);
    let frames = world.frames();
    let last = |kind: &str| frames.iter().rev().find_map(|line| line["frame"].get(kind)).unwrap().clone();
    (text(&last("hello")["name"]).to_owned(), last("start")["checkpoint"].clone())
}

fn last_checkpoint(world: &World) -> Value {
    world.frames().iter().rev().find_map(|line| line["frame"].get("checkpoint")).unwrap()["payload"].clone()
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_run_keeps_its_loop_until_asked_and_a_checkpoint_stays_with_its_loop() {
    for (first, second) in [("pi", "rust"), ("rust", "pi")] {
        let world = gated_world().env("TURNHOST_WORKER", first);
        let run = world.run(&["--ask", "write"]).exits(3).id();
        let (kept, world) = (last_checkpoint(&world), world.env("TURNHOST_WORKER", second));
        assert_eq!(go_on(&world, &run, &[], 3), (first.into(), kept));
        assert_eq!(go_on(&world, &run, &["--worker", second], 3), (second.into(), Value::Null));
        let kept = last_checkpoint(&world);
        assert_eq!(go_on(&world, &run, &[], 0), (second.into(), kept));
        assert_eq!(world.journal(&run).statuses(), ["ok"; 3]);
    }
}

#[test]
#[ignore = "needs python3"]
fn a_run_whose_worker_is_gone_or_changed_stays_parked() {
    let world = gated_world();
    let with_schema = |schema: &str| {
        let park = "send('checkpoint', schema=SCHEMA, payload='00'); finish('parked')";
        let manifest = edited_python(&world, "finish(\"parked\")", park);
        let code = fs::read_to_string(world.path("worker.py")).unwrap();
        fs::write(world.path("worker.py"), code.replace("example-python/1", schema)).unwrap();
        manifest
    };
    let manifest = with_schema("one");
    let run = world.run(&["--ask", "write", "--worker", &manifest]).exits(3).id();
    assert_eq!(go_on(&world, &run, &[], 3), ("python".into(), json!("00")));

    with_schema("two");
    world.resume(&run, &[]).refused(&["stays parked", "checkpoint schema", "--worker"]);
    fs::remove_file(world.path("worker.py")).unwrap();
    world.resume(&run, &[]).refused(&["stays parked", "worker.py", "--worker"]);
    fs::remove_file(&manifest).unwrap();
    world.resume(&run, &[]).refused(&["stays parked", &manifest, "--worker"]);
    assert_eq!(world.show(&run)["status"], "parked");

    assert_eq!(go_on(&world, &run, &["--worker", "rust"], 3), ("rust".into(), Value::Null));
    go_on(&world, &run, &[], 0);
    assert_eq!(world.journal(&run).statuses(), ["ok"; 3]);
}

/// The last is an unknown tool's name.
const PLANTED: [&str; 6] =
    ["PROMPTWORD", "MODELWORD", "THOUGHTWORD", "ARGUMENTWORD", "OUTPUTWORD", "nameword"];

/// Runs a turn with text planted everywhere, and gives its journal, its frames, and the text of the host's.
fn planted_run(worker: &str) -> (Ran, Vec<Value>, String) {
    let proposed =
        [write("a", "ARGUMENTWORD"), call("read", json!({ "path": "b" })), call("nameword", json!({}))];
    let reply = json!({ "text": "MODELWORD", "reasoning": "THOUGHTWORD", "calls": proposed });
    let world = World::new().log_wire().script([reply, say("MODELWORD")]);
    fs::write(world.workspace().join("b"), "OUTPUTWORD").unwrap();
    let run =
        world.cli(&["run", "--json", "--workspace", ".", "--worker", worker, "PROMPTWORD"]).exits(0).id();
    let frames = world.frames();
    let sent = frames.iter().filter(|line| line["from"] == "host").map(Value::to_string).collect();
    (world.journal(&run), frames, sent)
}

#[test]
fn a_blind_worker_is_sent_no_planted_text() {
    for lane in ["rust:process", "rust:none"] {
        let (journal, _, sent) = planted_run(lane);
        assert_has(&sent, "results");
        assert_has(&journal.outputs().concat(), "OUTPUTWORD");
        for word in PLANTED {
            let hex: String = word.bytes().map(|byte| format!("{byte:02x}")).collect();
            assert!(!sent.contains(word) && !sent.contains(&hex), "{lane} was sent {word}");
        }
        assert_eq!(journal.all("content.disclosed"), [] as [Value; 0]);
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn the_journal_lists_exactly_what_pi_was_shown() {
    let (journal, frames, sent) = planted_run("pi:wasm");
    PLANTED.iter().for_each(|word| assert_has(&sent, word));
    let lists = |values: Vec<Value>| -> Vec<Vec<Value>> {
        values.iter().map(|value| value["messages"].as_array().unwrap().clone()).collect()
    };
    let disclosed = lists(journal.all("content.disclosed"));
    // Results are numbered as they complete, and shown in the model's order.
    let number =
        |tool| 2 + journal.each("tool.completed", "tool").iter().position(|name| name == tool).unwrap();
    let results = ["write", "read", "nameword"].map(number);
    assert_eq!(json!(disclosed), json!([[0], [1], results, [5]]), "each message is resolved once");
    let shown = lists(
        frames.iter().filter_map(|line| line["frame"]["reply"]["answer"].get("resolve").cloned()).collect(),
    );
    assert_eq!(shown.iter().map(Vec::len).collect::<Vec<_>>(), [1, 1, 3, 1]);
    assert_has(text(&shown[2][1]["text"]), "OUTPUTWORD");
}

#[test]
fn the_list_of_lanes_shows_what_is_installed_and_selected() {
    let world = World::new();
    let cache = world.path("cache");
    let listed = world.env("TURNHOST_CACHE", &cache).cli(&["worker", "list", "--json"]).exits(0).events();
    let facts: Vec<_> =
        listed.iter().map(|lane| json!([lane["lane"], lane["installed"], lane["selected"]])).collect();
    let expected = json!([
        ["pi:wasm", false, false],
        ["pi:process", false, false],
        ["rust:process", true, true],
        ["rust:none", true, false],
        ["lean:process", true, false],
        ["lean:none", true, false]
    ]);
    assert_eq!(json!(facts), expected);
}
