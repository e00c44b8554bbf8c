//! What a released turnhost stored must open, whole, in every later one.

use std::fs;

use serde_json::Value;
use turnhost_checkpoints::{guard, unguard};

use crate::support::{postgres::Postgres, *};

fn sample(name: &str) -> String {
    fs::read_to_string(repository().join("tests/golden").join(name)).unwrap()
}

fn golden_world() -> World {
    let world = World::new().log_wire();
    fs::write(world.home().join("signing.key"), "07".repeat(32)).unwrap();
    world
}

/// The record of a sandbox, with its workspace moved into `world`.
fn relocated(world: &World, body: &str) -> String {
    let mut record: Value = unguard(body).unwrap();
    record["workspace"] =
        text(&record["workspace"]).replace("/tmp/turnhost-golden", world.home().to_str().unwrap()).into();
    guard(&record)
}

fn restored_sqlite() -> World {
    let world = golden_world();
    fs::create_dir_all(world.store().parent().unwrap()).unwrap();
    let store = rusqlite::Connection::open(world.store()).unwrap();
    store.execute_batch(&sample("store-1.sql")).unwrap();
    let mut bodies = store.prepare("SELECT body FROM sandboxes").unwrap();
    let bodies: Vec<String> = bodies.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    for body in bodies {
        store
            .execute("UPDATE sandboxes SET body = ? WHERE body = ?", [relocated(&world, &body), body])
            .unwrap();
    }
    world
}

fn restored_postgres(server: &Postgres) -> World {
    let database = server.database();
    let world = golden_world().env("TURNHOST_STORE", server.url(&database));
    server.restore(&database, &repository().join("tests/golden/postgres-store-1.sql"));
    for body in server.sql(&database, "SELECT body FROM sandboxes").lines() {
        let moved = relocated(&world, body);
        server.sql(&database, &format!("UPDATE sandboxes SET body = $${moved}$$ WHERE body = $${body}$$"));
    }
    world
}

/// Gives the restored store's runs, and makes their workspaces.
fn with_workspaces(world: &World) -> Vec<Value> {
    let runs = world.cli(&["runs", "--json"]).exits(0).events();
    for run in &runs {
        let workspace = world.home().join("workspaces").join(text(&run["sandbox"]));
        let written = &world.journal(text(&run["run"])).all("model.completed")[0]["calls"][0]["arguments"];
        fs::create_dir_all(&workspace).unwrap();
        fs::write(workspace.join(text(&written["path"])), text(&written["content"])).unwrap();
    }
    runs
}

/// The names of the store's samples start with `prefix`.
fn repeats_its_completed_run(world: &World, prefix: &str) {
    let runs = with_workspaces(world);
    assert_has(&world.cli(&["doctor"]).exits(0).stdout, "3 runs");
    finds_its_runs(world, &runs);
    let run = runs.iter().find(|run| run["status"] == "completed").unwrap();
    let (id, key) = (text(&run["run"]), world.cli(&["key"]).stdout);
    let (events, golden) =
        (world.journal(id).events(), json_lines(&sample(&format!("{prefix}events-1.jsonl"))));
    assert_eq!(events.len(), golden.len());
    for (event, golden) in events.iter().zip(golden) {
        assert!(golden.as_object().unwrap().iter().all(|(name, value)| event[name] == *value), "{event}");
    }
    for format in ["receipt", "receipt-without-content"] {
        let receipt = sample(&format!("{prefix}{format}-1.jsonl"));
        assert_eq!(world.cli(&["export", id, "--format", format]).stdout, receipt);
        turnhost::verify_receipt(receipt.as_bytes(), &key).unwrap();
    }
    world.cli(&["run", "--thread", text(&run["thread"]), "Again"]).exits(0);
}

/// The upgrade has indexed them.
fn finds_its_runs(world: &World, runs: &[Value]) {
    let found = |flags: &[&str]| world.cli(&[&["runs", "--json"], flags].concat()).exits(0).events();
    for run in runs {
        assert_eq!(
            found(&["--thread", text(&run["thread"]), "-q", text(&run["title"])]),
            std::slice::from_ref(run)
        );
    }
    assert_eq!(
        [["--reason", "approval"], ["--reason", "budget"], ["-q", "absent"]].map(|flags| found(&flags).len()),
        [2, 0, 0]
    );
}

fn resumes_from_its_checkpoint(world: &World, worker: &str) {
    let runs = with_workspaces(world);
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
fn a_completed_run_gives_the_same_events_and_receipts_and_takes_a_follow_up() {
    repeats_its_completed_run(&restored_sqlite(), "");
}

#[test]
fn a_run_parked_under_the_rust_loop_resumes() {
    resumes_from_its_checkpoint(&restored_sqlite(), "rust");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_run_parked_under_pi_resumes() {
    resumes_from_its_checkpoint(&restored_sqlite(), "pi");
}

#[test]
#[ignore = "needs npm and its registry, and TEST_POSTGRES_BIN, which tests/run sets"]
fn the_postgres_store_gives_the_same_events_and_receipts_and_all_of_its_runs_go_on() {
    let server = Postgres::shared();
    repeats_its_completed_run(&restored_postgres(&server), "postgres-");
    for worker in ["rust", "pi"] {
        resumes_from_its_checkpoint(&restored_postgres(&server), worker);
    }
}
