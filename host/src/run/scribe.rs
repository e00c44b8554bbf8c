//! Writes a run's journal. One commit is under way at a time, and what is recorded meanwhile forms the next.

use std::sync::Arc;

use futures_util::future::BoxFuture;
use turnhost_checkpoints::{
    Chain, Checkpoint, Commit, Committed, Entry, Lease, Mail, MailId, SigningKey, Store, Transition,
};
use turnhost_contracts::{Error, Event, Outcome, ParkReason, RunStatus, record::Record};

use super::{Feed, machine::Conclusion};

pub(crate) struct Scribe {
    store: Arc<dyn Store>,
    lease: Arc<Lease>,
    chain: Chain,
    feed: Arc<Feed>,
    next: Commit,
    /// Sealed only when it is committed, since a newer one may replace it before that.
    checkpoint: Option<Checkpoint>,
    key: Option<SigningKey>,
    /// The position of the stored checkpoint, if it is one that this host accepted.
    kept: Option<u64>,
    /// Gives the place of its last record.
    under_way: Option<BoxFuture<'static, Result<u64, Error>>>,
}

impl Scribe {
    pub(crate) fn new(store: Arc<dyn Store>, lease: Lease, chain: Chain, feed: Arc<Feed>) -> Self {
        feed.stored(chain.seq());
        let (lease, next) = (Arc::new(lease), Commit::default());
        Self { store, lease, chain, feed, next, checkpoint: None, key: None, kept: None, under_way: None }
    }

    /// Lets the scribe seal checkpoints, which replace the one at position `kept`.
    pub(crate) fn sealing(self, key: SigningKey, kept: Option<u64>) -> Self {
        Self { key: Some(key), kept, ..self }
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
        self.next.rows.push(self.chain.append(&entry));
        self.publish(entry);
    }

    pub(super) fn mark_read(&mut self, mail: MailId) {
        self.next.read.push(mail);
    }

    pub(super) fn keep(&mut self, checkpoint: Checkpoint) {
        self.checkpoint = Some(checkpoint);
    }

    /// Whether anything waits for a commit to begin.
    pub(super) fn is_behind(&self) -> bool {
        !self.next.rows.is_empty() || !self.next.read.is_empty() || self.checkpoint.is_some()
    }

    /// Begins a commit unless one is under way. It advances while [`Self::committed`] is awaited.
    pub(super) fn begin(&mut self, sync: bool) {
        if self.under_way.is_none() && self.is_behind() {
            let commit = Commit { sync, ..self.take() };
            let (store, lease, seq) = (self.store.clone(), self.lease.clone(), self.chain.seq());
            self.under_way = Some(Box::pin(async move { store.commit(&lease, commit).await.map(|_| seq) }));
        }
    }

    pub(super) fn is_committing(&self) -> bool {
        self.under_way.is_some()
    }

    /// Waits for the commit that is under way, if there is one. Cancel-safe.
    pub(super) async fn committed(&mut self) -> Result<(), Error> {
        let Some(commit) = &mut self.under_way else { return Ok(()) };
        let result = commit.await;
        self.under_way = None;
        result.map(|seq| self.feed.stored(seq))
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
        let asks = matches!(outcome.reason, Some(ParkReason::Approval | ParkReason::UnknownOutcome));
        let awaits = if asks { outcome.pending.len() as u32 } else { 0 };
        let transition =
            Transition { wake_at: *retry_at, awaits, ..Transition::new(outcome.status, entry.at) };
        let commit = Commit {
            rows: vec![chain.append(entry)],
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
        let (feed, run, Conclusion { entry: last, outcome, .. }) = (self.feed.clone(), self.lease.run, last);
        drop(self);
        feed.push(Event::stored(run, last.seq, last.at, last.record, last.content.as_ref()));
        feed.stored(last.seq);
        outcome
    }

    fn take(&mut self) -> Commit {
        let mut commit = std::mem::take(&mut self.next);
        if let Some((checkpoint, key)) = self.checkpoint.take().zip(self.key.as_ref()) {
            commit.supersedes = self.kept.replace(checkpoint.position);
            commit.checkpoint = Some(checkpoint.seal(key));
        }
        commit
    }

    fn publish(&self, entry: Entry) {
        self.feed.push(Event::stored(
            self.lease.run,
            entry.seq,
            entry.at,
            entry.record,
            entry.content.as_ref(),
        ));
    }
}
