//! What a released turnhost stored must open, whole, in every later one.

use std::{fs, time::SystemTime};

use serde_json::{Value, json};
use turnhost_checkpoints::{guard, unguard};

use super::clients::sdk_python;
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
fn relocated(world: &World, version: u32, body: &str) -> String {
    let mut record: Value = unguard(body).unwrap();
    let home = world.home();
    // The first samples were made in a home, and later ones in a folder that has the home and a workspace.
    let folder = if version == 1 { home.as_path() } else { home.parent().unwrap() };
    record["workspace"] =
        text(&record["workspace"]).replace("/tmp/turnhost-golden", folder.to_str().unwrap()).into();
    guard(&record)
}

fn restored_sqlite(version: u32) -> World {
    let world = golden_world();
    fs::create_dir_all(world.store().parent().unwrap()).unwrap();
    let store = rusqlite::Connection::open(world.store()).unwrap();
    store.execute_batch(&sample(&format!("store-{version}.sql"))).unwrap();
    let mut bodies = store.prepare("SELECT body FROM sandboxes").unwrap();
    let bodies: Vec<String> = bodies.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect();
    for body in bodies {
        store
            .execute(
                "UPDATE sandboxes SET body = ? WHERE body = ?",
                [relocated(&world, version, &body), body],
            )
            .unwrap();
    }
    world
}

fn restored_postgres(server: &Postgres) -> World {
    restored_postgres_in(server, &server.database(), 1)
}

fn restored_postgres_in(server: &Postgres, database: &str, version: u32) -> World {
    let world = golden_world().env("TURNHOST_STORE", server.url(database));
    server.restore(database, &repository().join(format!("tests/golden/postgres-store-{version}.sql")));
    for body in server.sql(database, "SELECT body FROM sandboxes").lines() {
        let moved = relocated(&world, version, body);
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
fn gives_its_events_and_receipts(world: &World, run: &str, prefix: &str, version: u32) {
    let key = world.cli(&["key"]).stdout;
    let events = world.journal(run).events();
    let golden = json_lines(&sample(&format!("{prefix}events-{version}.jsonl")));
    assert_eq!(events.len(), golden.len());
    for (event, golden) in events.iter().zip(golden) {
        assert!(golden.as_object().unwrap().iter().all(|(name, value)| event[name] == *value), "{event}");
    }
    for format in ["receipt", "receipt-without-content"] {
        let receipt = sample(&format!("{prefix}{format}-{version}.jsonl"));
        assert_eq!(world.cli(&["export", run, "--format", format]).stdout, receipt);
        turnhost::verify_receipt(receipt.as_bytes(), &key).unwrap();
    }
}

fn repeats_its_completed_run(world: &World, prefix: &str) {
    let runs = with_workspaces(world);
    assert_has(&world.cli(&["doctor"]).exits(0).stdout, "3 runs");
    finds_its_runs(world, &runs);
    let run = runs.iter().find(|run| run["status"] == "completed").unwrap();
    gives_its_events_and_receipts(world, text(&run["run"]), prefix, 1);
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
    let (old, new) = (restored_sqlite(1), World::new());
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
        &restored_postgres_in(&server, &old, 1),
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
    repeats_its_completed_run(&restored_sqlite(1), "");
}

#[test]
fn a_run_parked_under_the_rust_loop_resumes() {
    resumes_from_its_checkpoint(&restored_sqlite(1), "rust");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_run_parked_under_pi_resumes() {
    resumes_from_its_checkpoint(&restored_sqlite(1), "pi");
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

/// The runs of format 2 that have this label, newest first.
fn labelled(world: &World, name: &str) -> Vec<Value> {
    world.cli(&["runs", "--json", "--label", &format!("sample={name}")]).exits(0).events()
}

fn reads_every_record(world: &World) {
    assert_has(&world.cli(&["doctor"]).exits(0).stdout, "8 runs");
    let kinds: [(&str, &[&str]); 6] = [
        ("loop", &["model.requested", "model.answered", "context.masked", "input.delivered"]),
        ("program", &["program.requested", "program.answered", "program.refused"]),
        ("image", &["context.omitted"]),
        ("skipped", &["files.skipped"]),
        ("parked", &["files.captured", "files.changed", "files.observed"]),
        ("deferred", &["tool.deferred"]),
    ];
    for (name, kinds) in kinds {
        let run = labelled(world, name).remove(0);
        world.journal(text(&run["run"]));
        let receipt = world.cli(&["export", text(&run["run"]), "--format", "receipt"]).exits(0).stdout;
        kinds.iter().for_each(|kind| assert_has(&receipt, kind));
    }
}

fn gives_its_files_back(world: &World, prefix: &str) {
    let [undo, run] = &labelled(world, "files")[..] else { panic!() };
    assert_eq!(undo["undoes"], run["run"]);
    let run = text(&run["run"]);
    gives_its_events_and_receipts(world, run, prefix, 2);
    assert_eq!(world.cli(&["diff", run]).exits(0).stdout, sample(&format!("{prefix}diff-2.patch")));

    let receipt = repository().join(format!("tests/golden/{prefix}receipt-2.jsonl"));
    let key = world.cli(&["key"]).stdout;
    let matches_receipt = |folder: &str, step: &str| {
        let receipt = receipt.to_str().unwrap();
        world
            .cli(&["verify", receipt, "--public-key", key.trim(), "--folder", folder, "--step", step])
            .exits(0);
    };
    fs::write(world.path("forked.jsonl"), json!({ "text": "Forked.", "repeat": 9 }).to_string()).unwrap();
    let model = format!("script/{}", world.path("forked.jsonl").display());
    let [before, _] = ["0", "2"].map(|step| {
        let fork = world.cli(&["fork", "--json", run, "--at", step, "--files", "--model", &model]).exits(0);
        let folder = text(&fork.events()[0]["workspace"]).to_owned();
        matches_receipt(&folder, step);
        folder
    });
    // The undo left the folder as the run had found it.
    world.as_user(&format!("cp -a '{before}/.' ."));
    world.cli(&["undo", text(&undo["run"])]).exits(0);
    matches_receipt(world.workspace().to_str().unwrap(), "2");
}

/// A claim lasts a day at most, so the sample's must be made to last again.
fn claim_renewal() -> String {
    format!(
        "UPDATE call_claims SET expires = {}",
        SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() + 3_600_000
    )
}

fn goes_on_from_an_approval(world: &World) {
    let run = labelled(world, "parked").remove(0);
    world.cli(&["approve", text(&run["run"])]).exits(0);
    let resumed = world.resume(text(&run["run"]), &[]).exits(0);
    assert_eq!((resumed.statuses(), resumed.all("run.warning")), (vec!["ok".to_owned(); 2], vec![]));
}

/// `queued` is the body of the message that waits in the store.
fn keeps_its_claim_and_sends_its_message(world: World, queued: &str) {
    let receiver = Service::answering(204, "");
    let settings = format!("[webhooks.app]\nurl = '{}'\nsecret_env = 'HOOK_SECRET'", receiver.url("/"));
    let world = world.config(&settings).env("HOOK_SECRET", "dGhlIHNlY3JldCBvZiB0aGUgdGVzdHM/Pz8+Pj4=");
    // The run's script is the one in its host's working folder.
    fs::write(world.workspace().join("script.jsonl"), json!({ "text": "Done.", "repeat": 2 }).to_string())
        .unwrap();
    let run = labelled(&world, "deferred").remove(0);
    let run = text(&run["run"]);
    let server = world.serve(&[]);
    let calls = world.journal(run).each("tool.deferred", "call");
    let claim = format!("/v1/runs/{run}/results/{}/claim", calls[0]);
    server.post(&claim, json!({ "claim": "second" })).problem(409, "conflict");
    server.post(&claim, json!({ "claim": "first" })).json(200);
    for call in &calls {
        server.post(&format!("/v1/runs/{run}/results/{call}"), json!({ "output": "Refunded." })).json(200);
    }
    assert_eq!(server.settle(&format!("/v1/runs/{run}"))["reply"], "Done.");
    assert_eq!(world.journal(run).outputs(), ["Refunded."; 2]);

    wait_until("both messages have come", || receiver.requests().len() >= 2);
    let requests = receiver.requests();
    let (old, new): (Vec<_>, Vec<_>) = requests
        .iter()
        .map(|request| str::from_utf8(request.body()).unwrap())
        .partition(|body| *body == queued);
    let [old, new] = [old[0], new[0]].map(|body| json_lines(body).remove(0));
    for (old, new) in [(&old, &new), (&old["data"], &new["data"])] {
        // This run has changed no file.
        let mut names = old.as_object().unwrap().keys().filter(|name| *name != "files_changed");
        assert!(names.all(|name| new.get(name).is_some()), "{new} lacks a field of {old}");
    }
}

#[test]
fn the_second_format_gives_the_same_records_diff_files_and_undo() {
    let world = restored_sqlite(2);
    reads_every_record(&world);
    gives_its_files_back(&world, "");
}

#[test]
fn the_parked_runs_and_the_queued_message_of_the_second_format_go_on() {
    let world = restored_sqlite(2);
    // Only a shared store restores workspaces.
    let [parked, deferred] = ["parked", "deferred"].map(|name| labelled(&world, name).remove(0));
    let workspace = |run: &Value| world.home().join("workspaces").join(text(&run["sandbox"]));
    fs::create_dir_all(workspace(&parked)).and_then(|()| fs::create_dir(workspace(&deferred))).unwrap();
    let written = &world.journal(text(&parked["run"])).all("model.completed")[0]["calls"][0]["arguments"];
    fs::write(workspace(&parked).join(text(&written["path"])), text(&written["content"])).unwrap();

    let store = rusqlite::Connection::open(world.store()).unwrap();
    assert_eq!(store.execute(&claim_renewal(), []).unwrap(), 1);
    let queued: String = store.query_one("SELECT body FROM deliveries", [], |row| row.get(0)).unwrap();
    drop(store);
    goes_on_from_an_approval(&world);
    keeps_its_claim_and_sends_its_message(world, &queued);
}

#[test]
#[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
fn the_second_postgres_format_gives_the_same_records_and_files_and_all_of_it_goes_on() {
    let server = Postgres::shared();
    let database = server.database();
    let world = restored_postgres_in(&server, &database, 2);
    server.sql(&database, &claim_renewal());
    let queued = server.sql(&database, "SELECT body FROM deliveries");
    reads_every_record(&world);
    assert_eq!(world.journal(text(&labelled(&world, "loop")[0]["run"])).all("files.restored").len(), 1);
    gives_its_files_back(&world, "postgres-");
    goes_on_from_an_approval(&world);
    keeps_its_claim_and_sends_its_message(world, &queued);
}

#[test]
fn kept_results_of_a_benchmark_can_be_compared() {
    let folder = repository().join("tests/golden/bench-2");
    let folder = folder.to_str().unwrap();
    let compared =
        World::new().cli(&["bench", "compare", "--json", folder, folder]).exits(0).events().remove(0);
    let tasks =
        ["copy_file", "create_file"].map(|task| json!({ "task": task, "baseline": 1.0, "score": 1.0 }));
    assert_eq!((&compared["comparable"], &compared["pairs"][0]["tasks"]), (&json!(true), &json!(tasks)));
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON, which tests/run sets"]
fn the_kept_settings_of_a_virtual_machine_still_give_its_command() {
    let world = World::new();
    let mut python = sdk_python(&world);
    python.current_dir(repository().join("tests/golden/machine-1"));
    python.args(["-c", "from turnhost.drivers._machine import Settings; print(*Settings.load().command())"]);
    let command = Live::start(python).finish().exits(0).stdout;
    for part in ["-accel tcg", "-smp 1 -m 1024", "-kernel /guest/kernel -initrd /guest/initrd", "format=raw"]
    {
        assert_has(&command, part);
    }
}
