//! The task that owns a run. It performs the machine's actions and feeds it what happens, and decides nothing.

use std::{collections::VecDeque, pin::Pin, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Fuse},
};
use tokio::{
    sync::{Notify, mpsc, oneshot},
    time::Sleep,
};

use tokio_util::sync::CancellationToken;
use turnhost_checkpoints::Mail;
use turnhost_contracts::{
    Error, ErrorCode, Outcome, RunId, RunStatus, ThreadId,
    record::{Access, Millis},
};
use turnhost_wire::{Answer, HostFrame, RefusalCode, WorkerFrame};

use super::{
    JournalWriter, Machine, ModelSlot, ProgramSlot, ThreadCache, ToolSlots,
    clock::Clock,
    machine::{Action, Conclusion, Durability, Input, refusal},
    recover::load_messages,
};
use crate::launch::{Link, PreparedLane};

/// How long a record that nothing depends on may wait for others to share its commit.
const COMMIT_DELAY_MS: Millis = 5;
/// The timer is never set further ahead than this.
const SLEEP_MS_MAX: Millis = 3_600_000;

/// A decision about the network, and where to say that it is in the journal.
pub(crate) type AccessRequest = (Access, oneshot::Sender<()>);

/// A worker that has been started already, with what it said first.
pub(crate) type GreetedWorker = (Link, Result<WorkerFrame, String>);

/// How the rest of this process gets a driver's attention.
#[derive(Default)]
pub(crate) struct RunSignals {
    /// The run may have unread mail.
    pub(crate) mail: Notify,
    /// The person who attended the run has left.
    pub(crate) unattended: Notify,
}

/// Everything outside the journal that a driver acts on or listens to.
pub(crate) struct DriverIo {
    pub(crate) worker: PreparedLane,
    pub(crate) greeted: Option<GreetedWorker>,
    pub(crate) model: ModelSlot,
    pub(crate) tools: ToolSlots,
    /// Set if an agent program takes the worker's place.
    pub(crate) program: Option<ProgramSlot>,
    pub(crate) accesses: mpsc::Receiver<AccessRequest>,
    pub(crate) signals: Arc<RunSignals>,
    /// Cancelled when the run is to be handed back to the queue.
    pub(crate) drain: CancellationToken,
    /// Gets the ledger when the run stops.
    pub(crate) threads: Arc<ThreadCache>,
}

/// Drives one run, from a start or a resume to its next stop.
pub(crate) struct RunDriver {
    run: RunId,
    thread: ThreadId,
    machine: Machine,
    journal: JournalWriter,
    io: DriverIo,
    /// The pipe to the worker, while one runs.
    link: Option<Link>,
    /// Whether the machine has yet to hear that this worker exists.
    is_starting: bool,
    clock: Clock,
    timer: Pin<Box<Sleep>>,
    timer_at: Millis,
    /// When the records that wait for a commit must get one.
    commit_at: Option<Millis>,
    /// Ends when the host begins to drain.
    drain: Fuse<BoxFuture<'static, ()>>,
}

impl RunDriver {
    pub(crate) fn new(machine: Machine, journal: JournalWriter, io: DriverIo) -> Self {
        let (run, thread) = machine.ids();
        let drain = io.drain.clone().cancelled_owned().boxed().fuse();
        let clock = Clock::start();
        let timer_at = clock.now() + SLEEP_MS_MAX;
        let timer = Box::pin(tokio::time::sleep_until(clock.instant(timer_at)));
        Self {
            run,
            thread,
            machine,
            journal,
            io,
            link: None,
            is_starting: false,
            clock,
            timer,
            timer_at,
            commit_at: None,
            drain,
        }
    }

    /// Drives the run until it stops or is handed back. After an error it has not stopped, and can be resumed.
    pub(crate) async fn drive(mut self) -> Result<Outcome, Error> {
        let expired = self.journal.lease().expired();
        let stopped = tokio::select! {
            biased;
            lost = expired => Err(lost),
            stopped = self.until_stopped() => stopped,
        };
        match stopped {
            Ok(Some(last)) => {
                self.io.threads.insert(self.machine.into_ledger());
                Ok(self.journal.release(last))
            }
            Ok(None) => Ok(Outcome::new(RunStatus::Queued)),
            // Nothing may go on that the journal cannot account for.
            Err(error) => {
                tracing::debug!(code = %error.code, "the run is interrupted");
                self.io.model.abandon();
                self.io.program = None;
                let _ = self.io.tools.stop().await;
                while let Some(warning) = self.io.tools.take_warning() {
                    tracing::warn!("{warning}");
                }
                Err(error)
            }
        }
    }

    async fn until_stopped(&mut self) -> Result<Option<Conclusion>, Error> {
        loop {
            let mail = read_mail(&mut self.journal, &mut self.io.tools).await?;
            self.feed_machine(mail).await?;
            while self.machine.conclusion(self.clock.now()).is_none() {
                if self.machine.can_be_handed_back() {
                    return self.hand_back().await.map(|()| None);
                }
                if let Some(input) = self.next_input().await? {
                    self.feed_machine(input).await?;
                }
            }
            let stopped = self.io.tools.stop().await;
            self.record_warnings().await?;
            if let Err(error) = stopped {
                self.feed_machine(Input::Warning(format!("the run's sandbox did not stop cleanly: {error}")))
                    .await?;
            }
            if let Some(last) = self.machine.conclusion(self.clock.now())
                && self.journal.conclude(&last).await?
            {
                return Ok(Some(last));
            }
        }
    }

    async fn hand_back(&mut self) -> Result<(), Error> {
        tracing::debug!("the run is handed back to the queue");
        self.io.model.abandon();
        end_worker(self.link.take()).await;
        let stopped = self.io.tools.stop().await;
        self.record_warnings().await?;
        stopped?;
        self.journal.hand_back().await
    }

    /// Records what the sandbox had to say as it stopped.
    async fn record_warnings(&mut self) -> Result<(), Error> {
        while let Some(warning) = self.io.tools.take_warning() {
            self.feed_machine(Input::Warning(warning)).await?;
        }
        Ok(())
    }

    async fn next_input(&mut self) -> Result<Option<Input>, Error> {
        self.set_timer();
        let Self { journal, io, link, is_starting, drain, .. } = self;
        let from_worker = async {
            match link {
                Some(link) if *is_starting => {
                    link.started().await;
                    *is_starting = false;
                    Input::WorkerStarted
                }
                Some(link) => link.recv().await.map_or_else(Input::LinkBroken, Input::Frame),
                None => std::future::pending().await,
            }
        };
        // The worker comes last, so that however fast it talks it can starve nothing.
        Ok(tokio::select! {
            biased;
            () = drain => Some(Input::Drain),
            result = journal.committed(), if journal.is_committing() => result.map(|()| None)?,
            () = io.signals.mail.notified() => Some(read_mail(journal, &mut io.tools).await?),
            () = io.signals.unattended.notified() => Some(Input::Unattended),
            () = &mut self.timer => {
                self.timer_at = Millis::MAX;
                Some(Input::Tick)
            }
            input = io.tools.next_input() => Some(input),
            input = io.model.finished() => Some(input),
            Some((access, journaled)) = io.accesses.recv() => {
                self.feed_machine(Input::Access(access)).await?;
                let _ = journaled.send(());
                None
            }
            input = ProgramSlot::next_input(&mut io.program) => Some(input),
            input = from_worker => Some(input),
        })
    }

    /// Deadlines move later with every frame. Waking early and looking again is cheaper than following them.
    fn set_timer(&mut self) {
        let now = self.clock.now();
        if self.commit_at.is_some_and(|at| at <= now) {
            self.journal.begin(false);
        }
        self.commit_at =
            self.journal.has_uncommitted().then(|| self.commit_at.unwrap_or(now + COMMIT_DELAY_MS));
        let commit_at = self.commit_at.filter(|at| *at > now);
        let due =
            [self.machine.deadline(), commit_at].into_iter().flatten().fold(now + SLEEP_MS_MAX, Millis::min);
        if due < self.timer_at {
            self.timer_at = due;
            self.timer.as_mut().reset(self.clock.instant(due));
        }
    }

    async fn feed_machine(&mut self, input: Input) -> Result<(), Error> {
        let mut inputs = VecDeque::from([input]);
        while let Some(input) = inputs.pop_front() {
            for action in self.machine.handle(self.clock.now(), input) {
                inputs.extend(self.perform(action).await?);
            }
        }
        Ok(())
    }

    /// Returns the input that the action gives at once, if it gives one.
    async fn perform(&mut self, action: Action) -> Result<Option<Input>, Error> {
        match action {
            Action::Record(entry) => self.journal.record(entry),
            Action::MarkRead(mail) => self.journal.mark_read(mail),
            Action::SaveCheckpoint(checkpoint) => self.journal.save_checkpoint(checkpoint),
            Action::Persist(Durability::Soon) => self.commit_at = Some(0),
            Action::Persist(durability) => self.journal.persist(durability == Durability::Synced).await?,
            Action::LaunchWorker => return Ok(self.launch()),
            Action::Send(frame) => self.send(&frame),
            Action::EndWorker => return Ok(Some(end_worker(self.link.take()).await)),
            Action::CallModel(call) => self.io.model.begin(call),
            Action::DropModel => self.io.model.abandon(),
            Action::Execute(permit) => {
                // The host may have been suspended since it stored the intent.
                self.journal.lease().check()?;
                self.io.tools.execute(permit);
            }
            Action::ObserveFiles(paths) => {
                return Ok(Some(Input::FilesObserved(self.io.tools.hash_files(paths).await?)));
            }
            Action::ReachSandbox => self.io.tools.reach_sandbox(),
            Action::Program(action) => {
                if let Some(program) = &mut self.io.program {
                    program.perform(action);
                }
            }
            Action::TakeSnapshot(scope) => self.io.tools.take_snapshot(scope),
            Action::Interrupt => self.io.tools.interrupt(),
            Action::LoadMessages { locations, frame } => {
                self.journal.persist(false).await?;
                return Ok(Some(Input::MessagesLoaded {
                    messages: load_messages(self.journal.store(), self.thread, &locations).await?,
                    frame,
                }));
            }
        }
        Ok(None)
    }

    fn launch(&mut self) -> Option<Input> {
        let (link, first) = match self.io.greeted.take() {
            Some((link, first)) => (link, Some(first)),
            None => match self.io.worker.launch(self.run) {
                Ok(link) => (link, None),
                Err(error) => return Some(Input::LinkBroken(format!("could not be started ({error})"))),
            },
        };
        self.link = Some(link);
        self.is_starting = first.is_none();
        first.map(|first| first.map_or_else(Input::LinkBroken, Input::Frame))
    }

    fn send(&mut self, frame: &HostFrame) {
        let Some(link) = &mut self.link else { return };
        // Only resolved content can outgrow a frame, when JSON escapes its arguments a second time.
        if let (Err(_), &HostFrame::Reply { id, .. }) = (link.send(frame), frame) {
            let _ =
                link.send(&HostFrame::Reply { id, answer: Answer::Refused(refusal(RefusalCode::TooLarge)) });
        }
    }
}

async fn read_mail(journal: &mut JournalWriter, tools: &mut ToolSlots) -> Result<Input, Error> {
    let mut unread = journal.unread().await?;
    for (_, mail) in &mut unread {
        if let Mail::Result { output, .. } = mail {
            tools.cap(output);
        }
    }
    Ok(Input::Mail(unread))
}

pub(super) async fn end_worker(link: Option<Link>) -> Input {
    let (how, stderr) = match link {
        Some(link) => link.end().await,
        None => Default::default(),
    };
    Input::WorkerEnded { how, stderr }
}

/// Stops a run whose cancellation is in its inbox or journal. That takes no worker, model or sandbox.
pub(crate) async fn finish_cancelled(mut machine: Machine, mut journal: JournalWriter) -> Result<(), Error> {
    loop {
        for action in machine.handle(super::now(), Input::Mail(journal.unread().await?)) {
            match action {
                Action::Record(entry) => journal.record(entry),
                Action::MarkRead(mail) => journal.mark_read(mail),
                _ => {}
            }
        }
        let lost =
            || Error::new(ErrorCode::StoreDamaged, "the request to cancel the run is missing from its inbox");
        let last = machine.conclusion(super::now()).ok_or_else(lost)?;
        if journal.conclude(&last).await? {
            journal.release(last);
            return Ok(());
        }
    }
}

/// Stops the run of an undo. It takes no mail, since nothing is left to steer or to cancel.
pub(crate) async fn finish_undo(
    mut machine: Machine,
    mut journal: JournalWriter,
    result: Result<(), Error>,
) -> Result<(), Error> {
    machine.end_with(result);
    let last = machine.conclusion(super::now());
    let last = last.ok_or_else(|| Error::new(ErrorCode::Internal, "an undo has work left"))?;
    while !journal.conclude(&last).await? {
        for (mail, _) in journal.unread().await? {
            journal.mark_read(mail);
        }
    }
    journal.release(last);
    Ok(())
}
