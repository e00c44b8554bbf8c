//! A deterministic simulator: the real state machine, the real Rust loop and the real codec, on a virtual
//! clock. From a seed it makes one history of work, people and faults, and then checks the promises.
//!
//! `SIM_HISTORIES` says how many histories to try, and `SIM_SEED` with which seed to begin.

mod disk;
mod fixtures;
mod granted_loop;
mod host;
mod judge;
mod program;
mod worker;

use std::panic::{AssertUnwindSafe, catch_unwind};

use turnhost_checkpoints::Mail;
use turnhost_contracts::{Decision, RunStatus, ToolStatus, record::Millis};

use self::{
    disk::Disk,
    fixtures::{SAFE, SECRET},
    host::{Crash, SimHost},
    judge::Judge,
};
use crate::fuzz::Rng;

/// A history that takes more events than this is stuck.
const EVENTS_MAX: u32 = 20_000;

/// All that outlasts a host.
struct World {
    rng: Rng,
    now: Millis,
    disk: Disk,
    judge: Judge,
    /// When these are used up the world is calm, and the run must end.
    faults_left: u64,
    /// A host is to die at this journal position, just before or just after it is written.
    crash_at: Option<(u64, bool)>,
    /// The model answers after this many steps.
    steps: u32,
}

impl World {
    /// Whether a fault strikes, as it does once in so many `times`.
    fn fault(&mut self, times: u64, name: &'static str) -> bool {
        let strikes = self.faults_left > 0 && self.rng.one_in(times);
        if strikes {
            self.faults_left -= 1;
            self.judge.faults.push(name);
        }
        strikes
    }

    /// A person does something, from another process. `eagerly`, they soon answer a question.
    fn act_as_user(&mut self, eagerly: bool) {
        let mail = if self.fault(600, "cancel") {
            Mail::Cancel { by: "sim".into() }
        } else if self.fault(100, "steering") {
            Mail::Input { text: format!("{SECRET} input {}.", self.rng.below(1 << 40)) }
        } else if self.rng.one_in(if eagerly { 4 } else { 40 }) {
            // Mostly the latest questions, and sometimes one that was answered long ago.
            let questions = self.disk.questions();
            let Some(&(call, question)) = questions.iter().rev().nth(self.rng.below(4) as usize) else {
                return;
            };
            let decision = if self.rng.one_in(4) { Decision::Deny } else { Decision::Approve };
            Mail::Decision { call, question, decision, by: "sim".into(), reason: None, always: false }
        } else {
            return;
        };
        if self.disk.post(&mail) {
            self.judge.acknowledged.push(mail);
        }
    }

    /// A client answers a deferred call, now and then one that has its result already.
    fn act_as_client(&mut self) {
        self.judge.saw_deferred_calls(&self.disk);
        let is_parked = self.disk.status() == RunStatus::Parked;
        if !is_parked && !self.rng.one_in(15) {
            return;
        }
        let mut calls =
            if self.rng.one_in(8) { self.judge.deferred.clone() } else { self.judge.unanswered() };
        if calls.is_empty() {
            return;
        }
        let call = calls.swap_remove(self.rng.below(calls.len() as u64) as usize);
        let mail = if self.fault(5, "expired claim") {
            Mail::expired_claim(call)
        } else {
            let output = format!("{SECRET} result {}", self.rng.below(1 << 40));
            Mail::Result { call, status: ToolStatus::Ok, output }
        };
        if self.disk.post(&mail) {
            self.judge.acknowledged.push(mail);
        }
    }

    /// While the run is parked, a person changes the file that one of its open calls would change.
    fn edit_a_file(&mut self) {
        let (ledger, _) = self.disk.recover();
        let mut calls = ledger.run.batch.open_calls().filter(|(_, call)| call.tool == SAFE);
        if let Some((_, call)) = calls.next()
            && !self.judge.edited_files.contains(&call.call)
        {
            self.judge.edited_files.push(call.call);
        }
    }

    fn crash(&mut self, hosts: &mut Vec<SimHost>) {
        hosts.clear();
        if self.rng.one_in(2) {
            self.judge.faults.push("power loss");
            self.disk.lose_unsynced(&mut self.rng);
        }
    }
}

/// Plays one history, checks it, and returns its judge.
fn simulate(seed: u64, crash_at: Option<(u64, bool)>) -> Judge {
    let mut rng = Rng(seed);
    let (disk, steps) = (Disk::new(fixtures::setup(&mut rng), &mut rng), rng.below(7) as u32);
    let faults_left = if crash_at.is_some() { 0 } else { rng.below(12) };
    let mut world = World { rng, now: 1, disk, judge: Judge::default(), faults_left, crash_at, steps };
    // The last one has the lease. Any before it are stale, and do not know.
    let mut hosts: Vec<SimHost> = Vec::new();
    for _ in 0..EVENTS_MAX {
        world.now += world.rng.below(20);
        let is_led = hosts.last().is_some_and(|host| host.has_lease(&world));
        if world.disk.status().is_finished() && hosts.is_empty() {
            world.crash(&mut hosts);
            world.judge.finish(&world.disk);
            return world.judge;
        }
        if world.disk.status() == RunStatus::Parked && world.fault(6, "file edited") {
            world.edit_a_file();
        }
        world.act_as_client();
        world.act_as_user(
            world.disk.status() == RunStatus::Parked || hosts.last().is_some_and(SimHost::is_idle),
        );
        let outcome = if !world.disk.status().is_finished() && (!is_led || world.fault(400, "stale driver")) {
            SimHost::resume(&mut world).map(|host| hosts.push(host))
        } else {
            let index = world.rng.below(hosts.len() as u64) as usize;
            match hosts[index].advance(&mut world) {
                Ok(true) | Err(Crash::LetGo) => {
                    hosts.remove(index);
                    Ok(())
                }
                other => other.map(drop),
            }
        };
        if outcome == Err(Crash::Died) {
            world.crash(&mut hosts);
        }
    }
    panic!("the run is stuck");
}

fn checked(seed: u64, crash_at: Option<(u64, bool)>) -> Judge {
    catch_unwind(AssertUnwindSafe(|| simulate(seed, crash_at))).unwrap_or_else(|_| {
        panic!("a promise broke with SIM_SEED={seed} (and the planned crash {crash_at:?})")
    })
}

#[test]
fn the_promises_hold_in_random_histories() {
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let (first, histories) = (number("SIM_SEED", 0), number("SIM_HISTORIES", 1000));
    let mut counts = std::collections::BTreeMap::new();
    for seed in first..first + histories {
        let judge = checked(seed, None);
        judge
            .faults
            .iter()
            .chain(&judge.observations)
            .for_each(|name| *counts.entry(*name).or_insert(0) += 1);
    }
    println!("{histories} histories: {counts:#?}");
    // A simulator that never gets anywhere interesting would pass too.
    let expected = [
        "cancel",
        "corrected output",
        "invalid output",
        "expired claim",
        "repeated result",
        "compaction",
        "completed",
        "failed write",
        "host crash",
        "omission",
        "results masked",
        "loop ran again",
        "input received",
        "power loss",
        "stale driver",
        "steering",
        "unknown outcome",
        "worker crash",
        "worker hang",
        "broken model",
        "slow model",
        "repeated answer",
        "hand-back",
        "message loaded",
        "provider paused",
        "stale call refused",
        "changes captured",
        "failed snapshot",
        "parked for its sandbox",
    ];
    assert!(histories < 1000 || expected.iter().all(|name| counts.contains_key(name)), "{counts:#?}");
}

#[test]
fn the_promises_hold_after_a_crash_at_every_journal_position() {
    for seed in 0..12 {
        for position in 3..=checked(seed, Some((u64::MAX, false))).records {
            checked(seed, Some((position, false)));
            checked(seed, Some((position, true)));
        }
    }
}

#[test]
fn a_seed_always_gives_the_same_history() {
    assert!((0..20).all(|seed| checked(seed, None).head == checked(seed, None).head));
    assert_ne!(checked(1, None).head, checked(2, None).head);
}
