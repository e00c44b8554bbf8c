//! Writes a run's journal. One commit is in flight at a time, and what is recorded meanwhile forms the next.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use turnhost_checkpoints::{
    Chain, Checkpoint, Commit, Committed, Delivery, Entry, Lease, Mail, MailId, SigningKey, Store, Transition,
};
use turnhost_contracts::{Error, Event, Outcome, ParkReason, RunId, RunStatus, record::Record};

use super::{EventBus, machine::Conclusion, trace::trace};
use crate::webhook::Outbox;

/// The only writer of one run's journal. It holds the run's lease, and publishes each record once it is stored.
pub(crate) struct JournalWriter {
    store: Arc<dyn Store>,
    lease: Arc<Lease>,
    chain: Chain,
    events: Arc<EventBus>,
    outbox: Option<Outbox>,
    next: Commit,
    /// Sealed only when it is committed, since a newer one may replace it before that.
    checkpoint: Option<Checkpoint>,
    key: Option<SigningKey>,
    /// The position of the stored checkpoint, if it is one that this host accepted.
    saved_position: Option<u64>,
    /// The commit in flight. It resolves to its last sequence number.
    in_flight: Option<BoxFuture<'static, Result<u64, Error>>>,
}

impl JournalWriter {
    pub(crate) fn new(store: Arc<dyn Store>, lease: Lease, chain: Chain, outbox: Option<Outbox>) -> Self {
        let events = Arc::<EventBus>::default();
        events.stored(chain.seq());
        Self {
            store,
            lease: Arc::new(lease),
            chain,
            events,
            outbox,
            next: Commit::default(),
            checkpoint: None,
            key: None,
            saved_position: None,
            in_flight: None,
        }
    }

    /// Lets the writer sign checkpoints, which replace the stored one at `saved_position`.
    pub(crate) fn with_key(self, key: SigningKey, saved_position: Option<u64>) -> Self {
        Self { key: Some(key), saved_position, ..self }
    }

    pub(crate) fn events(&self) -> &Arc<EventBus> {
        &self.events
    }

    pub(super) fn store(&self) -> &dyn Store {
        &*self.store
    }

    pub(crate) fn lease(&self) -> &Lease {
        &self.lease
    }

    pub(crate) fn record(&mut self, entry: Entry) {
        if let Record::Resumed { setup, .. } = &entry.record {
            let opened = Some((entry.seq, format!("{}:{}", setup.worker, setup.isolation)));
            self.next.transition =
                Some(Transition { opened, ..Transition::new(RunStatus::Running, entry.at) });
        }
        trace(&entry);
        self.next.rows.push(self.chain.append(&entry));
        self.next.deliveries.extend(self.deliveries(&entry));
        self.events.push(event_of(self.lease.run, entry));
    }

    pub(super) fn mark_read(&mut self, mail: MailId) {
        self.next.read.push(mail);
    }

    pub(super) fn save_checkpoint(&mut self, checkpoint: Checkpoint) {
        self.checkpoint = Some(checkpoint);
    }

    /// Whether anything waits for a commit to begin.
    pub(super) fn has_uncommitted(&self) -> bool {
        !self.next.rows.is_empty() || !self.next.read.is_empty() || self.checkpoint.is_some()
    }

    /// Begins a commit unless one is in flight. It advances while [`Self::committed`] is awaited.
    pub(super) fn begin(&mut self, sync: bool) {
        if self.in_flight.is_none() && self.has_uncommitted() {
            // After a loss of power, a receiver must not know of a record that the journal lacks.
            let sync = sync || !self.next.deliveries.is_empty();
            let commit = Commit { sync, ..self.take() };
            let (store, lease, seq) = (self.store.clone(), self.lease.clone(), self.chain.seq());
            self.in_flight = Some(Box::pin(async move { store.commit(&lease, commit).await.map(|_| seq) }));
        }
    }

    pub(super) fn is_committing(&self) -> bool {
        self.in_flight.is_some()
    }

    /// Waits for the commit that is in flight, if there is one. Cancel-safe.
    pub(super) async fn committed(&mut self) -> Result<(), Error> {
        let Some(commit) = &mut self.in_flight else { return Ok(()) };
        let result = commit.await;
        self.in_flight = None;
        result.map(|seq| self.events.stored(seq))
    }

    /// Commits all that has been recorded. With `sync`, that must include a record which is not committed yet.
    pub(crate) async fn persist(&mut self, sync: bool) -> Result<(), Error> {
        self.committed().await?;
        self.begin(sync);
        self.committed().await
    }

    /// The mail that is not in the journal yet.
    pub(super) async fn unread(&mut self) -> Result<Vec<(MailId, Mail)>, Error> {
        self.persist(false).await?;
        self.store.unread(self.lease.run).await
    }

    /// Commits the run's last entry, unless mail is unread. Says whether it did.
    pub(super) async fn conclude(&mut self, last: &Conclusion) -> Result<bool, Error> {
        let Conclusion { entry, outcome, retry_at } = last;
        self.persist(false).await?;
        let mut chain = self.chain.clone();
        let asks = matches!(
            outcome.reason,
            Some(ParkReason::Approval | ParkReason::UnknownOutcome | ParkReason::ToolResult)
        );
        let awaits = if asks { outcome.pending.len() as u32 } else { 0 };
        let transition = Transition {
            reason: outcome.reason,
            wake_at: *retry_at,
            awaits,
            ..Transition::new(outcome.status, entry.at)
        };
        let commit = Commit {
            rows: vec![chain.append(entry)],
            deliveries: self.deliveries(entry),
            transition: Some(transition),
            sync: true,
            unless_mail: true,
            ..Commit::default()
        };
        Ok(self.store.commit(&self.lease, commit).await? == Committed::Yes)
    }

    /// Commits all that has been recorded, and puts the run back in the queue.
    pub(super) async fn hand_back(&mut self) -> Result<(), Error> {
        self.persist(false).await?;
        let transition = Some(Transition::new(RunStatus::Queued, super::now()));
        self.store.commit(&self.lease, Commit { transition, sync: true, ..Commit::default() }).await.map(drop)
    }

    /// Lets go of the run, and only then tells of its stop, so that whoever hears that can resume it.
    pub(super) fn release(self, last: Conclusion) -> Outcome {
        let (events, run, seq) = (self.events.clone(), self.lease.run, last.entry.seq);
        trace(&last.entry);
        drop(self);
        events.push(event_of(run, last.entry));
        events.stored(seq);
        last.outcome
    }

    fn deliveries(&self, entry: &Entry) -> Vec<Delivery> {
        self.outbox.as_ref().map(|outbox| outbox.deliveries(entry)).unwrap_or_default()
    }

    fn take(&mut self) -> Commit {
        let mut commit = std::mem::take(&mut self.next);
        if let Some((checkpoint, key)) = self.checkpoint.take().zip(self.key.as_ref()) {
            commit.supersedes = self.saved_position.replace(checkpoint.position);
            commit.checkpoint = Some(checkpoint.seal(key));
        }
        commit
    }
}

fn event_of(run: RunId, entry: Entry) -> Event {
    Event::stored(run, entry.seq, entry.at, entry.record, entry.content.as_ref())
}
