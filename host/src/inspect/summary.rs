//! Describes a run. All that is said of it is derived from its journal and its inbox.

use serde::Serialize;
use turnhost_checkpoints::{Entry, Mail, RunRow, read_journal};
use turnhost_contracts::{
    CallId, Decision, Error, ErrorCode, Outcome, RunId, RunInfo, RunStatus,
    record::{Content, Record, Source},
};

use crate::{run::read_latest_step, services::Services};

const TITLE_CHARS_MAX: usize = 200;

/// What a run works with, and where it stands.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RunSummary {
    /// The run's id.
    pub run: RunId,
    /// What it works with, as of its latest start or resume.
    #[serde(flatten)]
    pub info: RunInfo,
    /// Where it stands. Calls that have been answered are no longer pending.
    #[serde(flatten)]
    pub outcome: Outcome,
    /// The decisions that it has yet to take up. Each then becomes an `approval.decided` event.
    pub decided: Vec<DecidedCall>,
    /// Whether it is running and has no live host, so that it waits to be resumed.
    pub interrupted: bool,
    /// The start of its prompt, unless its thread began with history.
    pub title: Option<String>,
    /// When it started, in milliseconds since the Unix epoch.
    pub created_ms: u64,
    /// When its status last changed.
    pub updated_ms: u64,
}

/// A person's answer about a call.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DecidedCall {
    /// The call's id.
    pub call: CallId,
    /// Whether it runs.
    pub decision: Decision,
    /// Who decided.
    pub by: String,
    /// Why, if they said.
    pub reason: Option<String>,
}

pub(crate) async fn show(services: &Services, run: RunId) -> Result<RunSummary, Error> {
    // Ask this first: a driver writes its last record before it lets go.
    let is_held = services.store().await?.is_held(run).await?;
    summarise(services, services.row(run).await?, is_held).await
}

/// The records from `first` to `last`, as far as the run has them.
pub(crate) async fn entries(
    services: &Services,
    row: &RunRow,
    first: u64,
    last: u64,
) -> Result<Vec<Entry>, Error> {
    let store = &**services.store().await?;
    let mut found = Vec::new();
    read_journal(store, row, first.saturating_sub(1), last.min(row.head), |entry, _| found.push(entry))
        .await?;
    Ok(found)
}

/// Reads three or four records of a stopped run, and the latest step of any other, however long it is.
pub(super) async fn summarise(services: &Services, row: RunRow, is_held: bool) -> Result<RunSummary, Error> {
    let store = &**services.store().await?;
    let mut first_two = entries(services, &row, 1, 2).await?.into_iter();
    let (mut opened, prompt) = (first_two.next(), first_two.next());
    if row.opened != 1 {
        opened = entries(services, &row, row.opened, row.opened).await?.pop();
    }
    let Some(Record::Started { setup } | Record::Resumed { setup, .. }) = opened.map(|entry| entry.record)
    else {
        return Err(Error::new(ErrorCode::StoreDamaged, format!("the index of run {} is damaged", row.id)));
    };
    let mut outcome = match entries(services, &row, row.head, row.head).await?.pop() {
        Some(Entry { record: Record::Stopped { stop }, content, .. }) if row.status != RunStatus::Queued => {
            stop.outcome(content.as_ref())
        }
        _ => {
            let run = read_latest_step(store, &row).await?;
            let mut outcome = Outcome::new(row.status);
            outcome.usage = run.meter.usage();
            outcome.steps = run.meter.steps;
            outcome.pending = run.batch.pending().collect();
            outcome.error =
                run.provider_failure.map(|cause| Error::new(ErrorCode::ProviderUnavailable, cause));
            outcome
        }
    };
    if !outcome.status.is_finished() && !is_held {
        outcome.error = row.refusal.clone().or(outcome.error);
    }
    // A store that takes no writes cannot hold the note that says so.
    if matches!(outcome.status, RunStatus::Queued | RunStatus::Running)
        && services.live_runs.signals(row.id).is_none()
    {
        outcome.error = services.store_health().await.err().or(outcome.error);
    }
    let mut decided = Vec::new();
    if !outcome.pending.is_empty() {
        for (_, mail) in store.unread(row.id).await? {
            if let Mail::Decision { call, .. } | Mail::Result { call, .. } = mail {
                outcome.pending.retain(|pending| pending.call != call);
            }
            if let Mail::Decision { call, decision, by, reason, .. } = mail {
                decided.push(DecidedCall { call, decision, by, reason });
            }
        }
    }
    let title = match prompt.map(|entry| (entry.record, entry.content)) {
        Some((Record::MessageAdded { source: Source::Prompt }, Some(Content::Message(prompt)))) => {
            Some(prompt.text().chars().take(TITLE_CHARS_MAX).collect())
        }
        _ => setup.undoes.map(|target| format!("Undo run {}", target.run)),
    };
    Ok(RunSummary {
        run: row.id,
        info: RunInfo::from(&*setup),
        interrupted: outcome.status == RunStatus::Running && !is_held,
        outcome,
        decided,
        title,
        created_ms: row.created,
        updated_ms: row.updated,
    })
}
