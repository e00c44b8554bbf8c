//! A simulated host process: the real machine and loop, with chance for a scheduler.

use std::{collections::VecDeque, time::Duration};

use turnhost_checkpoints::{Chain, Entry};
use turnhost_contracts::{
    CallId, ParkReason, ToolStatus, Visibility,
    record::{Content, Record},
};

use super::{
    World,
    disk::Write,
    fixtures::{self, GATED, LEAN, SECRET, TOOLS},
    worker::SimWorker,
};
use crate::{
    run::{
        Ledger, Machine, MachineConfig,
        backoff::ProviderPaused,
        machine::{Action, Durability, Input, ModelCall},
    },
    snapshot::{Captured, Scope},
    tool::ToolOutput,
};

/// Why a host does not go on.
#[derive(Debug, PartialEq, Eq)]
pub(super) enum Crash {
    /// Its write failed or was fenced, so it ends its tools and writes nothing more.
    LetGo,
    Died,
}

pub(super) struct SimHost {
    machine: Machine,
    chain: Chain,
    epoch: u64,
    window: u64,
    may_read: bool,
    is_draining: bool,
    unwritten: Write,
    worker: Option<SimWorker>,
    model: Option<ModelCall>,
    /// The running calls, and whether each has been interrupted.
    tools: Vec<(CallId, bool)>,
    /// Set if the sandbox has a place.
    pipe: Option<Pipe>,
    /// The snapshot that is being taken.
    capturing: Option<Scope>,
    /// Whether it has had to give snapshots up, or never took any.
    has_no_snapshots: bool,
}

/// What the host has found out about the way to the sandbox's place.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Pipe {
    /// It has not been tried since the last call, which may have broken it.
    Untried,
    Attaching,
    Attached,
    OutOfReach,
}

impl SimHost {
    pub(super) fn resume(world: &mut World) -> Result<Self, Crash> {
        world.disk.epoch += 1;
        let (mut ledger, chain) = world.disk.recover();
        let mut setup = ledger.run.setup.clone();
        setup.budget.steps += 1;
        // The clock may have jumped to the budget's end, so the bound against overflow stays ahead of it.
        let time_max = (world.now + 1).next_multiple_of(1 << 40);
        setup.budget.time_ms = setup.budget.time_ms.map(|time| (time * 2).min(time_max));
        let window = setup.context_tokens;
        let may_read = setup.visibility == Visibility::Resolved;
        let pipe = setup.driver.as_ref().map(|_| Pipe::Untried);
        let snapshots = setup.snapshots;
        let resumed =
            ledger.record(world.now, Record::Resumed { setup: Box::new(setup), fresh: false }, None);
        let (checkpoint, attended) = (world.disk.checkpoint(), world.rng.one_in(3));
        let config = MachineConfig {
            tools: TOOLS.clone(),
            checkpoint,
            attended,
            snapshots,
            ..MachineConfig::default()
        };
        let mut host = Self {
            machine: Machine::new(world.disk.run, world.disk.secret.clone(), ledger, config),
            chain,
            epoch: world.disk.epoch,
            window,
            may_read,
            is_draining: false,
            unwritten: Write::default(),
            worker: None,
            model: None,
            tools: Vec::new(),
            pipe,
            capturing: None,
            has_no_snapshots: !snapshots,
        };
        host.record(resumed, world)?;
        host.commit(true, world)?;
        host.read_mail(world).map(|()| host)
    }

    pub(super) fn has_lease(&self, world: &World) -> bool {
        self.epoch == world.disk.epoch
    }

    /// A stale driver knows nothing of what its successor has changed, and the store will refuse its last write.
    fn check_captured(&self, world: &mut World) {
        if !self.has_no_snapshots && self.has_lease(world) {
            world.judge.check_captured(self.machine.ledger());
        }
    }

    /// Whether only a person can move it on.
    pub(super) fn is_idle(&self) -> bool {
        self.model.is_none()
            && self.tools.is_empty()
            && self.pipe != Some(Pipe::Attaching)
            && self.capturing.is_none()
            && self.machine.deadline().is_none()
    }

    /// Lets one thing happen, and says whether the run has stopped or has been handed back.
    pub(super) fn advance(&mut self, world: &mut World) -> Result<bool, Crash> {
        if let Some(last) = self.machine.conclusion(world.now) {
            assert!(
                self.worker.is_none() && self.model.is_none() && self.tools.is_empty(),
                "a stop leaves an orphan"
            );
            self.commit(false, world)?;
            if !world.disk.unread().is_empty() {
                return self.read_mail(world).map(|()| false);
            }
            if last.outcome.reason == Some(ParkReason::Sandbox) {
                assert_eq!(self.pipe, Some(Pipe::OutOfReach));
                world.judge.observations.push("parked for its sandbox");
            }
            self.check_captured(world);
            self.record(last.entry, world)?;
            self.commit(true, world)?;
            world.judge.reported(&world.disk);

            return Ok(true);
        }
        if self.machine.can_be_handed_back() {
            assert!(self.tools.is_empty(), "a run is handed back while a call runs");
            self.check_captured(world);
            self.commit(true, world)?;
            world.judge.observations.push("hand-back");
            return Ok(true);
        }
        if !self.is_draining && world.fault(150, "drain") {
            self.is_draining = true;
            self.feed(Input::Drain, world)?;
            return Ok(false);
        }
        match world.rng.below(12) {
            0 => self.commit(false, world)?,
            1 if self.capturing.is_some() => self.finish_snapshot(world)?,
            1 => self.read_mail(world)?,
            2 | 3 => self.finish_model(world)?,
            4 if self.pipe == Some(Pipe::Attaching) => self.finish_attaching(world)?,
            4 | 5 => self.finish_tool(world)?,
            6 => {
                let is_waiting =
                    self.model.is_none() && self.worker.as_ref().is_none_or(|worker| worker.hangs);
                let jump = self.machine.deadline().filter(|_| is_waiting);
                world.now = world.now.max(jump.unwrap_or(0));
                self.feed(Input::Tick, world)?;
            }
            _ => self.run_worker(world)?,
        }
        Ok(false)
    }

    fn read_mail(&mut self, world: &mut World) -> Result<(), Crash> {
        self.commit(false, world)?;
        self.feed(Input::Mail(world.disk.unread()), world)
    }

    fn finish_model(&mut self, world: &mut World) -> Result<(), Crash> {
        if self.model.is_some() && world.fault(20, "slow model") {
            world.now += 100_000;
            return self.feed(Input::Tick, world);
        }
        let Some(call) = self.model.take() else { return Ok(()) };
        if world.fault(30, "provider paused") {
            let wait = Duration::from_secs(if world.rng.one_in(2) { 10 } else { 600 });
            return self.feed(Input::ProviderPaused(ProviderPaused { cause: SECRET.into(), wait }), world);
        }
        let reply = fixtures::reply(&call, world);
        world.judge.answered(&call, reply.is_ok());
        self.feed(Input::Model(reply), world)
    }

    fn finish_attaching(&mut self, world: &mut World) -> Result<(), Crash> {
        let fails = world.fault(8, "sandbox out of reach");
        self.pipe = Some(if fails { Pipe::OutOfReach } else { Pipe::Attached });
        self.feed(Input::SandboxReached(if fails { Err(SECRET.into()) } else { Ok(()) }), world)
    }

    fn finish_snapshot(&mut self, world: &mut World) -> Result<(), Crash> {
        let Some(scope) = self.capturing.take() else { return Ok(()) };
        if world.fault(25, "failed snapshot") {
            return self.feed(Input::SnapshotTaken(Err("it cannot be read".into())), world);
        }
        let snapshot = world.judge.snapshot();
        let latest = self.machine.ledger().run.snapshots.latest();
        let total =
            (scope != Scope::Baseline && latest.is_some_and(|latest| latest != snapshot)).then_some(1);
        let captured =
            Captured { snapshot, total, report: Default::default(), has_jobs: world.rng.one_in(4) };
        self.feed(Input::SnapshotTaken(Ok(captured)), world)
    }

    /// Any of the running calls may be the next to end.
    fn finish_tool(&mut self, world: &mut World) -> Result<(), Crash> {
        if self.tools.is_empty() {
            return Ok(());
        }
        let (call, interrupted) = self.tools.remove(world.rng.below(self.tools.len() as u64) as usize);
        if self.pipe == Some(Pipe::Attached) {
            self.pipe = Some(Pipe::Untried);
        }
        let status = if interrupted { ToolStatus::Interrupted } else { ToolStatus::Ok };
        // Only results of some size are masked.
        let repeats_max = if self.machine.ledger().run.setup.worker == LEAN { 400 } else { 60 };
        let output = SECRET.repeat(world.rng.below(repeats_max) as usize);
        self.feed(Input::Tool(call, ToolOutput::new(status, output)), world)
    }

    fn run_worker(&mut self, world: &mut World) -> Result<(), Crash> {
        let Some(worker) = self.worker.as_mut().filter(|worker| !worker.hangs) else { return Ok(()) };
        worker.hangs = world.fault(400, "worker hang");
        if world.fault(100, "worker crash") {
            return self.feed(Input::LinkBroken("closed its pipe".into()), world);
        }
        match worker.advance(world) {
            Some(frame) => self.feed(Input::Frame(frame), world),
            None => Ok(()),
        }
    }

    fn feed(&mut self, input: Input, world: &mut World) -> Result<(), Crash> {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            for action in self.machine.handle(world.now, input) {
                if world.fault(150, "host crash") {
                    return Err(Crash::Died);
                }
                inputs.extend(self.perform(action, world)?);
            }
        }
        let Ledger { catalog, unread, run, loop_requests, unsent_notes, .. } = self.machine.ledger();
        let results: Vec<_> =
            (0..run.batch.calls().len()).filter_map(|index| run.batch.result(index)).collect();
        let is_needed = |ordinal| {
            unread.contains(&ordinal)
                || loop_requests.replies.contains(&ordinal)
                || unsent_notes.contains(&ordinal)
                || results.contains(&ordinal) && !run.batch.is_settled()
        };
        assert!(catalog.held_outside_context().all(is_needed), "content outside the context stays in memory");
        Ok(())
    }

    /// Returns the input that the action gives at once, if it gives one.
    fn perform(&mut self, action: Action, world: &mut World) -> Result<Option<Input>, Crash> {
        match action {
            Action::Record(entry) => self.record(entry, world)?,
            Action::MarkRead(mail) => self.unwritten.read.push(mail),
            Action::SaveCheckpoint(checkpoint) => self.unwritten.checkpoint = Some(checkpoint),
            // Chance decides when.
            Action::Persist(Durability::Soon) => {}
            Action::Persist(durability) => self.commit(durability == Durability::Synced, world)?,
            Action::LaunchWorker => {
                let worker = SimWorker::start(self.may_read, &self.machine.ledger().run.setup, world);
                if !self.machine.ledger().loop_requests.keys.is_empty() {
                    world.judge.observations.push("loop ran again");
                }
                assert!(self.worker.replace(worker).is_none(), "two workers run at once");
                return Ok(Some(Input::WorkerStarted));
            }
            Action::Send(frame) => {
                self.worker.as_mut().expect("a frame goes to a live worker").receive(&frame)
            }
            Action::EndWorker => {
                self.worker = None;
                return Ok(Some(Input::WorkerEnded { how: String::new(), stderr: String::new() }));
            }
            Action::CallModel(call) => {
                world.judge.check_request(&call, self.window);
                assert!(self.model.replace(call).is_none(), "two model calls run at once");
            }
            Action::Program(action) => panic!("a run with a worker gave {action:?}"),
            Action::DropModel => self.model = None,
            Action::Execute(permit) => {
                assert!(!self.is_draining, "a call starts while the host drains");
                let call = permit.into_parts().0;
                let is_in_reach = self.pipe.is_none_or(|pipe| pipe == Pipe::Attached);
                assert!(is_in_reach || call.tool == GATED, "a call starts with the pipe {:?}", self.pipe);
                let setup = &self.machine.ledger().run.setup;
                if TOOLS.get(&call.tool).unwrap().definition.may_change_files(setup) {
                    let latest = self.machine.ledger().run.snapshots.latest();
                    let is_ready = self.capturing.is_none() && latest.is_some();
                    assert!(
                        self.has_no_snapshots || is_ready,
                        "a call may change files that are not captured"
                    );
                    world.judge.changed_files(!self.has_no_snapshots);
                }
                world.judge.executed(&call, self.tools.len(), self.has_lease(world), &world.disk);
                self.tools.push((call.call, false));
            }
            Action::ReachSandbox => assert_eq!(self.pipe.replace(Pipe::Attaching), Some(Pipe::Untried)),
            Action::TakeSnapshot(scope) => {
                assert!(self.capturing.replace(scope).is_none(), "two snapshots are taken at once")
            }
            Action::ObserveFiles(paths) => {
                let hash = |(call, _): (CallId, String)| {
                    (call, [world.judge.edited_files.contains(&call).into(); 32])
                };
                return Ok(Some(Input::FilesObserved(paths.into_iter().map(hash).collect())));
            }
            Action::Interrupt => self.tools.iter_mut().for_each(|(_, interrupted)| *interrupted = true),
            Action::LoadMessages { locations, frame } => {
                self.commit(false, world)?;
                world.judge.observations.push("message loaded");
                let load = |seq| match world.disk.journal().find(|(entry, _)| entry.seq == seq) {
                    Some((Entry { content: Some(Content::Message(message)), .. }, _)) => message.clone(),
                    _ => panic!("record {seq} has no message"),
                };
                let messages =
                    locations.iter().map(|(ordinal, location)| (*ordinal, load(location.seq))).collect();
                return Ok(Some(Input::MessagesLoaded { messages, frame }));
            }
        }
        Ok(None)
    }

    fn record(&mut self, entry: Entry, world: &mut World) -> Result<(), Crash> {
        let (seq, row) = (entry.seq, self.chain.append(&entry));
        // The real driver commits mail in one piece with the records that it causes.
        let is_mail = matches!(
            entry.record,
            Record::InputReceived | Record::ApprovalDecided { .. } | Record::Cancelling { .. }
        );
        if entry.record == Record::FilesSkipped {
            self.has_no_snapshots = true;
            world.judge.changed_files(false);
        }
        // The real driver's next commit after these is a synced one.
        let is_synced = matches!(entry.record, Record::Stopped { .. } | Record::ToolDeferred { .. });
        self.unwritten.entries.push((entry, row));
        match world.crash_at.take_if(|(position, _)| *position == seq) {
            Some((_, true)) if !is_mail => self.commit(is_synced, world).and(Err(Crash::Died)),
            Some(_) => Err(Crash::Died),
            None => Ok(()),
        }
    }

    fn commit(&mut self, sync: bool, world: &mut World) -> Result<(), Crash> {
        let write = std::mem::take(&mut self.unwritten);
        // As in the real store, a commit with nothing in it syncs nothing.
        if write.entries.is_empty() && write.read.is_empty() && write.checkpoint.is_none() {
            return if self.has_lease(world) || !world.rng.one_in(20) { Ok(()) } else { Err(Crash::LetGo) };
        }
        if !self.has_lease(world) {
            return Err(Crash::LetGo);
        }
        // A write that reports failure may have happened all the same.
        let fails = world.fault(60, "failed write");
        if !fails || world.rng.one_in(3) {
            // Others act on these as soon as they can see them, and the real store shows a write only once it is done.
            let is_seen = |(entry, _): &(Entry, _)| {
                matches!(entry.record, Record::Stopped { .. } | Record::ToolDeferred { .. })
            };
            let is_synced = sync && (!fails || write.entries.iter().any(is_seen));
            world.disk.write(write, is_synced);
        }
        if fails { Err(Crash::LetGo) } else { Ok(()) }
    }
}
