//! What a released turnhost stored must open, whole, in every later one.

use std::fs;

use serde_json::Value;
use turnhost_checkpoints::{guard, unguard};

use crate::support::*;

fn sample(name: &str) -> String {
    fs::read_to_string(repository().join("tests/golden").join(name)).unwrap()
}

/// A world with the golden store, whose workspaces are moved into it, and that store's runs.
fn restored() -> (World, Vec<Value>) {
    let world = World::new().log_wire();
    fs::create_dir_all(world.store().parent().unwrap()).unwrap();
    fs::write(world.home().join("signing.key"), "07".repeat(32)).unwrap();
    let store = rusqlite::Connection::open(world.store()).unwrap();
    store.execute_batch(&sample("store-1.sql")).unwrap();
    let mut bodies = store.prepare("SELECT body FROM sandboxes").unwrap();
    let bodies: Vec<String> = bodies.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    for body in bodies {
        let mut site: Value = unguard(&body).unwrap();
        site["workspace"] =
            text(&site["workspace"]).replace("/tmp/turnhost-golden", world.home().to_str().unwrap()).into();
        store.execute("UPDATE sandboxes SET body = ? WHERE body = ?", [guard(&site), body]).unwrap();
    }
    let runs = world.cli(&["runs", "--json"]).exits(0).events();
    for run in &runs {
        let workspace = world.home().join("workspaces").join(text(&run["sandbox"]));
        let written = &world.journal(text(&run["run"])).all("model.completed")[0]["calls"][0]["arguments"];
        fs::create_dir_all(&workspace).unwrap();
        fs::write(workspace.join(text(&written["path"])), text(&written["content"])).unwrap();
    }
    (world, runs)
}

#[test]
fn a_completed_run_gives_the_same_events_and_receipts_and_takes_a_follow_up() {
    let (world, runs) = restored();
    let run = runs.iter().find(|run| run["status"] == "completed").unwrap();
    let (id, key) = (text(&run["run"]), world.cli(&["key"]).stdout);
    let (events, golden) = (world.journal(id).events(), json_lines(&sample("events-1.jsonl")));
    assert_eq!(events.len(), golden.len());
    for (event, golden) in events.iter().zip(golden) {
        assert!(golden.as_object().unwrap().iter().all(|(name, value)| event[name] == *value), "{event}");
    }
    for format in ["receipt", "receipt-without-content"] {
        let receipt = sample(&format!("{format}-1.jsonl"));
        assert_eq!(world.cli(&["export", id, "--format", format]).stdout, receipt);
        turnhost::verify_receipt(receipt.as_bytes(), &key).unwrap();
    }
    world.cli(&["run", "--thread", text(&run["thread"]), "Again"]).exits(0);
}

fn resumes_from_its_checkpoint(worker: &str) {
    let (world, runs) = restored();
    let run = runs.iter().find(|run| run["status"] == "parked" && run["worker"] == worker).unwrap();
    // The Rust loop's run has its approval in the inbox already.
    if worker != "rust" {
        world.cli(&["approve", text(&run["run"])]).exits(0);
    }
    let resumed = world.resume(text(&run["run"]), &[]).exits(0);
    assert_eq!((resumed.statuses(), resumed.all("run.warning")), (vec!["ok".to_owned(); 2], vec![]));
    assert!(world.frames().iter().any(|line| line["frame"]["start"]["checkpoint"].is_string()));
}

#[test]
fn a_run_parked_under_the_rust_loop_resumes() {
    resumes_from_its_checkpoint("rust");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_run_parked_under_pi_resumes() {
    resumes_from_its_checkpoint("pi");
}
