//! The task that owns a run. It performs the machine's actions and feeds it what happens, and decides nothing.

use std::{collections::VecDeque, pin::Pin, sync::Arc};

use tokio::{
    sync::{mpsc, oneshot},
    time::Sleep,
};
use turnhost_checkpoints::Store;
use turnhost_contracts::{
    Error, ErrorCode, Outcome, RunId, RunStatus, ThreadId,
    record::{Access, Millis},
};
use turnhost_wire::{Answer, HostFrame, RefusalCode, WorkerFrame};

use super::{
    Feed, Machine, ModelSlot, Scribe, ToolSlots,
    clock::Clock,
    machine::{Action, Conclusion, Durability, Input, refusal},
    recover::recall,
};
use crate::launch::{Link, Prepared};

/// How long a record that nothing depends on may wait for others to share its commit.
const COMMIT_DELAY_MS: Millis = 5;
/// How long a run that is to be handed back waits for its model.
const HAND_BACK_PATIENCE_MS: Millis = 10_000;
/// The timer is never set further ahead than this.
const SLEEP_MS_MAX: Millis = 3_600_000;

/// A decision about the network, and where to say that it is in the journal.
pub(crate) type AccessRequest = (Access, oneshot::Sender<()>);

/// What a run acts through.
pub(crate) struct Crew {
    pub(crate) worker: Prepared,
    /// A worker that has been started already, with what it said first.
    pub(crate) greeted: Option<(Link, Result<WorkerFrame, String>)>,
    pub(crate) model: ModelSlot,
    pub(crate) tools: ToolSlots,
    pub(crate) accesses: mpsc::Receiver<AccessRequest>,
}

pub(crate) struct Driver {
    run: RunId,
    thread: ThreadId,
    machine: Machine,
    scribe: Scribe,
    store: Arc<dyn Store>,
    feed: Arc<Feed>,
    crew: Crew,
    link: Option<Link>,
    clock: Clock,
    timer: Pin<Box<Sleep>>,
    timer_at: Millis,
    /// When the records that wait for a commit must get one.
    commit_at: Option<Millis>,
    /// Set once the run is to be handed back: when that becomes urgent.
    hand_back_by: Option<Millis>,
}

impl Driver {
    pub(crate) fn new(
        machine: Machine,
        scribe: Scribe,
        store: Arc<dyn Store>,
        feed: Arc<Feed>,
        crew: Crew,
    ) -> Self {
        let (clock, (run, thread)) = (Clock::start(), machine.ids());
        let timer_at = clock.now() + SLEEP_MS_MAX;
        let timer = Box::pin(tokio::time::sleep_until(clock.instant(timer_at)));
        Self {
            run,
            thread,
            machine,
            scribe,
            store,
            feed,
            crew,
            link: None,
            clock,
            timer,
            timer_at,
            commit_at: None,
            hand_back_by: None,
        }
    }

    /// Drives the run until it stops or is handed back. After an error it has not stopped, and can be resumed.
    pub(crate) async fn drive(mut self) -> Result<Outcome, Error> {
        let expired = self.scribe.lease().expired();
        let stopped = tokio::select! {
            biased;
            lost = expired => Err(lost),
            stopped = self.until_stopped() => stopped,
        };
        match stopped {
            Ok(Some(last)) => Ok(self.scribe.release(last)),
            Ok(None) => Ok(Outcome::new(RunStatus::Queued)),
            // Nothing may go on that the journal cannot account for.
            Err(error) => {
                self.crew.model.abandon();
                let _ = self.crew.tools.stop().await;
                Err(error)
            }
        }
    }

    async fn until_stopped(&mut self) -> Result<Option<Conclusion>, Error> {
        loop {
            let mail = self.scribe.unread().await?;
            self.feed_machine(Input::Mail(mail)).await?;
            while self.machine.conclusion(self.clock.now()).is_none() {
                if self.hand_back_by.is_some_and(|by| self.machine.can_be_handed_back(by <= self.clock.now()))
                {
                    return self.hand_back().await.map(|()| None);
                }
                if let Some(input) = self.next_input().await? {
                    self.feed_machine(input).await?;
                }
            }
            if let Err(error) = self.crew.tools.stop().await {
                self.feed_machine(Input::Warning(format!(
                    "the run's processes may not all have ended: {error}"
                )))
                .await?;
            }
            if let Some(last) = self.machine.conclusion(self.clock.now())
                && self.scribe.conclude(&last).await?
            {
                return Ok(Some(last));
            }
        }
    }

    async fn hand_back(&mut self) -> Result<(), Error> {
        self.crew.model.abandon();
        end_worker(self.link.take()).await;
        self.crew.tools.stop().await?;
        self.scribe.hand_back().await
    }

    async fn next_input(&mut self) -> Result<Option<Input>, Error> {
        self.set_timer();
        let Self { scribe, crew, link, .. } = self;
        let frame = async {
            match link {
                Some(link) => link.recv().await,
                None => std::future::pending().await,
            }
        };
        // The worker comes last, so that however fast it talks it can starve nothing.
        Ok(tokio::select! {
            biased;
            result = scribe.committed(), if scribe.is_committing() => result.map(|()| None)?,
            () = self.feed.doorbell.notified() => Some(Input::Mail(scribe.unread().await?)),
            () = self.feed.left.notified() => Some(Input::Unattended),
            () = self.feed.recalled.notified() => {
                self.hand_back_by = Some(self.clock.now() + HAND_BACK_PATIENCE_MS);
                None
            }
            () = &mut self.timer => {
                self.timer_at = Millis::MAX;
                Some(Input::Tick)
            }
            (call, output) = crew.tools.finished() => Some(Input::Tool(call, output)),
            answered = crew.model.answered() => Some(Input::Model(answered)),
            Some((access, journaled)) = crew.accesses.recv() => {
                self.feed_machine(Input::Access(access)).await?;
                let _ = journaled.send(());
                None
            }
            frame = frame => Some(frame.map_or_else(Input::LinkBroken, Input::Frame)),
        })
    }

    /// Deadlines move later with every frame. Waking early and looking again is cheaper than following them.
    fn set_timer(&mut self) {
        let now = self.clock.now();
        if self.commit_at.is_some_and(|at| at <= now) {
            self.scribe.begin(false);
        }
        self.commit_at = self.scribe.is_behind().then(|| self.commit_at.unwrap_or(now + COMMIT_DELAY_MS));
        let commit_at = self.commit_at.filter(|at| *at > now);
        let due = [self.machine.deadline(), commit_at, self.hand_back_by.filter(|by| *by > now)]
            .into_iter()
            .flatten()
            .fold(now + SLEEP_MS_MAX, Millis::min);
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
            Action::Record(entry) => self.scribe.record(entry),
            Action::MarkRead(mail) => self.scribe.mark_read(mail),
            Action::Keep(checkpoint) => self.scribe.keep(checkpoint),
            Action::Persist(Durability::Soon) => self.commit_at = Some(0),
            Action::Persist(durability) => self.scribe.persist(durability == Durability::Synced).await?,
            Action::LaunchWorker => return Ok(self.launch()),
            Action::Send(frame) => self.send(&frame),
            Action::EndWorker => return Ok(Some(end_worker(self.link.take()).await)),
            Action::CallModel(call) => self.crew.model.begin(call),
            Action::DropModel => self.crew.model.abandon(),
            // The host may have stood still since it stored the intent.
            Action::Execute(permit) => {
                self.scribe.lease().check().map(|()| self.crew.tools.execute(permit))?
            }
            Action::Interrupt => self.crew.tools.interrupt(),
            Action::Recall { places, frame } => {
                self.scribe.persist(false).await?;
                return Ok(Some(Input::Recalled {
                    messages: recall(&*self.store, self.thread, &places).await?,
                    frame,
                }));
            }
        }
        Ok(None)
    }

    fn launch(&mut self) -> Option<Input> {
        let (link, first) = match self.crew.greeted.take() {
            Some((link, first)) => (link, Some(first)),
            None => match self.crew.worker.launch(self.run) {
                Ok(link) => (link, None),
                Err(error) => return Some(Input::LinkBroken(format!("could not be started ({error})"))),
            },
        };
        self.link = Some(link);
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

pub(super) async fn end_worker(link: Option<Link>) -> Input {
    let (how, stderr) = match link {
        Some(link) => link.end().await,
        None => Default::default(),
    };
    Input::WorkerEnded { how, stderr }
}

/// Stops a run whose cancellation is in its inbox or journal. That takes no worker, model or sandbox.
pub(crate) async fn wind_up(mut machine: Machine, mut scribe: Scribe) -> Result<(), Error> {
    loop {
        for action in machine.handle(super::now(), Input::Mail(scribe.unread().await?)) {
            match action {
                Action::Record(entry) => scribe.record(entry),
                Action::MarkRead(mail) => scribe.mark_read(mail),
                _ => {}
            }
        }
        let lost =
            || Error::new(ErrorCode::StoreDamaged, "the request to cancel the run is missing from its inbox");
        let last = machine.conclusion(super::now()).ok_or_else(lost)?;
        if scribe.conclude(&last).await? {
            scribe.release(last);
            return Ok(());
        }
    }
}
