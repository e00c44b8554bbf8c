//! Faults of the store, for real. Each gives a clear error or is survived, and nothing damaged is overwritten.

use std::{fs, path::PathBuf};

use rusqlite::Connection;

use crate::support::*;

/// A world with one run that has had an effect, and that is parked with its next one approved.
fn approved() -> (World, String) {
    let world = World::new().log_wire().script([
        calls([write("a", "1")]),
        calls([shell("echo x >> log")]),
        say("Done."),
    ]);
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    world.cli(&["approve", &run]).exits(0);
    // Moves all of the log into the one file.
    sql(&world, "PRAGMA wal_checkpoint(TRUNCATE)");
    (world, run)
}

fn sql(world: &World, statements: &str) {
    Connection::open(world.store()).unwrap().execute_batch(statements).unwrap();
}

fn checkpoints(world: &World) -> Vec<Vec<u8>> {
    let connection = Connection::open(world.store()).unwrap();
    let mut query = connection.prepare("SELECT sealed FROM checkpoints").unwrap();
    query.query_map([], |row| row.get(0)).unwrap().map(Result::unwrap).collect()
}

/// Runs a script that may mount things, with the binary as `$0`.
fn with_mounts(world: &World, script: &str) -> Ran {
    let mut command = world.program("unshare");
    command.args(["--map-root-user", "--mount", "sh", "-c", script, env!("CARGO_BIN_EXE_turnhost")]);
    Live::start(command).finish()
}

#[test]
#[ignore = "needs unshare and user namespaces"]
fn a_full_disk_stops_the_run_before_its_next_effect_and_it_goes_on_once_there_is_room() {
    for kib in [300, 420, 700] {
        let step = shell("echo {step} >> log; seq 4000");
        let world = World::new().script([serde_json::json!({ "calls": [step], "repeat": 30 }), say("Done.")]);
        let script = format!(
            r#"mount -t tmpfs -o size={kib}k tmpfs "$TURNHOST_HOME"
            "$0" run --key k --workspace . Go; test $? = 1 && cp log log-when-full || exit 9
            mount -o remount,size=64m "$TURNHOST_HOME"
            "$0" events --json "$("$0" runs | awk 'NR == 2 {{ print $1 }}')" > events-when-full
            "$0" run --key k --workspace . --json Go && "$0" doctor >&2"#
        );
        let ran = with_mounts(&world, &script).exits(0);
        assert_has(&ran.stderr, "disk has room");
        let intents = world.read("events-when-full").matches(r#""tool.started""#).count();
        assert_eq!(world.read("log-when-full").lines().count(), intents);
        assert_eq!(world.read("log"), (0..30).map(|step| format!("{step}\n")).collect::<String>());
    }
}

#[test]
#[ignore = "needs unshare and user namespaces"]
fn a_read_only_home_is_refused_before_any_effect() {
    let read_only = r#"mount -o bind,ro "$TURNHOST_HOME" "$TURNHOST_HOME" && exec "$0""#;
    let fresh = World::new().script([calls([shell("echo x >> log")]), say("Done.")]);
    with_mounts(&fresh, &format!("{read_only} run --workspace . Go"))
        .refused(&["TURNHOST_HOME", "Read-only"]);
    let (used, run) = approved();
    with_mounts(&used, &format!("{read_only} resume {run}")).refused(&["TURNHOST_HOME", "writable"]);
    assert_eq!(fresh.read("log") + &used.read("log"), "");
    used.resume(&run, &[]).exits(0);
}

#[test]
fn gc_finishes_a_removal_that_was_cut_short() {
    let world = World::new().script([say("Done.")]);
    world.run(&[]).exits(0);
    sql(&world, "DELETE FROM runs");
    world.cli(&["gc"]).exits(0);
    let store = rusqlite::Connection::open(world.store()).unwrap();
    assert_eq!(store.query_row("SELECT count(*) FROM journal", [], |row| row.get::<_, i64>(0)).unwrap(), 0);
}

#[test]
fn a_truncated_foreign_or_newer_store_is_refused_and_left_untouched() {
    let (world, run) = approved();
    let whole = fs::read(world.store()).unwrap();
    sql(&world, "PRAGMA user_version = 999");
    let cases = [
        (fs::read(world.store()).unwrap(), "format version 999"),
        (whole[..whole.len() / 2].to_vec(), "damaged"),
        (whole[..50].to_vec(), "damaged"),
        (Vec::new(), "empty"),
        (b"not a database, but long enough to look like one".repeat(100), "damaged"),
    ];
    for (bytes, word) in cases {
        fs::write(world.store(), &bytes).unwrap();
        world.resume(&run, &[]).refused(&["store.db", word]);
        world.run(&[]).refused(&["store.db", word]);
        assert_has(&world.cli(&["doctor"]).exits(1).stdout, word);
        assert!(fs::read(world.store()).unwrap() == bytes, "the {word} store was changed");
    }
    assert_eq!(world.read("log"), "");
}

#[test]
fn a_changed_or_missing_record_is_named_and_nothing_builds_on_it() {
    let third = "WHERE place = (SELECT min(place) + 2 FROM journal)";
    let changes = [
        format!("UPDATE journal SET body = replace(body, '\"keep\":1', '\"keep\":0') {third}"),
        format!("UPDATE journal SET content = replace(content, '\"a\"', '\"b\"') {third}"),
        format!("UPDATE journal SET content = NULL {third}"),
        format!("DELETE FROM journal {third}"),
    ];
    for change in changes {
        let (world, run) = approved();
        sql(&world, &change);
        let named = format!("record 3 of run {run}");
        world.resume(&run, &[]).refused(&[&named]);
        world.cli(&["export", &run, "--format", "receipt"]).refused(&[&named]);
        assert_has(&world.cli(&["doctor"]).exits(1).stdout, &named);
        assert_eq!(world.read("log"), "");
        world.run(&[]).exits(0);
    }
}

#[test]
fn a_flipped_bit_anywhere_is_harmless_or_is_reported() {
    let (world, run) = approved();
    let (whole, journal) = (fs::read(world.store()).unwrap(), world.journal(&run).stdout);
    let used: Vec<_> = (0..whole.len()).filter(|index| whole[*index] != 0).collect();
    let mut reported = 0;
    for (index, bit) in used.iter().step_by(used.len() / 60).zip((0..8).cycle()) {
        let mut bytes = whole.clone();
        bytes[*index] ^= 1 << bit;
        ["db-wal", "db-shm"]
            .iter()
            .for_each(|suffix| drop(fs::remove_file(world.store().with_extension(suffix))));
        fs::write(world.store(), bytes).and_then(|()| fs::write(world.workspace().join("log"), "")).unwrap();
        let resumed = world.resume(&run, &[]);
        if resumed.code == Some(0) {
            assert!(world.journal(&run).stdout.starts_with(&journal), "byte {index}");
            assert_eq!(world.read("log"), "x\n", "byte {index}");
        } else {
            assert!(matches!(resumed.code, Some(1..=3)), "byte {index}: {resumed:?}");
            assert!(world.read("log").len() <= 2, "byte {index}");
            reported += 1;
        }
    }
    assert!(reported > 10);
}

#[test]
fn a_changed_foreign_or_orphaned_checkpoint_is_refused_and_kept() {
    type Harm = fn(&World);
    let harms: [(Harm, _); 4] = [
        (
            |world| {
                let changed = "replace(CAST(sealed AS TEXT), '\"payload\":\"', '\"payload\":\"00')";
                sql(world, &format!("UPDATE checkpoints SET sealed = CAST({changed} AS BLOB)"));
            },
            "does not match its signature",
        ),
        (|world| sql(world, "UPDATE checkpoints SET sealed = x'00ff'"), "is damaged"),
        (
            |world| {
                world.run(&["--ask", "shell"]).exits(3);
                sql(
                    world,
                    "UPDATE checkpoints SET sealed = (SELECT sealed FROM checkpoints ORDER BY place DESC)",
                );
            },
            "another run",
        ),
        (|world| fs::remove_file(world.home().join("signing.key")).unwrap(), "signed by the key"),
    ];
    for (harm, problem) in harms {
        let (world, run) = approved();
        harm(&world);
        let harmed = checkpoints(&world).remove(0);
        assert_has(&world.resume(&run, &[]).exits(0).warnings().concat(), problem);
        let start = world.frames().iter().rev().find_map(|line| line["frame"].get("start").cloned()).unwrap();
        assert!(start["checkpoint"].is_null() && checkpoints(&world).contains(&harmed));
        assert_eq!(world.read("log"), "x\n");
    }
}

#[test]
fn a_damaged_signing_key_is_refused_and_kept() {
    let (world, run) = approved();
    fs::write(world.home().join("signing.key"), "half a k").unwrap();
    world.resume(&run, &[]).refused(&["signing.key", "Restore"]);
    assert_eq!(fs::read_to_string(world.home().join("signing.key")).unwrap(), "half a k");
}

#[test]
fn fifty_processes_share_one_new_home() {
    let world = World::new().script([calls([shell("echo $TURNHOST_RUN_ID >> log")]), say("Done.")]);
    let live: Vec<_> = (0..50).map(|_| world.start(&[])).collect();
    let mut runs: Vec<_> = live.into_iter().map(|live| live.finish().exits(0).id()).collect();
    let mut logged: Vec<_> = world.read("log").lines().map(str::to_owned).collect();
    runs.sort();
    logged.sort();
    assert_eq!(logged, runs);
    assert_has(&world.cli(&["doctor"]).exits(0).stdout, "50 runs");
}

#[test]
fn storage_and_frames_grow_in_proportion_to_the_steps() {
    let sizes = |steps: u32| {
        let step = serde_json::json!({ "calls": [write("{step}", &"x".repeat(1000))], "repeat": steps });
        let world =
            World::new().log_wire().env("TURNHOST_CONTEXT_TOKENS", "1000000").script([step, say("Done.")]);
        world.run(&[]).exits(0);
        sql(&world, "PRAGMA wal_checkpoint(TRUNCATE)");
        [world.store(), world.path("wire.jsonl")].map(|path| fs::metadata(path).unwrap().len())
    };
    let (few, many) = (sizes(40), sizes(400));
    assert!(many[0] <= 11 * few[0] && many[1] <= 11 * few[1], "{few:?} became {many:?}");
}

#[test]
fn damage_outside_the_journal_never_changes_what_a_run_does() {
    let changes = [
        "UPDATE sandboxes SET body = replace(body, '/work', '/home')",
        r#"UPDATE runs SET private = replace(private, '"env":{', '"env":{"A":"1"')"#,
        "UPDATE inbox SET body = replace(body, 'false', 'true')",
        "UPDATE runs SET head = head - 2",
    ];
    for change in changes {
        let (world, run) = approved();
        sql(&world, change);
        assert_has(
            &world.cli(&["doctor"]).exits(1).stdout,
            if change.contains("head") { "index" } else { "damaged" },
        );
        let resumed = world.resume(&run, &[]);
        assert_has(&(resumed.stdout + &resumed.stderr), "store_damaged");
        assert!(world.files_with("x\n").iter().all(|path| !path.ends_with("log")), "{change}");
    }
}

#[test]
fn one_damaged_run_or_sandbox_hides_no_other() {
    let world = World::new().script([say("Done.")]);
    let runs = [(); 3].map(|()| world.cli(&["run", "--json", "Go"]).exits(0));
    sql(&world, "UPDATE journal SET body = '{}' WHERE place >> 32 = 3");
    let listed = world.cli(&["runs", "--json", "--limit", "2"]).exits(0).events();
    assert_eq!(listed.iter().map(|run| text(&run["run"])).collect::<Vec<_>>(), [runs[1].id(), runs[0].id()]);

    let [damaged, stopped, kept] = runs.map(|ran| ran.all("run.started")[0].clone());
    sql(&world, &format!("UPDATE sandboxes SET body = '' WHERE id = '{}'", text(&damaged["sandbox"])));
    world.cli(&["sandbox", "stop", text(&stopped["sandbox"])]).exits(0);
    // The damaged one may have been sharing it.
    assert!(fs::exists(text(&stopped["workspace"])).unwrap());
    let listed = world.cli(&["sandbox", "list", "--json"]).exits(0);
    assert_has(&listed.stderr, text(&damaged["sandbox"]));
    assert_eq!(listed.events().iter().map(|row| &row["sandbox"]).collect::<Vec<_>>(), [&kept["sandbox"]]);
    for sandbox in [&damaged, &kept] {
        world.cli(&["sandbox", "stop", text(&sandbox["sandbox"])]).exits(0);
    }
    assert_eq!([damaged, kept].map(|it| fs::exists(text(&it["workspace"])).unwrap()), [true, false]);
}

#[test]
fn a_failure_to_clean_up_after_a_command_leaves_its_exit_code() {
    let world = World::new();
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    let script = "touch began; until [ -e go ]; do sleep 0.02; done; exit 7";
    let live = Live::start(world.exec_command(&sandbox, &[], script));
    world.wait_for_file("began");
    sql(&world, "CREATE TRIGGER stuck BEFORE UPDATE ON sandboxes BEGIN SELECT raise(ABORT, 'stuck'); END");
    fs::write(world.workspace().join("go"), "").unwrap();
    assert_has(&live.finish().exits(7).stderr, "cleaning up after the command failed");
}

#[test]
fn waiting_runs_are_taken_after_the_clock_is_set_back() {
    let world = World::new().script([calls([write("a", "1")]), say("Done.")]);
    let runs = [(); 4].map(|()| world.run(&["--ask", "write"]).exits(3).id());
    for run in &runs {
        world.cli(&["approve", run]).exits(0);
    }
    // A stand-in for setting the clock back by a day: every stored time moves ahead. The first run is decided,
    // the second queued, the third in the pause after a claim, and the fourth waits 1.5 s for its provider.
    sql(
        &world,
        "UPDATE runs SET status = 'queued' WHERE number = 2;
         UPDATE runs SET tries = 1, due = updated + 1000 WHERE number = 3;
         UPDATE runs SET due = updated + 1500 WHERE number = 4;
         UPDATE runs SET created = created + 86400000, updated = updated + 86400000, due = due + 86400000",
    );
    let sleeper = world.run(&["--ask", "write"]).exits(3).id();
    sql(
        &world,
        "UPDATE runs SET updated = updated + 86400000, due = updated + 86400000 + 3600000 WHERE number = 5",
    );
    let server = world.serve(&[]);
    for run in &runs {
        wait_until("the run has completed", || world.show(run)["status"] == "completed");
    }
    assert_eq!(world.journal(&sleeper).all("run.resumed").len(), 0, "an hour's wait is not cut short");
    server.stop();
}

#[test]
fn a_write_that_fails_takes_no_other_write_of_its_transaction_with_it() {
    let gated = shell("touch began; until [ -e go ]; do sleep 0.02; done; touch ended");
    let world = World::new().script([calls([gated]), say("Done.")]);
    let server = world.serve(&[]);
    let paths = [(); 8].map(|()| server.start(serde_json::json!({})));
    let workspaces =
        paths.each_ref().map(|path| PathBuf::from(text(&server.get(path).json(200)["workspace"])));
    wait_until("the commands run", || workspaces.iter().all(|folder| folder.join("began").exists()));

    // Every other run gets a stray record where its next one belongs. The lock makes their commits arrive together.
    let store = Connection::open(world.store()).unwrap();
    let stray =
        "INSERT INTO journal SELECT (number << 32) + head + 1, '', x'', NULL FROM runs WHERE number % 2 = 0";
    store.execute_batch(&format!("BEGIN IMMEDIATE; {stray}")).unwrap();
    for folder in &workspaces {
        fs::write(folder.join("go"), "").unwrap();
    }
    wait_until("the commands have ended", || workspaces.iter().all(|folder| folder.join("ended").exists()));
    std::thread::sleep(std::time::Duration::from_secs(1));
    store.execute_batch("COMMIT").unwrap();

    for path in paths.iter().step_by(2) {
        wait_until("the run has completed", || server.get(path).json(200)["status"] == "completed");
        assert_eq!(server.get(&format!("{path}/events")).until("tool.completed")["status"], "ok");
    }
}

#[test]
fn a_run_with_a_damaged_id_keeps_no_other_in_the_queue() {
    let (world, run) = approved();
    world.cli(&["approve", &world.run(&["--ask", "shell"]).exits(3).id()]).exits(0);
    sql(&world, "UPDATE runs SET id = 'no id' WHERE number = 2");
    let _server = world.serve(&[]);
    wait_until("the run has completed", || world.show(&run)["status"] == "completed");
}

#[test]
fn the_records_that_an_interrupted_gc_left_go_with_the_next() {
    let world = World::new().script([say("Done.")]);
    world.run(&[]).exits(0);
    world.run(&[]).exits(0);
    let world = world.script([calls([write("a", "1")])]);
    let parked = world.run(&["--ask", "write"]).exits(3).id();
    sql(&world, "DELETE FROM runs WHERE number = 1");
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    let left = "SELECT group_concat(DISTINCT place >> 32) FROM journal";
    let left = Connection::open(world.store()).unwrap().query_one(left, [], |row| row.get::<_, String>(0));
    assert_eq!(left.unwrap(), "3");
    world.journal(&parked);
}
