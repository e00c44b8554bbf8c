//! Watching a run: its handle, and its events from a cursor.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream::BoxStream};
use tokio::{
    sync::broadcast::{Receiver, error::RecvError},
    task::JoinHandle,
};
use turnhost_checkpoints::{RunRow, read_journal};
use turnhost_contracts::{Error, ErrorCode, Event, EventKind, Outcome, RunId, RunStatus, ThreadId};

use super::{Host, internal};
use crate::run::Published;

const PAGE_EVENTS_MAX: u64 = 256;
/// How often to look for the events of a run that another process drives.
const POLL: Duration = Duration::from_millis(25);
const QUEUED_POLL: Duration = Duration::from_millis(200);

/// A run that has been started or resumed. It goes on if the handle is dropped.
pub struct Run {
    host: Host,
    id: RunId,
    thread: ThreadId,
    /// The place of the last event before this start or resume.
    after: u64,
    until: Until,
    /// There is none if the run had stopped already, or if another host drives it.
    driver: Option<JoinHandle<Result<Outcome, Error>>>,
}

impl Run {
    pub(super) fn new(
        host: &Host,
        row: &RunRow,
        after: u64,
        driver: Option<JoinHandle<Result<Outcome, Error>>>,
    ) -> Self {
        let until = if driver.is_some() { Until::EndOfDrive } else { Until::NextStop };
        Self { host: host.clone(), id: row.id, thread: row.thread, after, until, driver }
    }

    /// A handle on the same start or resume, which learns of the stop from the events.
    pub(super) fn onlooker(&self) -> Self {
        Self { host: self.host.clone(), driver: None, ..*self }
    }

    /// An onlooker that follows the run through the queue and to other hosts.
    pub(super) fn follower(&self) -> Self {
        Self { until: Until::NextStop, ..self.onlooker() }
    }

    pub(super) fn is_driven_here(&self) -> bool {
        self.driver.is_some()
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// The run's thread.
    pub fn thread(&self) -> ThreadId {
        self.thread
    }

    /// The events from this start or resume up to and including `run.stopped`, with deltas from now on.
    ///
    /// They end sooner if the host that drives the run cannot go on.
    pub fn events(&self) -> Events {
        Reader::open(&self.host, self.id, self.after, self.until)
    }

    /// Says that nobody attends the run any more, so that it parks for approvals after all.
    pub fn leave(&self) {
        self.host.0.live.feed(self.id).iter().for_each(|feed| feed.left.notify_one());
    }

    /// Waits until the run parks or finishes.
    ///
    /// A failed run is an `Ok` with that status. An `Err` means that the host could not go on, as when the
    /// disk is full. The run has not stopped then, and can be resumed.
    pub async fn wait(self) -> Result<Outcome, Error> {
        if let Some(driver) = self.driver {
            return driver.await.map_err(internal)?;
        }
        let mut events = self.events();
        while let Some(event) = events.next().await {
            if let EventKind::RunStopped { outcome, .. } = event?.kind {
                return Ok(*outcome);
            }
        }
        let message =
            format!("the host that drove run {0} is gone; go on with `turnhost resume {0}`", self.id);
        Err(Error::new(ErrorCode::LeaseLost, message))
    }
}

/// A run's events in order. A reader that is slow loses only deltas, and never holds the run up.
pub struct Events(BoxStream<'static, Result<Event, Error>>);

impl Events {
    /// The next event, if there is one. Cancel-safe.
    pub async fn next(&mut self) -> Option<Result<Event, Error>> {
        self.0.next().await
    }
}

impl Stream for Events {
    type Item = Result<Event, Error>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.0.poll_next_unpin(context)
    }
}

impl Host {
    /// The stored events of `run` whose `seq` is above `after`.
    pub fn events(&self, run: RunId, after: u64) -> Events {
        Reader::open(self, run, after, Until::Present)
    }

    /// The same, and then new events as they happen, for as long as the run is queued or any host drives it.
    pub fn follow(&self, run: RunId, after: u64) -> Events {
        Reader::open(self, run, after, Until::Idle)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Until {
    Present,
    /// The next stop, or the last record of this host's driver if that comes first.
    EndOfDrive,
    NextStop,
    Idle,
}

struct Reader {
    host: Host,
    run: RunId,
    until: Until,
    /// The place of the last stored event that is in `ready` or has been given out.
    cursor: u64,
    /// Events up to here must come from the store.
    stored: u64,
    ready: VecDeque<Event>,
    live: Option<Receiver<Published>>,
    /// A live event that waits for the stored ones before it.
    early: Option<Published>,
}

impl Reader {
    fn open(host: &Host, run: RunId, cursor: u64, until: Until) -> Events {
        let (host, ready) = (host.clone(), VecDeque::new());
        let mut reader = Self { host, run, until, cursor, stored: 0, ready, live: None, early: None };
        reader.subscribe();
        let events = futures_util::stream::try_unfold(Some(reader), move |reader| async move {
            let Some(mut reader) = reader else { return Ok(None) };
            let Some(event) = reader.next().await? else { return Ok(None) };
            Ok(match (&event.kind, until) {
                (EventKind::RunResumed(_), Until::EndOfDrive) if event.seq != Some(cursor + 1) => None,
                (EventKind::RunStopped { .. }, Until::EndOfDrive | Until::NextStop) => Some((event, None)),
                _ => Some((event, Some(reader))),
            })
        });
        Events(events.fuse().boxed())
    }

    fn subscribe(&mut self) {
        if let Some(feed) = self.host.0.live.feed(self.run).filter(|_| self.until != Until::Present) {
            let (receiver, stored) = feed.subscribe();
            (self.live, self.stored) = (Some(receiver), stored);
        }
    }

    async fn next(&mut self) -> Result<Option<Event>, Error> {
        loop {
            if let Some(event) = self.ready.pop_front() {
                return Ok(Some(event));
            } else if self.cursor < self.stored {
                self.read_page().await?;
            } else if let Some(published) = self.early.take() {
                // A delta is stale once the record after it has been given out.
                if published.seq == self.cursor + u64::from(published.event.seq.is_some()) {
                    self.cursor = published.seq;
                    return Ok(Some(Arc::unwrap_or_clone(published.event)));
                }
            } else if let Some(live) = &mut self.live {
                match live.recv().await {
                    Ok(published) => {
                        self.stored = published.seq - u64::from(published.event.seq.is_some());
                        self.early = Some(published);
                    }
                    Err(RecvError::Lagged(_)) => {}
                    Err(RecvError::Closed) => self.live = None,
                }
            } else if !self.poll_store().await? {
                return Ok(None);
            }
        }
    }

    /// Looks for news in the store, and says whether there is any or may yet be.
    async fn poll_store(&mut self) -> Result<bool, Error> {
        let (store, waits) = (self.host.store().await?, matches!(self.until, Until::NextStop | Until::Idle));
        // Ask this first: a driver writes its last record before it lets go.
        let was_driven = waits && store.is_held(self.run).await?;
        let row = self.host.row(self.run).await?;
        self.stored = row.head;
        let is_queued = row.status == RunStatus::Queued;
        // And again, since a host may have taken the run from the queue meanwhile.
        let may_grow = waits
            && (is_queued
                || row.status == RunStatus::Running && (was_driven || store.is_held(self.run).await?));
        if self.cursor >= row.head && may_grow {
            tokio::time::sleep(if is_queued { QUEUED_POLL } else { POLL }).await;
            self.subscribe();
        }
        Ok(self.cursor < row.head || may_grow)
    }

    async fn read_page(&mut self) -> Result<(), Error> {
        let (row, until) = (self.host.row(self.run).await?, self.stored.min(self.cursor + PAGE_EVENTS_MAX));
        let (run, ready) = (self.run, &mut self.ready);
        read_journal(&**self.host.store().await?, &row, self.cursor, until, |entry, _| {
            ready.push_back(Event::stored(run, entry.seq, entry.at, entry.record, entry.content.as_ref()));
        })
        .await?;
        self.cursor = until;
        Ok(())
    }
}
