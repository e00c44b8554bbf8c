//! A host that runs out of descriptors waits for room, and blames neither a tool nor a worker.

use std::{fs, thread, time::Duration};

use rustix::process::{Pid, Resource, Rlimit, Signal, getrlimit, kill_process, prlimit};
use serde_json::json;

use crate::support::*;

/// Only the three standard streams.
const NO_ROOM: u64 = 3;

const UNTIL_GO: &str = "touch waiting; until [ -e go ]; do sleep 0.02; done";

/// For when something else is to be the first that finds no room.
fn without_snapshots() -> World {
    World::new().env("TURNHOST_SNAPSHOTS", "off")
}

/// Starts a run whose log is the world's file `log`.
fn start(world: &World, flags: &[&str]) -> Live {
    let mut command = world.program("sh");
    command.args(["-c", r#"exec "$0" "$@" 2> ../log"#, env!("CARGO_BIN_EXE_turnhost")]);
    command.args(["run", "--json", "--workspace", ".", "Go"]).args(flags);
    Live::start(command)
}

fn limit_descriptors(host: &Live, limit: u64) {
    let limit = Rlimit { current: Some(limit), ..getrlimit(Resource::Nofile) };
    prlimit(Pid::from_raw(host.pid() as i32), Resource::Nofile, limit).unwrap();
}

fn wait_for_warning(world: &World, host: &Live, what: &str) {
    wait_until("the host warns", || {
        assert!(world.processes().contains(&host.pid()), "the run ended without waiting");
        fs::read_to_string(world.path("log")).unwrap().contains(&format!("waits to start {what}"))
    });
}

#[test]
fn a_sandbox_starts_whole_once_there_is_room() {
    let script = "test -n \"$HTTP_PROXY\" && ! git config user.name Other && touch ran";
    let mut late = calls([call("shell", json!({ "command": script, "timeout": 30 }))]);
    late["delay_ms"] = 5000.into();
    let world = without_snapshots().env("TURNHOST_SANDBOX_LEVEL", "full").script([late, say("Done.")]);
    assert!(world.program("git").args(["init", "-q"]).status().unwrap().success());
    let mut host = start(&world, &["--worker", "rust:none", "--allow-host", "example.invalid"]);
    host.until("run.started");
    limit_descriptors(&host, NO_ROOM);
    wait_for_warning(&world, &host, "a sandbox");
    // One more descriptor at a time, so that each step of the set-up is the one that fails.
    let mut limit = fs::read_dir(format!("/proc/{}/fd", host.pid())).unwrap().count() as u64 - 4;
    while !world.workspace().join("ran").exists() && world.processes().contains(&host.pid()) {
        limit += 1;
        limit_descriptors(&host, limit);
        thread::sleep(Duration::from_millis(300));
    }
    let ran = host.finish().exits(0);
    assert_eq!(ran.statuses(), ["ok"], "{:?}", ran.outputs());
}

#[test]
fn a_command_waits_beyond_its_timeout_and_the_wait_can_be_cancelled() {
    for cancels in [false, true] {
        let quick = call("shell", json!({ "command": "echo ran", "timeout": 4 }));
        let world = without_snapshots().script([calls([shell(UNTIL_GO)]), calls([quick]), say("Done.")]);
        let host = start(&world, &[]);
        world.wait_for_file("waiting");
        limit_descriptors(&host, NO_ROOM);
        fs::write(world.workspace().join("go"), "").unwrap();
        wait_for_warning(&world, &host, "a command");
        if cancels {
            host.signal(Signal::INT);
            assert_eq!(host.finish().outputs()[1], "[The command was interrupted before it started.]");
        } else {
            thread::sleep(Duration::from_millis(4500));
            limit_descriptors(&host, 256);
            let ran = host.finish().exits(0);
            assert_eq!((ran.outputs()[1].as_str(), ran.all("worker.faulted").len()), ("ran\n", 0));
        }
    }
}

#[test]
fn a_worker_that_cannot_be_restarted_yet_is_not_at_fault() {
    let world = World::new().script([calls([shell(UNTIL_GO)]), say("Done.")]);
    let host = start(&world, &[]);
    world.wait_for_file("waiting");
    limit_descriptors(&host, NO_ROOM);
    let workers = processes_with("turnhost/rust-loop/");
    let worker = world.processes().into_iter().find(|id| workers.contains(id)).unwrap();
    kill_process(Pid::from_raw(worker as i32).unwrap(), Signal::KILL).unwrap();
    fs::write(world.workspace().join("go"), "").unwrap();
    wait_for_warning(&world, &host, "a worker");
    limit_descriptors(&host, 256);
    let ran = host.finish().exits(0);
    assert_eq!(ran.all("worker.faulted").len(), 1, "only the kill counts: {}", ran.stdout);
}

#[test]
fn a_snapshot_waits_for_room_and_misses_nothing() {
    let world = World::new().script([calls([shell(UNTIL_GO)]), say("Done.")]);
    let host = start(&world, &[]);
    world.wait_for_file("waiting");
    limit_descriptors(&host, NO_ROOM);
    fs::write(world.workspace().join("go"), "").unwrap();
    wait_for_warning(&world, &host, "a snapshot");
    limit_descriptors(&host, 256);
    assert_eq!(host.finish().exits(0).stopped()["files_changed"], 2);
}
