//! What snapshots cost the store, and how `gc` gets that back.

use super::*;
use crate::support::postgres::Postgres;

#[test]
fn storage_grows_with_what_changed_and_is_shared_between_runs() {
    let world = World::new().script(steps(&["true"]));
    world.as_user("head -c 1500000 /dev/urandom | split -b 1000 -a 3; head -c 2100000 /dev/urandom > log; seq 100000 > text");
    world.run(&[]).exits(0);
    let first = world.blob_bytes();
    assert!((3_600_000..4_100_000).contains(&first), "{first}: the text is compressed");
    world.run(&[]).exits(0);
    assert_eq!(world.blob_bytes(), first);

    let world = world
        .script([json!({"calls": [shell("echo {step} | tee -a log > xaaa")], "repeat": 5}), say("Done.")]);
    let run = world.run(&[]).exits(0).id();
    let each = (world.blob_bytes() - first) / 5;
    assert!(each < 10_000, "a step stored {each} bytes");
    world.undo(&run, &[]);
    assert_eq!(world.as_user("wc -c < log"), "2100000\n");
}

#[test]
fn gc_frees_the_blobs_that_nothing_uses_and_keeps_those_of_other_runs() {
    let world = World::new().script(steps(&["head -c 1200000 /dev/urandom > a"]));
    world.as_user("head -c 1200000 /dev/urandom > shared");
    world.run(&[]).exits(0);
    world.as_user("rm a");
    let (old, world) = (tree(&world.workspace()), world.script(steps(&["rm shared", "true"])));
    let parked = world.run(&["--max-steps", "1"]).exits(3).id();
    let gc = |flags: &[&str]| {
        world.cli(&[&["gc", "--json", "--older-than", "0s"], flags].concat()).exits(0).events()
    };
    assert_eq!(gc(&["--dry-run"])[0]["blob_bytes"], 0);
    assert!((1_200_000..1_210_000).contains(&gc(&[])[0]["blob_bytes"].as_u64().unwrap()));

    world.resume(&parked, &["--max-steps", "9"]).exits(0);
    world.undo(&parked, &[]);
    assert!(tree(&world.workspace()) == old);
    gc(&[]);
    assert_eq!((world.blob_bytes(), world.query("SELECT count(*) FROM snapshots")), (0, 0));
    assert!(fs::metadata(world.store()).unwrap().len() < 500_000);
}

/// Each run stores contents that an earlier one has left as garbage, so sweeps keep meeting blobs that are wanted again.
async fn sweep_beside_runs(world: World) {
    use turnhost::{PatchQuery, Turn, Undo};

    let step = shell("for n in $(seq 20); do echo {step} $n > file-$n; done");
    let world = world.script([json!({"calls": [step], "repeat": 4}), say("Done.")]);
    let host = world.host().build().unwrap();
    let sweeping = async {
        loop {
            host.gc(std::time::Duration::from_secs(3600), false).await.unwrap();
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
    };
    let running = async {
        for _ in 0..5 {
            let run = host.start(Turn::new("Go").workspace(world.workspace())).await.unwrap();
            let id = run.id();
            assert_eq!(run.wait().await.unwrap().files_changed, 20);
            for step in 1..=4 {
                let patch = host.patch(id, PatchQuery::default().step(step)).await.unwrap();
                assert_eq!((patch.files.len(), patch.notes), (20, vec![]));
            }
            host.undo(id, Undo::default()).await.unwrap();
            // This unlists the thread's snapshots, and leaves their blobs to the sweep that comes next.
            match world.store().exists() {
                true => {
                    _ = rusqlite::Connection::open(world.store())
                        .unwrap()
                        .execute("DELETE FROM snapshots", [])
                }
                false => _ = host.gc(std::time::Duration::ZERO, false).await.unwrap(),
            }
        }
    };
    tokio::select! {
        () = running => {}
        () = sweeping => {}
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn gc_is_safe_beside_live_runs() {
    sweep_beside_runs(World::new()).await;
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
async fn gc_is_safe_beside_live_runs_on_postgres() {
    let database = Postgres::shared();
    sweep_beside_runs(World::new().env("TURNHOST_STORE", database.url(&database.database()))).await;
}

#[test]
fn a_damaged_or_missing_blob_is_named_and_never_restored() {
    for harm in ["UPDATE blobs SET data = x'006f6f70730a'", "DELETE FROM blobs"] {
        let world = World::new().script(steps(&["echo new > a"]));
        world.as_user("echo old > a");
        let run = world.run(&[]).exits(0).id();
        rusqlite::Connection::open(world.store())
            .unwrap()
            .execute(&format!("{harm} WHERE data = x'006f6c640a'"), [])
            .unwrap();
        for command in ["diff", "undo"] {
            world.cli(&[command, &run]).refused(&["the blob", "backup"]);
        }
        assert_eq!(world.as_user("ls -A; cat a"), "a\nnew\n");
        world.cli(&["gc"]).exits(0);
    }
}
