//! Events: the public view of the journal. Each stored event is one record with its content.

use std::{collections::BTreeMap, path::PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    ApprovalKind, CallId, Decision, Error, FileChange, Grant, Isolation, Message, Outcome, Role, RunId,
    SandboxId, SandboxLevel, ThreadId, ToolCall, ToolStatus, Usage, Visibility,
    record::{Content, FileReport, Millis, Record, Setup, Source, Spend, Stop},
};

/// Something that happened in a run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// What happened.
    #[serde(flatten)]
    pub kind: EventKind,
    /// The run that it happened in.
    pub run: RunId,
    /// Its sequence number in the run, rising by one from 1. Deltas are not stored and have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub seq: Option<u64>,
    /// When it was recorded, in milliseconds since the Unix epoch.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub at_ms: Option<u64>,
}

/// What happened. The manual's page on events describes each field.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum EventKind {
    /// The run began.
    #[serde(rename = "run.started")]
    RunStarted(Box<RunInfo>),
    /// A host took the run up again.
    #[serde(rename = "run.resumed")]
    RunResumed(Box<RunInfo>),
    /// A message from this `source`: `prompt`, `history`, `worker`, `model`, `program`, `host` or `output_check`.
    /// It has `calls` if a loop with grants brings those to be settled.
    #[serde(rename = "message.added")]
    #[non_exhaustive]
    MessageAdded {
        source: String,
        role: Role,
        text: String,
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        calls: Vec<ToolCall>,
    },
    /// Steering input arrived.
    #[serde(rename = "input.received")]
    #[non_exhaustive]
    InputReceived { text: String },
    /// A piece of the model's reply. Not stored.
    #[serde(rename = "model.delta")]
    #[non_exhaustive]
    ModelDelta { text: String },
    /// A piece of the model's reasoning. Not stored.
    #[serde(rename = "model.reasoning")]
    #[non_exhaustive]
    ModelReasoning { text: String },
    /// An attempt failed, its deltas are void, and another follows after `wait_ms`.
    #[serde(rename = "model.retry")]
    #[non_exhaustive]
    ModelRetry { attempt: u32, reason: String, wait_ms: u64 },
    /// A model call consumed tokens and gave nothing that could be kept.
    #[serde(rename = "model.discarded")]
    #[non_exhaustive]
    ModelDiscarded { usage: Usage },
    /// The model replied. A `model` is named if it is not the run's.
    #[serde(rename = "model.completed")]
    #[non_exhaustive]
    ModelCompleted {
        text: String,
        calls: Vec<ToolCall>,
        usage: Usage,
        duration_ms: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        model: Option<String>,
    },
    /// A summary replaced this many `messages` in the live context.
    #[serde(rename = "context.compacted")]
    #[non_exhaustive]
    ContextCompacted { messages: usize, summary: String, usage: Usage },
    /// The provider showed that its window holds no more than `tokens`.
    #[serde(rename = "context.limited")]
    #[non_exhaustive]
    ContextLimited { tokens: u64 },
    /// A call waits for a person.
    #[serde(rename = "approval.requested")]
    #[non_exhaustive]
    ApprovalRequested { call: CallId, tool: String, arguments: Value, kind: ApprovalKind },
    /// A person answered.
    #[serde(rename = "approval.decided")]
    #[non_exhaustive]
    ApprovalDecided { call: CallId, decision: Decision, by: String, reason: Option<String>, always: bool },
    /// A call began.
    #[serde(rename = "tool.started")]
    #[non_exhaustive]
    ToolStarted { call: CallId, tool: String },
    /// A call to a caller's tool waits for its result. It takes the place of `tool.started`.
    #[serde(rename = "tool.deferred")]
    #[non_exhaustive]
    ToolDeferred { call: CallId, tool: String, arguments: Value },
    /// A call has its result.
    #[serde(rename = "tool.completed")]
    #[non_exhaustive]
    ToolCompleted { call: CallId, tool: String, status: ToolStatus, output: String },
    /// The worker was given the content of these messages, counted from 0 through the thread.
    #[serde(rename = "content.disclosed")]
    #[non_exhaustive]
    ContentDisclosed { messages: Vec<u32> },
    /// A tool asked to reach an address.
    #[serde(rename = "network.decided")]
    #[non_exhaustive]
    NetworkDecided {
        host: String,
        port: u16,
        allowed: bool,
        reason: Option<String>,
        credential: Option<String>,
    },
    /// An agent program's `request` goes to the model over this `api`. Its body is the `stretches` joined: each is
    /// text, or the range `[start, end]` of the bytes of the request `base`.
    #[serde(rename = "program.requested")]
    #[non_exhaustive]
    ProgramRequested { request: u32, api: String, base: Option<u32>, stretches: Vec<Value> },
    /// The provider refused that `request` or could not be reached, or the host refused one that then has no number.
    #[serde(rename = "program.refused")]
    #[non_exhaustive]
    ProgramRefused { request: Option<u32>, reason: String },
    /// The worker crashed, hung or broke the protocol.
    #[serde(rename = "worker.faulted")]
    #[non_exhaustive]
    WorkerFaulted { cause: String, stderr: String },
    /// Something that the user should know, and that does not stop the run.
    #[serde(rename = "run.warning")]
    #[non_exhaustive]
    Warning { message: String },
    /// Someone asked for the run to be cancelled.
    #[serde(rename = "run.cancelling")]
    #[non_exhaustive]
    RunCancelling { by: String },
    /// The run parked or finished.
    #[serde(rename = "run.stopped")]
    #[non_exhaustive]
    RunStopped {
        thread: ThreadId,
        #[serde(flatten)]
        outcome: Box<Outcome>,
    },
    /// The run began to wait, and noted the files that these `calls` would change. A call does not run if its
    /// file differs by then.
    #[serde(rename = "files.observed")]
    #[non_exhaustive]
    FilesObserved { calls: Vec<CallId> },
    /// The provider refused a request. Later ones leave out the `images` of some messages and the `reasoning` of
    /// others, counted from 0 through the thread.
    #[serde(rename = "context.omitted")]
    #[non_exhaustive]
    ContextOmitted { images: Vec<u32>, reasoning: Vec<u32> },
    /// A piece of a running command's output. Not stored, and given only to a reader that asks for it.
    #[serde(rename = "tool.output")]
    #[non_exhaustive]
    ToolOutput { call: CallId, text: String },
    /// The loop made a model request of its own, with this many `messages`. `written` is what it wrote for that
    /// and for no earlier request.
    #[serde(rename = "model.requested")]
    #[non_exhaustive]
    ModelRequested { key: String, model: Option<String>, messages: usize, written: Vec<Value> },
    /// The loop took these messages of input, counted from 0 through the thread.
    #[serde(rename = "input.delivered")]
    #[non_exhaustive]
    InputDelivered { messages: Vec<u32> },
    /// Later requests have a placeholder in place of each of these results, counted from 0 through the thread.
    #[serde(rename = "context.masked")]
    #[non_exhaustive]
    ContextMasked { messages: Vec<u32> },
    /// A snapshot with this `root` was taken in `step`, and shows no change of the run's. `left_out` is as for
    /// [`EventKind::FilesChanged`]. The first snapshot of a folder that the user brought has a `notice`.
    #[serde(rename = "files.captured")]
    #[non_exhaustive]
    FilesCaptured { step: u32, root: String, left_out: Vec<String>, notice: Option<String> },
    /// The calls of `step` changed these `files`, and `unlisted` counts any more. The snapshot after them has this
    /// `root`. `left_out` names the paths that it lacks although they are not ignored.
    #[serde(rename = "files.changed")]
    #[non_exhaustive]
    FilesChanged { step: u32, files: Vec<FileChange>, unlisted: u32, root: String, left_out: Vec<String> },
    /// A snapshot could not be taken. A warning says why.
    #[serde(rename = "files.skipped")]
    #[non_exhaustive]
    FilesSkipped {},
    /// The workspace was restored from the store, without what the `lost` calls changed.
    #[serde(rename = "files.restored")]
    #[non_exhaustive]
    FilesRestored { lost: Vec<CallId> },
    /// What a newer host's event of a new type is parsed as. No host sends it.
    #[serde(other, rename = "unknown")]
    Unknown,
}

/// What a run works with.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct RunInfo {
    /// The run's thread.
    pub thread: ThreadId,
    /// The profile's name.
    pub profile: String,
    /// `pi`, `rust`, `lean`, or the path of a manifest.
    pub worker: String,
    /// Where the worker runs.
    pub isolation: Isolation,
    /// What the worker may learn.
    pub visibility: Visibility,
    /// What else it may do.
    #[serde(default)]
    pub grants: Vec<Grant>,
    /// The models that it may call beside the run's.
    #[serde(default)]
    pub other_models: Vec<String>,
    /// The sandbox that tools run in.
    pub sandbox: SandboxId,
    /// How strongly they are confined.
    pub sandbox_level: SandboxLevel,
    /// Whether turnhost keeps their commands from all of the network but the allowed hosts.
    #[serde(default)]
    pub network_confined: bool,
    /// The limits, such as `max_memory_mib`, that a container's engine was given and does not enforce.
    #[serde(default)]
    pub soft_limits: Vec<String>,
    /// What the run lacks because its worker is an agent program: `no_call_approvals` and `no_mid_turn_recovery`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caveats: Vec<String>,
    /// The sandbox's driver, such as `local` or `podman`.
    #[serde(default = "local_driver")]
    pub driver: String,
    /// The sandbox's image, if it has one.
    #[serde(default)]
    pub image: Option<String>,
    /// `PROVIDER/MODEL`.
    pub model: String,
    /// Whether the model plays back a script.
    pub scripted: bool,
    /// The tools' working folder.
    pub workspace: PathBuf,
    /// For an undo, which calls no model: the run whose changes it puts back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undoes: Option<RunId>,
    /// The names of the variables that users set for the tools.
    pub env: Vec<String>,
    /// The hosts that tools may reach.
    pub hosts: Vec<String>,
    /// The names of the credentials that the run was granted.
    pub credentials: Vec<String>,
    /// The caller's labels. A fork also has `forked_from` and `forked_at`.
    #[serde(default)]
    pub labels: BTreeMap<String, String>,
}

fn local_driver() -> String {
    "local".to_owned()
}

#[doc(hidden)]
impl From<&Setup> for RunInfo {
    fn from(setup: &Setup) -> Self {
        Self {
            thread: setup.thread,
            profile: setup.profile.clone(),
            worker: setup.worker.clone(),
            isolation: setup.isolation,
            visibility: setup.visibility,
            grants: setup.grants.clone(),
            other_models: setup.other_models.clone(),
            sandbox: setup.sandbox,
            sandbox_level: setup.sandbox_level,
            network_confined: matches!(
                setup.sandbox_level,
                SandboxLevel::Full | SandboxLevel::Reduced | SandboxLevel::Container
            ),
            soft_limits: setup.soft_limits.clone(),
            caveats: setup.caveats.clone(),
            driver: setup.driver.clone().unwrap_or_else(local_driver),
            image: setup.image.clone(),
            model: setup.model.clone(),
            scripted: setup.scripted,
            workspace: setup.workspace.clone(),
            undoes: setup.undoes.map(|target| target.run),
            env: setup.env.clone(),
            hosts: setup.hosts.clone(),
            credentials: setup.credentials.clone(),
            labels: setup.labels.clone(),
        }
    }
}

impl Stop {
    /// The outcome that this record and its content describe.
    pub fn outcome(&self, content: Option<&Content>) -> Outcome {
        let mut outcome = Outcome::new(self.status);
        outcome.reason = self.reason;
        outcome.reply_by_loop = self.reply_by_loop;
        outcome.usage = self.usage;
        outcome.steps = self.steps;
        outcome.files_changed = self.files_changed;
        outcome.error = self.error.map(|code| Error::new(code, ""));
        if let Some(Content::Outcome { reply, output, pending, message, remedies }) = content {
            outcome.reply = reply.clone();
            outcome.output = output.as_deref().cloned();
            outcome.pending = pending.clone();
            if let Some(error) = &mut outcome.error {
                error.message = message.clone().unwrap_or_default();
                error.remedies = remedies.clone();
            }
        }
        outcome
    }
}

#[doc(hidden)]
impl Event {
    /// A piece of a reply, or of the reasoning before it.
    pub fn delta(run: RunId, text: String, reasoning: bool) -> Self {
        let kind =
            if reasoning { EventKind::ModelReasoning { text } } else { EventKind::ModelDelta { text } };
        Self { kind, run, seq: None, at_ms: None }
    }

    /// A piece of a command's output.
    pub fn output(run: RunId, call: CallId, text: String) -> Self {
        Self { kind: EventKind::ToolOutput { call, text }, run, seq: None, at_ms: None }
    }

    /// The event of a record.
    pub fn stored(run: RunId, seq: u64, at: Millis, record: Record, content: Option<&Content>) -> Self {
        Self { kind: EventKind::of(record, content), run, seq: Some(seq), at_ms: Some(at) }
    }
}

impl EventKind {
    fn of(record: Record, content: Option<&Content>) -> Self {
        let message = match content {
            Some(Content::Message(message)) => Some(&**message),
            Some(Content::Reply(reply)) => Some(&**reply),
            _ => None,
        };
        let text = || message.map(Message::text).unwrap_or_default().to_owned();
        let calls = || message.map(Message::calls).unwrap_or_default().to_vec();
        let completed = |spend: Spend, model| Self::ModelCompleted {
            text: text(),
            calls: calls(),
            usage: spend.usage,
            duration_ms: spend.duration_ms,
            model,
        };
        let arguments = || match content {
            Some(Content::Arguments(arguments)) => arguments.clone(),
            _ => Value::Null,
        };
        let report = || match content {
            Some(Content::Files(report)) => report.clone(),
            _ => FileReport::default(),
        };
        match record {
            Record::Started { setup } => Self::RunStarted(Box::new((&*setup).into())),
            Record::Resumed { setup, .. } => Self::RunResumed(Box::new((&*setup).into())),
            Record::MessageAdded { source } => {
                let role = message.map_or(Role::Note, Message::role);
                let calls = if source == Source::History { Vec::new() } else { calls() };
                Self::MessageAdded { source: source.to_string(), role, text: text(), calls }
            }
            Record::InputReceived => Self::InputReceived { text: text() },
            Record::ModelRetry { attempt, reason, wait_ms } => Self::ModelRetry { attempt, reason, wait_ms },
            Record::ModelDiscarded { spend } | Record::ProgramAnswered { spend, is_cut: true, .. } => {
                Self::ModelDiscarded { usage: spend.usage }
            }
            Record::ModelCompleted { spend, .. } | Record::ProgramAnswered { spend, .. } => {
                completed(spend, None)
            }
            Record::ModelAnswered { model, spend, .. } => completed(spend, model),
            Record::ModelRequested { request } => {
                let (key, pieces) = match content {
                    Some(Content::Written { key, pieces }) => (key.clone(), &pieces[..]),
                    _ => Default::default(),
                };
                Self::ModelRequested {
                    key,
                    messages: request.keep as usize + request.append.len(),
                    model: request.model,
                    written: pieces.iter().map(|piece| serde_json::json!(piece)).collect(),
                }
            }
            Record::InputDelivered { messages } => Self::InputDelivered { messages },
            Record::Masked { messages } => Self::ContextMasked { messages },
            Record::Compacted { replaced, spend } => {
                Self::ContextCompacted { messages: replaced.len(), summary: text(), usage: spend.usage }
            }
            Record::WindowLimited { tokens, .. } => Self::ContextLimited { tokens },
            Record::Omitted { images, reasoning } => Self::ContextOmitted { images, reasoning },
            Record::ApprovalRequested { call, tool, kind } => {
                Self::ApprovalRequested { call, tool, arguments: arguments(), kind }
            }
            Record::ApprovalDecided { call, decision, by, reason, always } => {
                Self::ApprovalDecided { call, decision, by, reason, always }
            }
            Record::FilesObserved { files } => {
                Self::FilesObserved { calls: files.into_iter().map(|(call, _)| call).collect() }
            }
            Record::FilesCaptured { step, snapshot } => {
                let FileReport { left_out, notice, .. } = report();
                Self::FilesCaptured { step, root: hex::encode(snapshot.root), left_out, notice }
            }
            Record::FilesChanged { step, snapshot, .. } => {
                let FileReport { files, unlisted, left_out, .. } = report();
                Self::FilesChanged { step, files, unlisted, root: hex::encode(snapshot.root), left_out }
            }
            Record::FilesSkipped => Self::FilesSkipped {},
            Record::FilesRestored { lost } => Self::FilesRestored { lost },
            Record::ToolStarted { call, tool } => Self::ToolStarted { call, tool },
            Record::ToolDeferred { call, tool } => Self::ToolDeferred { call, tool, arguments: arguments() },
            Record::ToolCompleted { call, status } => {
                let tool = match message {
                    Some(Message::Tool(result)) => result.tool.clone(),
                    _ => String::new(),
                };
                Self::ToolCompleted { call, tool, status, output: text() }
            }
            Record::Disclosed { messages } => Self::ContentDisclosed { messages },
            Record::NetworkDecided { access } => Self::NetworkDecided {
                host: access.host,
                port: access.port,
                allowed: access.refused.is_none(),
                reason: access.refused,
                credential: access.credential,
            },
            Record::ProgramRequested { request, api, .. } => {
                let (base, stretches) = match content {
                    Some(Content::Request(delta)) => (delta.base, &delta.stretches[..]),
                    _ => Default::default(),
                };
                let stretches = stretches.iter().map(|stretch| serde_json::json!(stretch)).collect();
                Self::ProgramRequested { request, api, base, stretches }
            }
            Record::ProgramRefused { request } => {
                let reason = match content {
                    Some(Content::Reason(reason)) => reason.clone(),
                    _ => String::new(),
                };
                Self::ProgramRefused { request, reason }
            }
            Record::WorkerFaulted { cause } => {
                let stderr = match content {
                    Some(Content::Stderr(tail)) => tail.clone(),
                    _ => String::new(),
                };
                Self::WorkerFaulted { cause, stderr }
            }
            Record::Warning { message } => Self::Warning { message },
            Record::Cancelling { by } => Self::RunCancelling { by },
            Record::Stopped { stop } => {
                Self::RunStopped { thread: stop.thread, outcome: Box::new(stop.outcome(content)) }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_event_of_a_new_type_is_parsed_with_its_sequence_number() {
        let line =
            r#"{"type": "run.paused", "why": [1], "run": "00000000-0000-4000-8000-000000000000", "seq": 7}"#;
        let event: Event = serde_json::from_str(line).unwrap();
        assert_eq!((event.kind, event.seq), (EventKind::Unknown, Some(7)));
    }
}
