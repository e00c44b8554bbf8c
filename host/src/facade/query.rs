//! Looks runs up. All that is said of a run is derived from its journal.

use std::str::FromStr;

use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use turnhost_checkpoints::{Entry, IdKind, Mail, RunFilter, RunRow, read_journal};
use turnhost_contracts::{
    Error, ErrorCode, Outcome, RunId, RunInfo, RunStatus, SandboxId, ThreadId,
    record::{Content, Record, Source},
};

use super::Host;
use crate::run::recover;

const TITLE_CHARS_MAX: usize = 200;
/// Their queries then reach the store together, and not one round trip at a time. It is half of PostgreSQL's pool.
const SUMMARIES_AT_ONCE_MAX: usize = 8;
const SCAN_PAGE_RUNS: u32 = 1000;

/// What a run works with, and where it stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// The run's id.
    pub run: RunId,
    /// What it works with, as of its latest start or resume.
    #[serde(flatten)]
    pub info: RunInfo,
    /// Where it stands. Calls that have been decided are no longer pending.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// Whether it is running and has no live host, so that it waits to be resumed.
    pub interrupted: bool,
    /// The start of its prompt, unless its thread began with history.
    pub title: Option<String>,
    /// When it started, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// When its status last changed.
    pub updated_ms: u64,
}

/// Selects a page of runs, newest first. By default it is the latest 50.
#[must_use]
#[derive(Clone, Debug)]
pub struct RunQuery {
    status: Option<RunStatus>,
    before: Option<RunId>,
    limit: u32,
    thread: Option<ThreadId>,
    key: Option<String>,
}

impl Default for RunQuery {
    fn default() -> Self {
        Self { status: None, before: None, limit: 50, thread: None, key: None }
    }
}

impl RunQuery {
    /// Only runs with this status.
    pub fn status(self, status: RunStatus) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Only the runs of this thread.
    pub fn thread(self, thread: ThreadId) -> Self {
        Self { thread: Some(thread), ..self }
    }

    /// Only the run that was started with this idempotency key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Only runs that started before this one, which is usually the last of the previous page.
    pub fn before(self, run: RunId) -> Self {
        Self { before: Some(run), ..self }
    }

    /// At most this many.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }
}

impl Host {
    /// Describes one run.
    pub async fn show(&self, run: RunId) -> Result<RunSummary, Error> {
        // Ask this first: a driver writes its last record before it lets go.
        let is_held = self.store().await?.is_held(run).await?;
        self.summarise(self.row(run).await?, is_held).await
    }

    /// Describes a page of runs. One whose journal is damaged or too new is left out, with a logged warning.
    pub async fn runs(&self, mut query: RunQuery) -> Result<Vec<RunSummary>, Error> {
        let mut summaries = Vec::new();
        // Each that is left out is made up for, since a short page says that there are no more.
        while query.limit > 0 {
            let rows = self.select(query.clone()).await?;
            (query.limit, query.before) = (0, rows.last().map(|last| last.id));
            let describe = |row: RunRow| match row.status {
                RunStatus::Running => self.show(row.id).boxed(),
                _ => self.summarise(row, false).boxed(),
            };
            let described: Vec<_> = rows.into_iter().map(describe).collect();
            let mut described = stream::iter(described).buffered(SUMMARIES_AT_ONCE_MAX);
            while let Some(summary) = described.next().await {
                match summary {
                    Err(error) if matches!(error.code, ErrorCode::StoreDamaged | ErrorCode::FormatTooNew) => {
                        tracing::warn!("a run is left out: {error}");
                        query.limit += 1;
                    }
                    summary => summaries.push(summary?),
                }
            }
        }
        Ok(summaries)
    }

    /// The next page of all runs, newest first, and moves the cursor past it.
    pub(super) async fn scan(&self, before: &mut Option<RunId>) -> Result<Option<Vec<RunRow>>, Error> {
        let page =
            self.select(RunQuery { before: *before, limit: SCAN_PAGE_RUNS, ..RunQuery::default() }).await?;
        *before = page.last().map(|last| last.id);
        Ok(before.map(|_| page))
    }

    async fn select(&self, query: RunQuery) -> Result<Vec<RunRow>, Error> {
        let (store, RunQuery { status, before, limit, thread, key }) = (self.store().await?, query);
        let Some(few) = key.map(RunFilter::Key).or(thread.map(RunFilter::Thread)) else {
            return store.runs(RunFilter::Page { status, before, limit }).await;
        };
        let rows = store.runs(few).await?;
        let stranger =
            || super::invalid("`before` is not among the runs of that thread or key; give one that is");
        let place = |run| rows.iter().position(|row| row.id == run).ok_or_else(stranger);
        let start = before.map(place).transpose()?.map_or(0, |at| at + 1);
        let matches = |row: &RunRow| {
            status.is_none_or(|it| it == row.status) && thread.is_none_or(|it| it == row.thread)
        };
        Ok(rows.into_iter().skip(start).filter(matches).take(limit as usize).collect())
    }

    /// The one run whose id starts with `prefix`.
    pub async fn find_run(&self, prefix: &str) -> Result<RunId, Error> {
        self.find(IdKind::Run, prefix).await
    }

    /// The one thread whose id starts with `prefix`.
    pub async fn find_thread(&self, prefix: &str) -> Result<ThreadId, Error> {
        self.find(IdKind::Thread, prefix).await
    }

    /// The one sandbox whose id starts with `prefix`.
    pub async fn find_sandbox(&self, prefix: &str) -> Result<SandboxId, Error> {
        self.find(IdKind::Sandbox, prefix).await
    }

    async fn find<T: FromStr<Err = Error>>(&self, kind: IdKind, prefix: &str) -> Result<T, Error> {
        let prefix = prefix.trim().to_lowercase();
        let found =
            if prefix.is_empty() { Vec::new() } else { self.store().await?.find(kind, &prefix).await? };
        match &found[..] {
            [id] => id.parse(),
            [] => Err(self.not_found(kind, &prefix)),
            ids => {
                let message =
                    format!("several ids start with {prefix:?} ({}); give more of it", ids.join(", "));
                Err(Error::new(ErrorCode::AmbiguousId, message))
            }
        }
    }

    pub(super) fn not_found(&self, kind: IdKind, id: &impl ToString) -> Error {
        let (noun, command) = match kind {
            IdKind::Run => ("run", "runs"),
            IdKind::Thread => ("thread", "runs"),
            IdKind::Sandbox => ("sandbox", "sandbox list"),
        };
        let (id, profile) = (id.to_string(), &self.0.settings.profile);
        let message = format!(
            "there is no {noun} {id:.64?} in the profile {profile}. Each profile has its own store; \
             `turnhost {command}` lists this one's"
        );
        Error::new(ErrorCode::NotFound, message)
    }

    pub(crate) async fn row(&self, run: RunId) -> Result<RunRow, Error> {
        self.store()
            .await?
            .runs(RunFilter::Id(run))
            .await?
            .pop()
            .ok_or_else(|| self.not_found(IdKind::Run, &run))
    }

    /// The records from `first` to `last`, as far as the run has them.
    pub(crate) async fn entries(&self, row: &RunRow, first: u64, last: u64) -> Result<Vec<Entry>, Error> {
        let (store, mut found) = (self.store().await?, Vec::new());
        read_journal(&**store, row, first.saturating_sub(1), last.min(row.head), |entry, _| {
            found.push(entry)
        })
        .await?;
        Ok(found)
    }

    /// Reads three or four records of a stopped run, however long it is.
    async fn summarise(&self, row: RunRow, is_held: bool) -> Result<RunSummary, Error> {
        let store = self.store().await?;
        let mut opening = self.entries(&row, 1, 2).await?.into_iter();
        let (mut opened, prompt) = (opening.next(), opening.next());
        if row.opened != 1 {
            opened = self.entries(&row, row.opened, row.opened).await?.pop();
        }
        let Some(Record::Started { setup } | Record::Resumed { setup, .. }) =
            opened.map(|entry| entry.record)
        else {
            return Err(Error::new(
                ErrorCode::StoreDamaged,
                format!("the index of run {} is damaged", row.id),
            ));
        };
        let mut outcome = match self.entries(&row, row.head, row.head).await?.pop() {
            Some(Entry { record: Record::Stopped { stop }, content, .. })
                if row.status != RunStatus::Queued =>
            {
                stop.outcome(content.as_ref())
            }
            _ => {
                let (turn, mut outcome) =
                    (recover(&**store, &row, row.head).await?.0.run, Outcome::new(row.status));
                (outcome.usage, outcome.steps) = (turn.meter.usage(), turn.meter.steps);
                outcome.pending = turn.batch.questions().map(|(pending, _)| pending).collect();
                outcome
            }
        };
        if !outcome.status.is_finished() && !is_held {
            outcome.error = row.refusal.clone().or(outcome.error);
        }
        if !outcome.pending.is_empty() {
            for (_, mail) in store.unread(row.id).await? {
                outcome
                    .pending
                    .retain(|pending| !matches!(mail, Mail::Decision { call, .. } if call == pending.call));
            }
        }
        let title = match prompt.map(|entry| (entry.record, entry.content)) {
            Some((Record::MessageAdded { source: Source::Prompt }, Some(Content::Message(prompt)))) => {
                Some(prompt.text().chars().take(TITLE_CHARS_MAX).collect())
            }
            _ => None,
        };
        Ok(RunSummary {
            run: row.id,
            info: RunInfo::from(&*setup),
            interrupted: outcome.status == RunStatus::Running && !is_held,
            outcome,
            title,
            created_ms: row.created,
            updated_ms: row.updated,
        })
    }
}
