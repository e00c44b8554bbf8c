//! The kill test in places. It kills the host, the driver's program and so the pipe, or the executor and so its container.

use std::{collections::BTreeMap, thread::sleep, time::Duration};

use rustix::process::{Pid, Signal, kill_process};

use super::*;
use crate::{
    suites::kills::{Dice, audit, audit_snapshots, model, setting},
    support::provider::Api,
};

const KILLS: [&str; 3] = ["host kills", "pipe cuts", "executor kills"];

/// The driver's program that carries the pipe, or else the executor.
fn victim(world: &World, is_executor: bool) -> Option<Pid> {
    let is_victim = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        let is_client = line.contains("\0--interactive\0") || line.ends_with("/turnhost-executor'\0");
        let program = line.split('\0').next().unwrap_or_default();
        match is_executor {
            true => {
                ["./", "/.turnhost/"].iter().any(|folder| program.starts_with(folder))
                    && line.ends_with("/turnhost-executor\0")
            }
            false => is_client && (program.ends_with("podman") || program.ends_with("/ssh")),
        }
    };
    let found = world.processes().into_iter().find(is_victim)?;
    // Until the executor runs there is no pipe to cut, and Podman loses track of a container if it dies while starting it.
    if !is_executor {
        victim(world, true)?;
    }
    Pid::from_raw(found as i32)
}

/// Kills until one run is completed. `places` is a script that lists what is left of the driver's places.
fn torment(world: &World, flags: &[&str], places: &str, dice: &mut Dice, tally: &mut BTreeMap<&str, u64>) {
    let mut seen: Vec<Value> = Vec::new();
    let run = loop {
        let mut live = match seen.last().filter(|last| last["status"] == "parked") {
            Some(parked) => Live::start(world.command(&["resume", "--json", text(&parked["run"])])),
            None => world.start(&[flags, &["--key", "k"]].concat()),
        };
        // Some moments fall while the place is being attached or left, and the rest between two events.
        let events = dice.below(32);
        (0..events).for_each(|_| drop(live.line()));
        let micros_max = if dice.below(3) == 0 { 800_000 } else { 4000 };
        sleep(Duration::from_micros(dice.below(micros_max)));
        let kind = *KILLS.iter().min_by_key(|kind| tally.get(*kind)).unwrap();
        let other = (kind != KILLS[0]).then(|| victim(world, kind == KILLS[2])).flatten();
        let (ran, kind, has_struck) = match other {
            Some(pid) => {
                let has_struck = kill_process(pid, Signal::KILL).is_ok();
                (live.finish(), kind, has_struck)
            }
            None => {
                let ran = live.crash();
                let has_struck = ran.code.is_none();
                (ran, KILLS[0], has_struck)
            }
        };
        *tally.entry(kind).or_default() += u64::from(has_struck);
        wait_until("no process outlives its host", || world.processes().is_empty());
        seen.extend(ran.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
        match ran.code {
            None => {}
            Some(3) => {
                assert_eq!(ran.stopped()["reason"], "sandbox");
                let parks = tally.entry("parks").or_default();
                *parks += 1;
                assert!(*parks < setting("KILLS", 9), "the run is stuck: {}", ran.stdout);
            }
            Some(_) => break ran.exits(0),
        }
    };

    let journal = world.journal(&run.id());
    let diff = world.cli(&["diff", "--json", &run.id()]);
    let sandbox = sandbox_of(&journal);
    let collected = world.cli(&["gc", "--older-than", "0s"]).exits(0);
    assert!(!world.as_user(places).contains(&sandbox), "{}", collected.stderr);
    assert_eq!(world.sandboxes(), [Value::Null; 0]);
    wait_until("no process is left", || world.processes().is_empty());
    assert_eq!(world.as_user("ls -A"), "file\nlog\n");
    audit(&journal, &seen, &world.read("log"), tally);
    // A snapshot fails if its pipe is cut, so a gap is no fault here.
    audit_snapshots(diff, world, tally);
}

fn survives(make: fn(World) -> Engine, flags: &[&str], places: &str) {
    let (mut dice, mut tally) = (Dice(setting("KILLS_SEED", 1)), BTreeMap::new());
    while KILLS.iter().any(|kind| tally.get(kind).copied().unwrap_or(0) < setting("KILLS", 9) / 3) {
        assert!(
            tally.get(KILLS[0]) < Some(&(10 * setting("KILLS", 9))),
            "a victim is never found: {tally:?}"
        );
        let provider = model();
        torment(&make(World::new().provider(&provider, Api::Chat)), flags, places, &mut dice, &mut tally);
    }
    println!("{flags:?}: {tally:?}");
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_run_in_a_container_survives() {
    // The list fails if another test removes a container meanwhile.
    let list =
        "for try in 1 2 3 4 5; do podman ps --all --external --format '{{.Names}}' && exit; done; exit 1";
    survives(Engine::new, &["--image", BUSYBOX], list);
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn a_run_over_ssh_survives() {
    survives(with_ssh, &["--driver", "box"], "ls ../places/*");
}
