//! The read-only commands: `runs`, `show`, `events`, `config` and `doctor`.

use std::time::{Duration, SystemTime};

use turnhost::{
    ApprovalKind, Error, Event, EventKind, Host, Outcome, ParkReason, RunId, RunQuery, RunStatus, RunSummary,
    ToolCall,
};

use super::{
    FAILED,
    approval::describe,
    args::RunsArgs,
    files::{file_lines, files_changed, path_list},
    output::{Console, counted, excerpt, table},
    progress::{self, call_line, notice_line, setup_text, status_text, usage},
    remedies::{event_with_flags, run_with_flags, worded},
};
use crate::set_if::SetIf;

const PAGE_RUNS: u32 = 50;

pub async fn runs(host: &Host, args: RunsArgs, console: &Console) -> Result<(), Error> {
    let limit = args.limit;
    let mut left = limit.unwrap_or(if console.json { u32::MAX } else { PAGE_RUNS });
    let mut query = RunQuery::default()
        .set_if(args.query, RunQuery::words)
        .set_if(args.status, RunQuery::status)
        .set_if(args.reason, RunQuery::reason);
    query = args.label.into_iter().fold(query, |query, (key, value)| query.label(key, value));
    if let Some(prefix) = &args.thread {
        query = query.thread(host.find_thread(prefix).await?);
    }
    let mut rows = vec![
        ["RUN", "THREAD", "STATUS", "STARTED", "LANE", "MODEL", "COST", "TASK"].map(String::from).to_vec(),
    ];
    let mut costs = Vec::new();
    while let page = host.runs(query.clone().limit(left.min(PAGE_RUNS))).await?
        && let Some(last) = page.last()
    {
        query = query.before(last.run);
        left -= page.len() as u32;
        for run in &page {
            if console.json {
                console.object(&run_with_flags(run.clone()))?;
                continue;
            }
            let cost = run.outcome.usage.cost_usd;
            costs.extend(cost);
            rows.push(vec![
                format!("{:.8}", run.run.to_string()),
                format!("{:.8}", run.info.thread.to_string()),
                status_of(run),
                time(run.created_ms),
                format!("{}:{}", run.info.worker, run.info.isolation),
                progress::model(&run.info),
                cost.map_or("-".to_owned(), |cost| format!("${cost:.4}")),
                excerpt(run.title.as_deref().unwrap_or_default(), 40),
            ]);
        }
    }
    if rows.len() > 1 {
        console.line(&table(&rows))?;
    }
    if !costs.is_empty() {
        let unknown = rows.len() - 1 - costs.len();
        let rest = if unknown > 0 { format!(", and {unknown} more of unknown cost") } else { String::new() };
        let runs = counted(costs.len() as u64, "run");
        console.line(&format!("total ${:.4} for {runs}{rest}", costs.iter().sum::<f64>()))?;
    }
    if !console.json && limit.is_none() && (left == 0 || rows.len() == 1) {
        console.note(if left == 0 {
            "these are the latest; --limit shows more"
        } else {
            "there are no such runs"
        });
    }
    Ok(())
}

pub async fn show(host: &Host, run: &str, console: &Console) -> Result<(), Error> {
    let summary = host.show(host.find_run(run).await?).await?;
    let has_files = summary.outcome.files_changed > 0;
    let files = if has_files { host.changed_files(summary.run).await? } else { Vec::new() };
    if console.json {
        let mut json = serde_json::json!(run_with_flags(summary));
        if has_files {
            json["files"] = serde_json::json!(files);
        }
        return console.object(&json);
    }
    let RunSummary { run, info, outcome, .. } = &summary;
    let fields = [
        ("run", run.to_string()),
        ("thread", info.thread.to_string()),
        ("task", excerpt(summary.title.as_deref().unwrap_or_default(), 100)),
        (
            "labels",
            info.labels.iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", "),
        ),
        ("status", status_of(&summary)),
        ("started", time(summary.created_ms)),
        ("profile", info.profile.clone()),
        ("lane", setup_text(info)),
        ("sandbox", info.sandbox.to_string()),
        ("workspace", info.workspace.display().to_string()),
        ("variables", info.env.join(", ")),
        ("hosts", info.hosts.join(", ")),
        ("credentials", info.credentials.join(", ")),
        (
            "reply by",
            if outcome.reply_by_loop { "the loop, not the model".to_owned() } else { String::new() },
        ),
        ("used", format!("{} steps; {}", outcome.steps, usage(&outcome.usage))),
        ("files", if has_files { files_changed(outcome.files_changed) } else { String::new() }),
    ];
    let rows: Vec<_> = fields
        .into_iter()
        .filter(|(_, value)| !value.is_empty())
        .map(|(name, value)| vec![name.to_owned(), value])
        .collect();
    let rest = answer(outcome).into_iter().chain(next_steps(host, *run, outcome).await);
    let files = file_lines(&files).into_iter().map(|line| format!("  {line}"));
    let lines = [table(&rows)].into_iter().chain(files).chain([String::new()]).chain(rest);
    console.line(&lines.collect::<Vec<_>>().join("\n"))
}

/// A completed run's checked output if it has a schema, and otherwise its reply.
pub fn answer(outcome: &Outcome) -> Option<String> {
    outcome.output.as_ref().map(ToString::to_string).or_else(|| outcome.reply.clone())
}

/// What a run waits for or why it failed, and the commands that go on from there.
pub async fn next_steps(host: &Host, run: RunId, outcome: &Outcome) -> Vec<String> {
    let profile = profile_flag(host);
    let mut lines: Vec<_> =
        outcome.error.iter().map(|error| format!("{}: {}", error.code, worded(error, &profile))).collect();
    let Ok(summary) = host.show(run).await else { return lines };
    let command = |name: &str, note: &str| format!("  turnhost {name:<7} {run}{profile}{note}");
    if summary.outcome.status.is_finished() {
        if summary.outcome.files_changed > 0 {
            lines.push(format!("changes:   turnhost diff {run}{profile}  # or undo"));
        }
        lines.push(format!(
            "next turn: turnhost run --continue --thread {}{profile} PROMPT",
            summary.info.thread
        ));
        return lines;
    }
    for call in &outcome.pending {
        lines.push(describe(host, run, call).await);
    }
    if outcome.pending.iter().any(|call| call.kind != ApprovalKind::Result) {
        lines.extend([
            "Decide, naming calls if not all:".to_owned(),
            command("approve", ""),
            command("deny", ""),
        ]);
    }
    if summary.outcome.status == RunStatus::Parked || summary.interrupted {
        let note = if outcome.reason == Some(ParkReason::Budget) { "  # with the higher limit" } else { "" };
        lines.extend(["Go on with:".to_owned(), command("resume", note)]);
    }
    lines
}

/// What a later command needs to find the same store.
pub fn profile_flag(host: &Host) -> String {
    let chosen =
        host.settings().into_iter().find(|setting| setting.name == "profile" && setting.source != "default");
    chosen.and_then(|setting| setting.value).map(|name| format!(" --profile {name}")).unwrap_or_default()
}

pub async fn events(
    host: &Host,
    run: &str,
    after: u64,
    follow: bool,
    console: &Console,
) -> Result<(), Error> {
    let run = host.find_run(run).await?;
    let mut events = if follow { host.follow(run, after) } else { host.events(run, after) };
    while let Some(event) = events.next().await.transpose()?.map(event_with_flags) {
        console.report(&event, || event_line(&event))?;
    }
    if follow && host.show(run).await?.interrupted {
        let message = format!(
            "the run has not stopped, and its host is gone; go on with `turnhost resume {run}{}`",
            profile_flag(host)
        );
        return Err(Error::new(turnhost::ErrorCode::LeaseLost, message));
    }
    Ok(())
}

fn reply_line(text: &str, calls: &[ToolCall]) -> String {
    let calls =
        calls.iter().map(|call| format!("[{} {}]", call.call, call_line(&call.tool, &call.arguments)));
    [excerpt(text, 100)].into_iter().chain(calls).collect::<Vec<_>>().join(" ")
}

fn event_line(event: &Event) -> String {
    let detail = match &event.kind {
        EventKind::RunStarted(info) | EventKind::RunResumed(info) => setup_text(info),
        EventKind::MessageAdded { source, text, calls, .. } => {
            format!("{source}: {}", reply_line(text, calls))
        }
        EventKind::ModelRequested { key, messages, .. } => format!("{key}: {messages} messages"),
        EventKind::ModelCompleted { text, calls, .. } => reply_line(text, calls),
        EventKind::ApprovalRequested { call, tool, arguments, .. }
        | EventKind::ToolDeferred { call, tool, arguments, .. } => {
            format!("{call} {}", call_line(tool, arguments))
        }
        EventKind::ApprovalDecided { call, decision, by, .. } => format!("{call} {decision}, by {by}"),
        EventKind::FilesObserved { calls, .. } => {
            calls.iter().map(|call| call.as_str()).collect::<Vec<_>>().join(" ")
        }
        EventKind::FilesCaptured { root, .. } => format!("root {root:.16}"),
        EventKind::FilesChanged { step, files, .. } => {
            let files: Vec<_> = files.iter().map(|file| format!("{} {}", file.change, file.path)).collect();
            format!("step {step}: {}", path_list(&files))
        }
        EventKind::ToolStarted { call, tool, .. } => format!("{call} {tool}"),
        EventKind::ToolCompleted { call, status, output, .. } => {
            format!("{call} {status}: {}", excerpt(output, 100))
        }
        EventKind::ProgramRequested { request, api, .. } => format!("{request} to {api}"),
        EventKind::ContentDisclosed { messages, .. }
        | EventKind::ContextMasked { messages, .. }
        | EventKind::InputDelivered { messages, .. } => format!("messages {messages:?}"),
        EventKind::ContextOmitted { images, reasoning, .. } => {
            format!("the images of messages {images:?}, and the reasoning of {reasoning:?}")
        }
        EventKind::NetworkDecided { host, port, allowed: true, .. } => format!("allowed {host}:{port}"),
        EventKind::RunStopped { outcome, .. } => status_text(outcome),
        other => notice_line(other).unwrap_or_default(),
    };
    let kind = serde_json::to_value(&event.kind).unwrap_or_default();
    format!(
        "{:>5}  {:<18}  {}",
        event.seq.unwrap_or(0),
        kind["type"].as_str().unwrap_or_default(),
        detail.trim()
    )
}

pub fn config(host: &Host, console: &Console) -> Result<(), Error> {
    let settings = host.settings();
    if console.json {
        return settings.iter().try_for_each(|setting| console.object(setting));
    }
    let row = |setting: turnhost::Setting| {
        vec![setting.name, setting.source, setting.value.unwrap_or("-".to_owned())]
    };
    let heading = ["SETTING", "SOURCE", "VALUE"].map(String::from).to_vec();
    console.line(&table(&[heading].into_iter().chain(settings.into_iter().map(row)).collect::<Vec<_>>()))
}

pub async fn doctor(host: &Host, console: &Console) -> Result<u8, Error> {
    let mut delivered = Ok(());
    let findings = host.doctor(|finding| {
        let mark = match (finding.ok, finding.required) {
            (true, _) => "ok",
            (false, true) => "FAIL",
            (false, false) => "note",
        };
        let printed =
            console.report(finding, || format!("{mark:<5} {:<18} {}", finding.check, finding.detail));
        delivered = delivered.clone().and(printed);
    });
    let is_healthy = findings.await.iter().all(|finding| finding.ok || !finding.required);
    delivered.map(|()| if is_healthy { 0 } else { FAILED })
}

fn status_of(run: &RunSummary) -> String {
    if run.interrupted { "running (interrupted)".to_owned() } else { status_text(&run.outcome) }
}

pub fn time(millis: u64) -> String {
    /// The end of the year 9999, the last time that RFC 3339 can express.
    const LATEST_MS: u64 = 253_402_300_799_000;
    humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + Duration::from_millis(millis.min(LATEST_MS)))
        .to_string()
}
