//! Describes a run. All that is said of it is derived from its journal and its inbox.

use serde::Serialize;
use turnhost_checkpoints::{Entry, Mail, RunRow, read_journal};
use turnhost_contracts::{
    CallId, Decision, Error, ErrorCode, Outcome, PendingCall, RunId, RunInfo, RunStatus,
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
    let decided = remove_answered(services, &row, &mut outcome.pending).await?;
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

/// Removes the calls that have an answer which the journal lacked as of `row`. Returns the decisions among those.
async fn remove_answered(
    services: &Services,
    row: &RunRow,
    pending: &mut Vec<PendingCall>,
) -> Result<Vec<DecidedCall>, Error> {
    let mut decided = Vec::new();
    if pending.is_empty() {
        return Ok(decided);
    }
    // The inbox first: an answer that moves to the journal meanwhile is then seen twice, and not missed.
    for (_, mail) in services.store().await?.unread(row.id).await? {
        if let Mail::Decision { call, .. } | Mail::Result { call, .. } = mail {
            pending.retain(|pending| pending.call != call);
        }
        if let Mail::Decision { call, decision, by, reason, .. } = mail {
            decided.push(DecidedCall { call, decision, by, reason });
        }
    }
    let latest = services.row(row.id).await?;
    if latest.head > row.head {
        for Entry { record, .. } in entries(services, &latest, row.head + 1, latest.head).await? {
            let (Record::ApprovalDecided { call, .. } | Record::ToolCompleted { call, .. }) = record else {
                continue;
            };
            let Some(index) = pending.iter().position(|pending| pending.call == call) else { continue };
            pending.remove(index);
            if let Record::ApprovalDecided { decision, by, reason, .. } = record {
                decided.push(DecidedCall { call, decision, by, reason });
            }
        }
    }
    Ok(decided)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::{Host, ToolDefinition, ToolOutput, Turn};

    #[tokio::test(flavor = "multi_thread")]
    async fn an_answer_that_reaches_the_journal_after_the_row_was_read_is_not_missed() {
        let folder = tempfile::tempdir().unwrap();
        let script = folder.path().join("script.jsonl");
        let refund = json!({ "tool": "refund", "arguments": {} });
        let write = json!({ "tool": "write", "arguments": { "path": "a", "content": "1" } });
        let replies =
            [json!({ "calls": [refund, refund] }), json!({ "calls": [write] }), json!({ "text": "Done." })];
        std::fs::write(&script, replies.map(|reply| format!("{reply}\n")).concat()).unwrap();
        let host = Host::builder().set("home", folder.path().join("home")).set("worker", "rust");
        let host = host.set("model", format!("script/{}", script.display())).build().unwrap();
        let services = &*host.0;
        let tool = ToolDefinition::new("refund", "Refunds an order.", json!({ "type": "object" }));
        let run = host.start(Turn::new("Go").deferred_tool(tool).ask("write")).await.unwrap();
        let id = run.id();
        let calls = |pending: &[PendingCall]| pending.iter().map(|it| it.call).collect::<Vec<_>>();
        let refunds = calls(&run.wait().await.unwrap().pending);

        let stale = services.row(id).await.unwrap();
        host.complete_call(id, refunds[0], ToolOutput::ok("Refunded.")).await.unwrap();
        host.resume(id).await.unwrap().wait().await.unwrap();
        let summary = summarise(services, stale, false).await.unwrap();
        assert_eq!(calls(&summary.outcome.pending), [refunds[1]]);

        host.complete_call(id, refunds[1], ToolOutput::ok("Refunded.")).await.unwrap();
        let asked = host.resume(id).await.unwrap().wait().await.unwrap().pending[0].call;
        let stale = services.row(id).await.unwrap();
        host.approve(id, asked).await.unwrap();
        host.resume(id).await.unwrap().wait().await.unwrap();
        let summary = summarise(services, stale, false).await.unwrap();
        assert!(summary.outcome.pending.is_empty());
        let decided: Vec<_> = summary.decided.iter().map(|it| (it.call, it.decision)).collect();
        assert_eq!(decided, [(asked, Decision::Approve)]);
    }
}
