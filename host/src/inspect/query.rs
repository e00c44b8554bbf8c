//! Lists runs, and finds ids by their first characters.

use std::{
    collections::{BTreeSet, HashSet},
    path::Path,
    str::FromStr,
};

use futures_util::{FutureExt, StreamExt, stream};
use turnhost_checkpoints::{IdKind, RunFilter, RunRow, RunSearch, Term};
use turnhost_contracts::{Error, ErrorCode, ParkReason, Remedy, RunId, RunStatus, ThreadId};

use super::summary::{RunSummary, show, summarise};
use crate::services::{Services, invalid};

/// Their queries then reach the store together, and not one round trip at a time. It is half of PostgreSQL's pool.
const SUMMARIES_AT_ONCE_MAX: usize = 8;

/// Each is one more step for every run that a search looks at.
const QUERY_TERMS_MAX: usize = 64;

/// Selects a page of the runs that meet every condition, newest first. By default it is the latest 50.
#[must_use]
#[derive(Clone, Debug)]
pub struct RunQuery {
    status: Option<RunStatus>,
    reason: Option<ParkReason>,
    before: Option<RunId>,
    limit: u32,
    thread: Option<ThreadId>,
    key: Option<String>,
    labels: Vec<(String, String)>,
    words: String,
}

impl Default for RunQuery {
    fn default() -> Self {
        Self {
            status: None,
            reason: None,
            before: None,
            limit: 50,
            thread: None,
            key: None,
            labels: Vec::new(),
            words: String::new(),
        }
    }
}

impl RunQuery {
    /// Only runs with this status.
    pub fn status(self, status: RunStatus) -> Self {
        Self { status: Some(status), ..self }
    }

    /// Only runs that are parked for this reason.
    pub fn reason(self, reason: ParkReason) -> Self {
        Self { reason: Some(reason), ..self }
    }

    /// Only the runs of this thread.
    pub fn thread(self, thread: ThreadId) -> Self {
        Self { thread: Some(thread), ..self }
    }

    /// Only the run that was started with this idempotency key.
    pub fn key(self, key: impl Into<String>) -> Self {
        Self { key: Some(key.into()), ..self }
    }

    /// Only runs with this label, and with each that was named before.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.push((key.into(), value.into()));
        self
    }

    /// Only runs whose prompt has each word of `text`, in any order and letter case. A word is a whole run of
    /// letters and digits. A run is found by the first 1,024 different words of its prompt.
    pub fn words(self, text: impl Into<String>) -> Self {
        Self { words: text.into(), ..self }
    }

    /// Only runs that started before this one, which is usually the last of the previous page.
    pub fn before(self, run: RunId) -> Self {
        Self { before: Some(run), ..self }
    }

    /// At most this many.
    pub fn limit(self, limit: u32) -> Self {
        Self { limit, ..self }
    }

    fn into_search(self) -> Result<RunSearch, Error> {
        let Self { status, reason, before, limit, thread, key, labels, words } = self;
        let mut terms = BTreeSet::new();
        for term in Term::words(&words).chain(labels.iter().map(|(key, value)| Term::label(key, value))) {
            terms.insert(term);
            if terms.len() > QUERY_TERMS_MAX {
                return Err(invalid(format!(
                    "a search takes up to {QUERY_TERMS_MAX} words and labels; give fewer"
                )));
            }
        }
        if !words.trim().is_empty() && Term::words(&words).next().is_none() {
            return Err(invalid("the search has no letter or digit; give a word of the prompt"));
        }
        terms.extend(thread.map(|thread| Term::thread(&thread.to_string())));
        terms.extend(key.as_deref().map(Term::key));
        Ok(RunSearch { status, reason, terms, before, limit })
    }
}

pub(crate) async fn list(services: &Services, query: RunQuery) -> Result<Vec<RunSummary>, Error> {
    let mut query = query.into_search()?;
    let mut summaries = Vec::new();
    // Each that is left out is made up for, since a short page says that there are no more.
    while query.limit > 0 {
        let rows = services.store().await?.runs(RunFilter::Page(query.clone())).await?;
        query.limit = 0;
        query.before = rows.last().map(|last| last.id);
        let describe = |row: RunRow| match row.status {
            RunStatus::Running => show(services, row.id).boxed(),
            _ => summarise(services, row, false).boxed(),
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

/// The one id of this `kind` that starts with `prefix`.
pub(crate) async fn find<T: FromStr<Err = Error>>(
    services: &Services,
    kind: IdKind,
    prefix: &str,
) -> Result<T, Error> {
    let prefix = prefix.trim().to_lowercase();
    let found =
        if prefix.is_empty() { Vec::new() } else { services.store().await?.find(kind, &prefix).await? };
    match &found[..] {
        [id] => id.parse(),
        [] => Err(services.not_found(kind, &prefix)),
        ids => {
            let message = format!("several ids start with {prefix:?} ({}); give more of it", ids.join(", "));
            Err(Error::new(ErrorCode::AmbiguousId, message))
        }
    }
}

/// The thread with the newest run, of those whose latest turn worked in `folder`.
pub(crate) async fn latest_thread(services: &Services, folder: &Path) -> Result<ThreadId, Error> {
    let folder = folder.canonicalize().map_err(|error| {
        invalid(format!("cannot use the folder {}: {error}", folder.display())).caused_by(error)
    })?;
    let all = services.sandboxes().list().await?.into_iter().flatten();
    let sandboxes: HashSet<_> =
        all.filter(|info| info.workspace == folder).map(|info| info.sandbox).collect();
    let mut seen = HashSet::new();
    let mut cursor = None;
    while !sandboxes.is_empty()
        && let Some(page) = services.scan_runs(&mut cursor).await?
    {
        if let Some(run) = page.iter().find(|run| seen.insert(run.thread) && sandboxes.contains(&run.sandbox))
        {
            return Ok(run.thread);
        }
    }
    let message = format!(
        "no thread of the profile {} works in {}; name one with `thread`, or its folder with `workspace`",
        services.settings.profile,
        folder.display()
    );
    Err(Error::new(ErrorCode::NotFound, message)
        .option("thread")
        .option("workspace")
        .remedy(Remedy::ListRuns))
}
