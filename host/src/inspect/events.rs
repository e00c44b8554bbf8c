//! A run's events from a cursor.

use std::{
    collections::VecDeque,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{Stream, StreamExt, stream::BoxStream};
use tokio::sync::broadcast::{Receiver, error::RecvError};
use turnhost_checkpoints::read_journal;
use turnhost_contracts::{Error, Event, EventKind, RunId, RunStatus};

use crate::{run::Published, services::Services};

const PAGE_EVENTS_MAX: u64 = 256;
/// What a reader holds of stored events, beyond the one that passes this.
const PAGE_BYTES_MAX: usize = 64 * 1024;
/// How often to look for the events of a run that another process drives.
const POLL: Duration = Duration::from_millis(25);
const QUEUED_POLL: Duration = Duration::from_millis(200);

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

/// Where a stream of events ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Until {
    /// At the last record that is stored now.
    Present,
    /// At the next stop, or at the last record of this host's driver if that comes first.
    EndOfDrive,
    NextStop,
    /// Once the run is neither queued nor driven.
    Idle,
}

/// Reads from the store what it has missed, and otherwise from the run's bus.
struct Reader {
    services: Arc<Services>,
    run: RunId,
    until: Until,
    /// The sequence number of the last stored event that is in `ready` or has been given out.
    cursor: u64,
    /// Events up to here must come from the store.
    stored: u64,
    ready: VecDeque<Event>,
    /// How many records to ask for next. It follows how many have fitted a page.
    page_events: u64,
    live: Option<Receiver<Published>>,
    /// A live event that waits for the stored ones before it.
    early: Option<Published>,
}

impl Events {
    /// The events of `run` that follow its record `cursor`.
    pub(crate) fn open(services: &Arc<Services>, run: RunId, cursor: u64, until: Until) -> Self {
        let is_output = |event: &Result<Event, Error>| {
            matches!(event, Ok(Event { kind: EventKind::ToolOutput { .. }, .. }))
        };
        let all = Self::open_with_output(services, run, cursor, until).0;
        Self(all.filter(move |event| std::future::ready(!is_output(event))).boxed())
    }

    /// The same, with commands' output as it comes.
    pub(super) fn open_with_output(services: &Arc<Services>, run: RunId, cursor: u64, until: Until) -> Self {
        let (services, ready) = (services.clone(), VecDeque::new());
        let mut reader = Reader {
            services,
            run,
            until,
            cursor,
            stored: 0,
            ready,
            page_events: 16,
            live: None,
            early: None,
        };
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
        Self(events.fuse().boxed())
    }
}

impl Reader {
    fn subscribe(&mut self) {
        if self.until != Until::Present
            && let Some(bus) = self.services.live_runs.events(self.run)
        {
            let (receiver, stored) = bus.subscribe();
            self.live = Some(receiver);
            self.stored = stored;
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
        let store = self.services.store().await?;
        let waits = matches!(self.until, Until::NextStop | Until::Idle);
        // Ask this first: a driver writes its last record before it lets go.
        let was_driven = waits && store.is_held(self.run).await?;
        let row = self.services.row(self.run).await?;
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
        let row = self.services.row(self.run).await?;
        let until = self.stored.min(self.cursor + self.page_events);
        let (mut page, mut bytes) = (VecDeque::new(), 0);
        read_journal(&**self.services.store().await?, &row, self.cursor, until, |entry, stored| {
            if bytes < PAGE_BYTES_MAX {
                bytes += stored.body.len() + stored.content.map_or(0, |content| content.len());
                page.push_back(Event::stored(
                    row.id,
                    entry.seq,
                    entry.at,
                    entry.record,
                    entry.content.as_ref(),
                ));
            }
        })
        .await?;
        let events = page.len() as u64;
        self.cursor += events;
        self.page_events =
            if bytes < PAGE_BYTES_MAX { (self.page_events * 2).min(PAGE_EVENTS_MAX) } else { events };
        self.ready = page;
        Ok(())
    }
}
