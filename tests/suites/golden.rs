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
    restored_postgres_in(server, &server.database())
}

fn restored_postgres_in(server: &Postgres, database: &str) -> World {
    let world = golden_world().env("TURNHOST_STORE", server.url(database));
    server.restore(database, &repository().join("tests/golden/postgres-store-1.sql"));
    for body in server.sql(database, "SELECT body FROM sandboxes").lines() {
        let moved = relocated(&world, body);
        server.sql(database, &format!("UPDATE sandboxes SET body = $${moved}$$ WHERE body = $${body}$$"));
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
    // It has snapshots from its resume on.
    assert_has(&world.cli(&["diff", text(&run["run"])]).exits(0).stdout, "diff --git");
}

/// The tables of format 1.
const TABLES: [&str; 5] = ["runs", "journal", "checkpoints", "inbox", "sandboxes"];

/// Has `world` upgrade its store. `rows` gives the rows of a query as text, and `columns` is a query for a table's.
fn migrates_whole(world: &World, rows: impl Fn(&str) -> String, columns: &str, version: &str) {
    let queries = TABLES.map(|table| {
        let columns = rows(&columns.replace("TABLE", table)).replace('\n', ", ");
        format!("SELECT {columns} FROM {table} ORDER BY 1, 2")
    });
    let before = queries.each_ref().map(|query| rows(query));
    assert!(before.iter().all(|rows| !rows.is_empty()) && rows(version) == "1");
    assert_eq!(world.cli(&["runs", "--json"]).exits(0).events().len(), 3);
    assert_eq!((queries.map(|query| rows(&query)), &*rows(version)), (before, "2"));
}

#[test]
fn the_first_format_migrates_whole_to_the_schema_of_a_new_store() {
    let rows = |world: &World, query: &str| {
        let store = rusqlite::Connection::open(world.store()).unwrap();
        let mut query = store.prepare(query).unwrap();
        let cells = query.column_count();
        let cell = |row: &rusqlite::Row, index| match row.get_unwrap(index) {
            rusqlite::types::Value::Text(text) => text,
            rusqlite::types::Value::Integer(number) => number.to_string(),
            other => format!("{other:?}"),
        };
        let line =
            |row: &rusqlite::Row| Ok(Vec::from_iter((0..cells).map(|index| cell(row, index))).join("|"));
        query.query_map([], line).unwrap().map(Result::unwrap).collect::<Vec<_>>().join("\n")
    };
    let (old, new) = (restored_sqlite(), World::new());
    migrates_whole(
        &old,
        |query| rows(&old, query),
        "SELECT name FROM pragma_table_info('TABLE')",
        "PRAGMA user_version",
    );
    new.cli(&["runs"]).exits(0);
    let schema = "SELECT own.type, own.name, info.name, info.type FROM sqlite_schema AS own
                  LEFT JOIN pragma_table_info(own.name) AS info ORDER BY 2, 3";
    assert_eq!(rows(&old, schema), rows(&new, schema));
    let run = old.cli(&["runs", "--json", "--status", "completed"]).id();
    old.cli(&["undo", &run]).refused(&["no snapshots"]);
}

#[test]
#[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
fn the_first_postgres_format_migrates_whole_to_the_schema_of_a_new_store() {
    let server = Postgres::shared();
    let (old, new) = (server.database(), server.database());
    let columns = "information_schema.columns WHERE table_schema = current_schema()";
    migrates_whole(
        &restored_postgres_in(&server, &old),
        |query| server.sql(&old, query),
        &format!("SELECT column_name FROM {columns} AND table_name = 'TABLE' ORDER BY ordinal_position"),
        "SELECT version FROM identity",
    );
    World::new().env("TURNHOST_STORE", server.url(&new)).cli(&["runs"]).exits(0);
    let schema = format!(
        "SELECT table_name || column_name || data_type FROM {columns}
         UNION SELECT indexdef FROM pg_indexes WHERE schemaname = current_schema() ORDER BY 1"
    );
    assert_eq!(server.sql(&old, &schema), server.sql(&new, &schema));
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
