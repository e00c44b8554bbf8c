//! Histories of a run with an agent program: the real machine and journal, with chance for the program, its
//! provider, the person who is asked and the host's deaths.

use std::{collections::VecDeque, sync::Arc};

use turnhost_checkpoints::{Chain, Entry, Mail};
use turnhost_contracts::{
    CallId, Decision, Isolation, ParkReason, RunStatus, ToolStatus, Usage,
    record::{Content, Preamble, Record},
};

use super::{
    disk::{Disk, Write},
    fixtures::{self, SECRET},
};
use crate::{
    fuzz::Rng,
    model::{ModelError, ModelReply, Relayed},
    run::{
        Machine, MachineConfig,
        machine::{Action, Durability, Input, ProgramAction, ProgramInput, ProgramRequest},
    },
    tool::{ToolOutput, Toolbox, program},
};

const TOKENS_PER_REPLY: u64 = 100;

/// All that outlasts a host.
struct World {
    rng: Rng,
    disk: Disk,
    deaths_left: u64,
    starts: usize,
    approvals: usize,
    /// The requests that the provider has been sent.
    sent: usize,
    has_lost_power: bool,
}

/// The host has died, or its run has stopped.
struct Gone;

struct Host {
    machine: Machine,
    chain: Chain,
    unwritten: Write,
    /// The program's call while it runs, and whether that has been interrupted.
    program: Option<(CallId, bool)>,
    last_id: u64,
    in_flight: Vec<u64>,
    /// The replies that the budget has room for. The last may pass it.
    replies_left: u64,
}

impl Host {
    fn drive(world: &mut World) -> Result<(), Gone> {
        let (mut ledger, chain) = world.disk.recover();
        let mut setup = ledger.run.setup.clone();
        let budget = setup.budget.tokens.insert(setup.budget.tokens.unwrap_or(0) + world.rng.below(500));
        let usage = ledger.run.meter.usage();
        let spent = usage.input_tokens.unwrap_or(0) + usage.output_tokens.unwrap_or(0);
        let replies_left = budget.saturating_sub(spent).div_ceil(TOKENS_PER_REPLY);
        let resumed = ledger.record(1, Record::Resumed { setup: Box::new(setup), fresh: false }, None);
        let config =
            MachineConfig { tools: tools(), program: vec![SECRET.into()], ..MachineConfig::default() };
        let machine = Machine::new(world.disk.run, world.disk.secret.clone(), ledger, config);
        let (unwritten, in_flight) = Default::default();
        let mut host = Self { machine, chain, unwritten, program: None, last_id: 0, in_flight, replies_left };
        host.record(resumed);
        host.commit(true, world);
        host.feed(Input::Mail(world.disk.unread()), world)?;
        for _ in 0..super::EVENTS_MAX {
            if let Some(last) = host.machine.conclusion(1) {
                assert!(host.program.is_none() && host.in_flight.is_empty(), "a stop leaves an orphan");
                host.record(last.entry);
                host.commit(true, world);
                return Ok(());
            }
            let input = host.next_input(world);
            let is_request = matches!(input, Input::Program(ProgramInput::Request(_)));
            host.feed(input, world)?;
            let is_over_budget = is_request && host.replies_left == 0 && host.in_flight.is_empty();
            assert!(
                !(is_over_budget && matches!(host.program, Some((_, false)))),
                "the program is not killed"
            );
        }
        panic!("the run is stuck");
    }

    fn next_input(&mut self, world: &mut World) -> Input {
        let rng = &mut world.rng;
        match (rng.below(12), self.program) {
            // A background job can ask even after the program has ended.
            (0..=3, _) => {
                self.last_id += 1;
                let body = format!("{} {}", SECRET.repeat(20), rng.below(9)).into();
                let request =
                    ProgramRequest { id: self.last_id, api: "messages", body, left_out: Vec::new() };
                Input::Program(ProgramInput::Request(request))
            }
            (4..=8, _) if !self.in_flight.is_empty() => {
                let id = self.in_flight.swap_remove(rng.below(self.in_flight.len() as u64) as usize);
                let reply =
                    ModelReply { usage: Usage::tokens(TOKENS_PER_REPLY - 3, 3), ..ModelReply::new(SECRET) };
                let relayed = match rng.below(8) {
                    0 => Relayed::Failed(ModelError::fatal(SECRET)),
                    1 => Relayed::CutShort { reply, output_bytes: 0, cause: ModelError::fatal("it broke") },
                    _ => Relayed::Reply(reply),
                };
                if !matches!(relayed, Relayed::Failed(_)) {
                    self.replies_left = self.replies_left.checked_sub(1).expect("the budget is outspent");
                }
                Input::Program(ProgramInput::Relayed { id, relayed: Box::new(relayed) })
            }
            (9, Some((call, is_interrupted))) => {
                self.program = None;
                let status = match rng.below(6) {
                    _ if is_interrupted => ToolStatus::Interrupted,
                    0 => ToolStatus::Unknown,
                    1 => ToolStatus::Error,
                    _ => ToolStatus::Ok,
                };
                let stdout = (status == ToolStatus::Ok).then(|| SECRET.to_owned());
                Input::Tool(call, ToolOutput { stdout, ..ToolOutput::new(status, SECRET) })
            }
            (10, _) if rng.one_in(20) => {
                world.disk.post(&Mail::Cancel { by: "sim".into() });
                self.commit(false, world);
                Input::Mail(world.disk.unread())
            }
            _ => Input::Tick,
        }
    }

    fn feed(&mut self, input: Input, world: &mut World) -> Result<(), Gone> {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            for action in self.machine.handle(1, input) {
                if world.deaths_left > 0 && world.rng.one_in(25) {
                    world.deaths_left -= 1;
                    return Err(Gone);
                }
                match action {
                    Action::Record(entry) => self.record(entry),
                    Action::MarkRead(mail) => self.unwritten.read.push(mail),
                    Action::Persist(Durability::Soon) if world.rng.one_in(2) => {}
                    Action::Persist(durability) => self.commit(durability == Durability::Synced, world),
                    Action::ReachSandbox => inputs.push_back(Input::SandboxReached(Ok(()))),
                    Action::Execute(permit) => {
                        world.starts += 1;
                        assert!(world.starts <= 1 + world.approvals, "the program runs again unasked");
                        assert!(self.program.replace((permit.into_parts().0.call, false)).is_none());
                    }
                    Action::Interrupt => {
                        self.program.iter_mut().for_each(|(_, interrupted)| *interrupted = true)
                    }
                    Action::Program(ProgramAction::Relay { id, .. }) => {
                        assert!(matches!(self.program, Some((_, false))), "a request is sent for no program");
                        world.sent += 1;
                        self.in_flight.push(id);
                    }
                    Action::Program(ProgramAction::Close) => {}
                    other => panic!("a run with a program gave {other:?}"),
                }
            }
        }
        Ok(())
    }

    fn record(&mut self, entry: Entry) {
        assert!(!format!("{:?}", entry.record).contains(SECRET), "a record holds content");
        let row = self.chain.append(&entry);
        self.unwritten.entries.push((entry, row));
    }

    fn commit(&mut self, sync: bool, world: &mut World) {
        world.disk.write(std::mem::take(&mut self.unwritten), sync);
    }
}

fn tools() -> Toolbox {
    let mut tools = Toolbox::default();
    tools.add(program::tool()).unwrap();
    tools
}

/// Plays one history, checks it, and gives how it ended and how often the program started.
fn simulate(seed: u64) -> (RunStatus, usize) {
    let mut rng = Rng(seed);
    let mut setup = fixtures::setup(&mut rng);
    setup.isolation = Isolation::Sandbox;
    setup.budget.steps = 500;
    // The provider keeps to this window, and a few requests at a time fit the budget.
    setup.context_tokens = TOKENS_PER_REPLY;
    let mut disk = Disk::new(setup.clone(), &mut rng);
    let (mut ledger, mut chain) = disk.recover();
    let preamble = Preamble { tools: tools().specs().cloned().collect(), ..(*ledger.run.preamble).clone() };
    let resumed = Record::Resumed { setup: Box::new(setup), fresh: false };
    let entry = ledger.record(1, resumed, Some(Content::Preamble(Arc::new(preamble))));
    let row = chain.append(&entry);
    disk.write(Write { entries: vec![(entry, row)], ..Write::default() }, true);

    let deaths_left = rng.below(5);
    let mut world = World { rng, disk, deaths_left, starts: 0, approvals: 0, sent: 0, has_lost_power: false };
    while !world.disk.status().is_finished() {
        if Host::drive(&mut world).is_err() && world.rng.one_in(3) {
            world.has_lost_power = true;
            world.disk.lose_unsynced(&mut world.rng);
        }
        let is_asking = |record: &Record| matches!(record, Record::Stopped { stop } if stop.reason == Some(ParkReason::UnknownOutcome));
        if world.disk.records().next_back().is_some_and(is_asking) && world.rng.one_in(2) {
            let (call, question) = *world.disk.questions().last().unwrap();
            let decision = if world.rng.one_in(4) { Decision::Deny } else { Decision::Approve };
            world.approvals += usize::from(decision == Decision::Approve);
            world.disk.post(&Mail::Decision {
                call,
                question,
                decision,
                by: "sim".into(),
                reason: None,
                always: true,
            });
        }
    }
    let run = world.disk.recover().0.run;
    assert!(run.batch.is_settled() && run.program.open.is_empty(), "a call or a request has no end");
    assert!(
        world.has_lost_power || run.program.requests as usize >= world.sent,
        "a request is not in the journal"
    );
    assert!(world.disk.status() != RunStatus::Completed || run.batch.answer() == Some(SECRET));
    (world.disk.status(), world.starts)
}

#[test]
fn a_program_keeps_to_its_budget_and_runs_again_only_when_approved_in_random_histories() {
    let checked =
        |seed| std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("with the seed {seed}"));
    let endings: Vec<_> = (0..500).map(checked).collect();
    for status in [RunStatus::Completed, RunStatus::Failed, RunStatus::Cancelled] {
        assert!(endings.contains(&(status, 1)) && endings.contains(&(status, 2)), "{status}");
    }
}
