//! SIGKILL of the host or the worker at random moments, judged by a log of effects outside the store.
//!
//! `KILLS` says how many kills each test makes, and `KILLS_SEED` chooses their moments.

mod deferred;

use std::{collections::BTreeMap, fs, process::Command, thread::sleep, time::Duration};

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};

use crate::support::{
    provider::{Api, Provider, Reply},
    *,
};

const STEPS: usize = 4;

pub(super) struct Dice(pub u64);

impl Dice {
    pub(super) fn below(&mut self, bound: u64) -> u64 {
        self.0 = self.0.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (self.0 >> 33) % bound
    }
}

pub(super) fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().unwrap())
}

/// Each call that it proposes logs a number of its own, and it refuses a malformed request.
pub(super) fn model() -> Provider {
    let mut number = 0;
    Provider::answering(move |request| {
        let mut effect = || {
            number += 1;
            shell(&format!("echo {number} >> log"))
        };
        let calls = [effect(), call("read", json!({ "path": "log" })), write("file", "x"), effect()];
        if request.results().len() < 4 * STEPS { Reply::calls(calls) } else { Reply::say("Done.") }
    })
}

/// Kills until one run is completed, and counts what happened.
fn torment(lane: &str, dice: &mut Dice, tally: &mut BTreeMap<&str, u64>) {
    let provider = model();
    let world = World::new().env("TURNHOST_WORKER", lane).provider(&provider, Api::Chat);
    let (mut seen, mut worker_kills) = (Vec::new(), 0);
    let run = loop {
        // The key makes this the same run, also when the last host died before it could name it.
        let mut live = world.start(&["--key", "k"]);
        // Half the moments are counted in events, so that they fall inside the run on any machine.
        let events = dice.below(2) * dice.below(24);
        (0..events).for_each(|_| drop(live.line()));
        sleep(Duration::from_micros(dice.below(if events == 0 { 60_000 } else { 4000 })));
        // A fourth fault would rightly fail the run.
        let worker = worker_of(&world).filter(|_| worker_kills < 3 && dice.below(3) == 0);
        let ran = match worker {
            Some(worker) => {
                worker_kills += 1;
                let _ = kill_process(worker, Signal::KILL);
                live.finish().exits(0)
            }
            None => live.crash(),
        };
        *tally.entry("host kills").or_default() += u64::from(ran.code.is_none());
        wait_until("no process outlives its host", || world.processes().is_empty());
        seen.extend(ran.stdout.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok()));
        if ran.code.is_some() {
            break ran.exits(0).id();
        }
    };

    assert_eq!(world.cli(&["runs", "--json"]).events().len(), 1);
    audit(&world.journal(&run), &seen, &world.read("log"), tally);
    let diff = world.cli(&["diff", "--json", &run]);
    assert!(audit_snapshots(diff, &world, tally), "a kill has left a gap in the snapshots");
}

/// A completed run's patch must turn the empty folder that it began with into its workspace, unless `diff` says that
/// it has a gap. Returns whether it has none.
pub(super) fn audit_snapshots(diff: Ran, world: &World, tally: &mut BTreeMap<&str, u64>) -> bool {
    if diff.stdout.contains("changes may be missing") || diff.stderr.contains("its warnings say why") {
        *tally.entry("diffs that report a gap").or_default() += 1;
        return false;
    }
    let folder = tempfile::tempdir().unwrap();
    let (patch, applied) = (folder.path().join("patch"), folder.path().join("applied"));
    fs::write(&patch, text(&diff.exits(0).events()[0]["patch"])).unwrap();
    fs::create_dir(&applied).unwrap();
    let mut git = Command::new("git");
    git.args(["apply", "--allow-empty"]).arg(patch).current_dir(&applied);
    git.env("GIT_CEILING_DIRECTORIES", folder.path());
    Live::start(git).finish().exits(0);
    let mut compare = Command::new("diff");
    compare.arg("-r").arg(applied).arg(world.workspace());
    Live::start(compare).finish().exits(0);
    *tally.entry("diffs that match").or_default() += 1;
    true
}

/// Holds a completed run's journal against the events that were `seen` on the way, and against the log of effects.
pub(super) fn audit(journal: &Ran, seen: &[Value], log: &str, tally: &mut BTreeMap<&str, u64>) {
    let stored = journal.events();
    for event in seen.iter().filter(|event| event["seq"].is_u64()) {
        assert_eq!(*event, stored[event["seq"].as_u64().unwrap() as usize - 1], "a reported record is lost");
    }
    let results = journal.all("tool.completed");
    let proposed =
        journal.all("model.completed").into_iter().flat_map(|reply| reply["calls"].as_array().cloned());
    let (mut calls, mut accounted) = (0, 0);
    for call in proposed.flatten() {
        let status: Vec<_> = results
            .iter()
            .filter(|result| result["call"] == call["call"])
            .map(|r| text(&r["status"]))
            .collect();
        let number = call["arguments"]["command"].as_str().and_then(|command| command.split(' ').nth(1));
        let times = log.lines().filter(|line| Some(*line) == number).count();
        match (&status[..], number, times) {
            (["ok"], Some(_), 1) | ([_], None, _) => {}
            (["unknown"], Some(_), 0 | 1) => *tally.entry("unknown outcomes").or_default() += 1,
            _ => panic!("{call} has the results {status:?} and took effect {times} times"),
        }
        (calls, accounted) = (calls + 1, accounted + times);
    }
    assert_eq!((calls, accounted), (4 * STEPS, log.lines().count()), "an effect is not in the journal");
    *tally.entry("worker kills").or_default() += journal.all("worker.faulted").len() as u64;
    *tally.entry("effects").or_default() += accounted as u64;
    *tally.entry("runs").or_default() += 1;
}

/// The worker's process, where the lane has one.
fn worker_of(world: &World) -> Option<Pid> {
    let is_worker = |pid: &u32| {
        let line = fs::read_to_string(format!("/proc/{pid}/cmdline")).unwrap_or_default();
        ["turnhost/rust-loop/", "turnhost/lean-loop/"].iter().any(|name| line.starts_with(name))
            || line.contains("--no-install")
    };
    Pid::from_raw(world.processes().into_iter().find(is_worker)? as i32)
}

fn survives(lane: &str) {
    World::new().cli(&["worker", "install", lane]).exits(0);
    let (mut dice, mut tally) = (Dice(setting("KILLS_SEED", 1)), BTreeMap::new());
    let kills = |tally: &BTreeMap<&str, u64>| {
        tally.iter().filter(|(name, _)| name.ends_with("kills")).map(|(_, count)| count).sum::<u64>()
    };
    while kills(&tally) < setting("KILLS", 12) {
        torment(lane, &mut dice, &mut tally);
    }
    println!("{lane}: {tally:?}");
}

#[test]
fn rust_in_a_process_survives() {
    survives("rust:process");
}

#[test]
fn rust_in_the_host_survives() {
    survives("rust:none");
}

#[test]
fn lean_in_a_process_survives() {
    survives("lean:process");
}

#[test]
#[ignore = "needs npm and its registry"]
fn pi_in_wasm_survives() {
    survives("pi:wasm");
}

#[test]
#[ignore = "needs npm and its registry"]
fn pi_in_a_process_survives() {
    survives("pi:process");
}
