//! The journal's records: the saved form of everything that happens in a run.
//!
//! A [`Record`] holds no user, model or tool text. That is its [`Content`], which the chain covers only
//! through a salted digest, so a receipt can leave it out and still verify.
//!
//! Records name messages by their [`Ordinal`]. These types are a stored format: a field may be added
//! with a default, and nothing may change its meaning.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    ApprovalKind, CallId, Decision, ErrorCode, FileChange, Grant, Isolation, Message, ParkReason,
    PendingCall, Remedy, Rule, RunId, RunStatus, SandboxId, SandboxLevel, ThreadId, ToolSpec, ToolStatus,
    Usage, Visibility, outcome::present, strict::known,
};

/// A message's position among all messages of its thread, counted from 0 in the order they were stored.
pub type Ordinal = u32;

/// Milliseconds since the Unix epoch.
pub type Millis = u64;

/// What a run lacks if an agent program takes its worker's place.
pub const PROGRAM_CAVEATS: [&str; 2] = ["no_call_approvals", "no_mid_turn_recovery"];

/// One thing that happened.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type")]
#[expect(missing_docs, reason = "each variant's documentation covers its fields")]
pub enum Record {
    /// The first record of a run. Its content is the [`Preamble`].
    #[serde(rename = "run.started")]
    Started { setup: Box<Setup> },
    /// A host took the run up again. With `fresh`, earlier checkpoints no longer count. A run that was queued
    /// gets its final [`Preamble`] here, if its MCP servers have other tools or instructions than it was stored with.
    #[serde(rename = "run.resumed")]
    Resumed { setup: Box<Setup>, fresh: bool },
    /// A message that no model call or tool has just produced. If it is a reply from the loop or the model, its
    /// calls are the ones to settle, or it is the run's answer.
    #[serde(rename = "message.added")]
    MessageAdded { source: Source },
    /// Steering input, to be delivered with the next model call.
    #[serde(rename = "input.received")]
    InputReceived,
    /// A loop that holds its own conversations took these unread `messages`. Its content has the loop's key.
    #[serde(rename = "input.delivered")]
    InputDelivered { messages: Vec<Ordinal> },
    /// An attempt at a model call failed, and another follows after `wait_ms`.
    #[serde(rename = "model.retry")]
    ModelRetry { attempt: u32, reason: String, wait_ms: u64 },
    /// A model call consumed tokens and gave nothing that could be kept.
    #[serde(rename = "model.discarded")]
    ModelDiscarded { spend: Spend },
    /// The model replied to the first `keep` messages of the last list, followed by `append`.
    #[serde(rename = "model.completed")]
    ModelCompleted {
        keep: u32,
        append: Vec<Ordinal>,
        spend: Spend,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        total: Option<Box<Total>>,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        cut: Option<CutOff>,
    },
    /// The loop made a request of its own. Its content is what the loop wrote for it.
    #[serde(rename = "model.requested")]
    ModelRequested { request: Box<LoopRequest> },
    /// The run's model, or this other `model`, replied to the latest such request. It has a `total` unless calls
    /// are open.
    #[serde(rename = "model.answered")]
    ModelAnswered { model: Option<String>, spend: Spend, cut: Option<CutOff>, total: Option<Box<Total>> },
    /// Later requests have a placeholder in place of each of these results.
    #[serde(rename = "context.masked")]
    Masked { messages: Vec<Ordinal> },
    /// A summary took the place of the `replaced` messages in the live context.
    #[serde(rename = "context.compacted")]
    Compacted { replaced: Vec<Ordinal>, spend: Spend },
    /// The provider showed that its window holds no more than `tokens`, of which `reply_tokens` are kept free.
    #[serde(rename = "context.limited")]
    WindowLimited {
        tokens: u64,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        reply_tokens: Option<u64>,
    },
    /// The provider refused a request. Later ones to this model leave out the `images` of some messages, and
    /// the `reasoning` of others.
    #[serde(rename = "context.omitted")]
    Omitted { images: Vec<Ordinal>, reasoning: Vec<Ordinal> },
    /// A call waits for a person. Its content is the arguments.
    #[serde(rename = "approval.requested")]
    ApprovalRequested {
        call: CallId,
        tool: String,
        #[serde(deserialize_with = "known")]
        kind: ApprovalKind,
    },
    /// A person answered. With `always`, the answer stands for that tool for the rest of the thread.
    #[serde(rename = "approval.decided")]
    ApprovalDecided { call: CallId, decision: Decision, by: String, reason: Option<String>, always: bool },
    /// The run began to wait. Each of these open calls would change a file, which had this keyed digest then.
    #[serde(rename = "files.observed")]
    FilesObserved { files: Vec<(CallId, String)> },
    /// A snapshot in `step` that shows no change of the run's. Its content, if any, is a [`FileReport`].
    #[serde(rename = "files.captured")]
    FilesCaptured { step: u32, snapshot: Snapshot },
    /// The calls of `step` changed files, and `snapshot` is the workspace after them. The run has now changed `total`
    /// files. Its content is a [`FileReport`].
    #[serde(rename = "files.changed")]
    FilesChanged { step: u32, snapshot: Snapshot, total: u32 },
    /// A snapshot could not be taken, and none is tried again before the next resume.
    #[serde(rename = "files.skipped")]
    FilesSkipped,
    /// The workspace was restored from the store. What the `lost` calls changed is not in it.
    #[serde(rename = "files.restored")]
    FilesRestored { lost: Vec<CallId> },
    /// The intent to run a call.
    #[serde(rename = "tool.started")]
    ToolStarted { call: CallId, tool: String },
    /// A call to a caller's tool waits for its result from outside. Its content is the arguments.
    #[serde(rename = "tool.deferred")]
    ToolDeferred { call: CallId, tool: String },
    /// A call has its result.
    #[serde(rename = "tool.completed")]
    ToolCompleted {
        call: CallId,
        #[serde(deserialize_with = "known")]
        status: ToolStatus,
    },
    /// The worker was given the content of these messages.
    #[serde(rename = "content.disclosed")]
    Disclosed { messages: Vec<Ordinal> },
    /// A tool asked to reach an address.
    #[serde(rename = "network.decided")]
    NetworkDecided { access: Access },
    /// An agent program's `request`, of about this many `tokens`, is about to be sent. Its content is the body.
    #[serde(rename = "program.requested")]
    ProgramRequested { request: u32, api: String, tokens: u64 },
    /// The model replied to that `request`. Its content is the reply, or as much of it as came if it `is_cut`.
    #[serde(rename = "program.answered")]
    ProgramAnswered {
        request: u32,
        spend: Spend,
        #[serde(default, skip_serializing_if = "is_default")]
        is_cut: bool,
    },
    /// That `request` failed at no cost, or the host refused one before it had a number. Its content is the reason.
    #[serde(rename = "program.refused")]
    ProgramRefused { request: Option<u32> },
    /// The worker crashed, hung or broke the protocol. Its content is the tail of its stderr.
    #[serde(rename = "worker.faulted")]
    WorkerFaulted { cause: String },
    /// Something that the user should know, and that does not stop the run.
    #[serde(rename = "run.warning")]
    Warning { message: String },
    /// Someone asked for the run to be cancelled.
    #[serde(rename = "run.cancelling")]
    Cancelling { by: String },
    /// The run parked or finished.
    #[serde(rename = "run.stopped")]
    Stopped { stop: Box<Stop> },
}

/// The text that goes with a record.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// A message, which takes the thread's next ordinal.
    Message(Arc<Message>),
    /// What precedes the messages in every request.
    Preamble(Arc<Preamble>),
    /// A call's arguments.
    Arguments(Value),
    /// What the loop wrote. None of it is a message of the thread.
    Written {
        /// The loop's name for its request.
        key: String,
        /// The pieces that no earlier request of the run had. They take the run's next numbers, from 0.
        pieces: Vec<Piece>,
    },
    /// What a worker wrote to its stderr.
    Stderr(String),
    /// The body of an agent program's request.
    Request(RequestDelta),
    /// The model's reply to an agent program. It is no message of the thread.
    Reply(Box<Message>),
    /// Why an agent program's request failed.
    Reason(String),
    /// The paths that a snapshot is about.
    Files(FileReport),
    /// The textual part of an outcome.
    Outcome {
        /// The model's answer.
        reply: Option<String>,
        /// That answer as JSON, if the run has an output schema.
        #[serde(default, deserialize_with = "present", skip_serializing_if = "Option::is_none")]
        output: Option<Box<Value>>,
        /// The calls that wait for a decision or a result.
        pending: Vec<PendingCall>,
        /// The error's message, which may quote a provider or a worker.
        message: Option<String>,
        /// What can be done about that error.
        #[serde(default, skip_serializing_if = "Vec::is_empty")]
        remedies: Vec<Remedy>,
    },
}

/// A workspace at one moment, as the hashes of two trees in the store.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// What was captured.
    #[serde(with = "hex")]
    pub root: [u8; 32],
    /// The paths that were there, and were not captured.
    #[serde(with = "hex")]
    pub left_out: [u8; 32],
}

/// The paths that a snapshot is about.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct FileReport {
    /// The first of the files that have changed.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub files: Vec<FileChange>,
    /// The number of the others.
    #[serde(skip_serializing_if = "is_default")]
    pub unlisted: u32,
    /// The first of the paths that were left out, although they are neither ignored nor git's.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub left_out: Vec<String>,
    /// For the first snapshot of a folder that the user brought: what that means.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub notice: Option<String>,
}

/// What a run is to undo, in place of calling a model.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct UndoTarget {
    /// The run whose changes are put back.
    pub run: RunId,
    /// The last of its steps that is kept.
    pub step: u32,
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// What precedes the messages in every request of a run. It never changes once one is made, so that caches hold.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Preamble {
    /// The system prompt.
    pub system: String,
    /// The project's instructions and skills as the thread first saw them, and its date, sent after the system prompt.
    pub instructions: String,
    /// What the model is told of the system, the network, pauses and MCP servers, sent after those.
    pub briefing: String,
    /// The tools that the model is offered.
    pub tools: Vec<ToolSpec>,
    /// Those of the tools that are the caller's own.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub deferred: Vec<DeferredTool>,
    /// The JSON Schema that the run's answer must fit.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub output_schema: Option<Value>,
}

/// A tool whose calls are answered from outside the host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeferredTool {
    /// The tool's name.
    pub name: String,
    /// Whether a call may be claimed again once a claim has expired.
    pub replay_safe: bool,
}

/// A model request that a loop put together, as a change to an earlier one.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoopRequest {
    /// The model, unless it is the run's.
    pub model: Option<String>,
    /// The numbers of the pieces that are not messages. What they leave unsaid is as in the [`Preamble`].
    pub header: Vec<u32>,
    /// The reply to the earlier request.
    pub extends: Option<Ordinal>,
    /// How many leading messages of that request stay.
    pub keep: u32,
    /// The messages that follow them.
    pub append: Vec<Part>,
}

/// A message of a [`LoopRequest`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Part {
    /// One of the thread's.
    Stored(Ordinal),
    /// One that the loop wrote, by the number of its piece.
    Written(u32),
}

/// Something that a loop wrote for a request. It is stored once for the run.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Piece {
    /// The system text.
    System {
        /// The loop's text.
        text: String,
        /// Whether the preamble's instructions and briefing follow it.
        briefing: bool,
    },
    /// The names of the host's tools that are offered.
    HostTools(Vec<String>),
    /// A tool of the loop's own.
    Tool(ToolSpec),
    /// The tool choice, the output schema and the sampling settings.
    Settings(Value),
    /// A message. What the model is to take as its user's has the role `note`.
    Message(Arc<Message>),
}

named_enum! {
    /// What ended a reply before the model did.
    CutOff {
        /// The output cap.
        Length = "length",
        /// The provider's content filter.
        Filter = "filter",
    }
}

named_enum! {
    /// Where an added message came from.
    Source {
        /// It is the run's task.
        Prompt = "prompt",
        /// The thread began with it.
        History = "history",
        /// It is the host's call that runs an agent program, or what that program printed.
        Program = "program",
        /// The loop wrote it.
        Worker = "worker",
        /// The loop took it from a reply to a request of its own: some of the calls, or the text.
        Model = "model",
        /// The host wrote it, to be delivered with the next model call.
        Host = "host",
        /// The host wrote it, to say why the answer does not fit the output schema. It is delivered in the same way.
        OutputCheck = "output_check",
    }
}

/// The body of an agent program's request, as a change to an earlier one's.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct RequestDelta {
    /// The number of that request of the same run.
    pub base: Option<u32>,
    /// Joined, they are the body.
    pub stretches: Vec<Stretch>,
}

/// A part of a [`RequestDelta`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Stretch {
    /// The bytes of the base from the first offset up to the second.
    Copy([usize; 2]),
    /// New text.
    Text(String),
}

/// What a run works with. It holds no secret and no provider address.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Setup {
    /// The run's thread.
    pub thread: ThreadId,
    /// The profile's name.
    pub profile: String,
    /// `pi`, `rust`, `lean`, or the absolute path of a manifest.
    pub worker: String,
    /// Where the worker runs.
    #[serde(deserialize_with = "known")]
    pub isolation: Isolation,
    /// What the worker may learn.
    pub visibility: Visibility,
    /// What else it may do.
    #[serde(default, deserialize_with = "known", skip_serializing_if = "Vec::is_empty")]
    pub grants: Vec<Grant>,
    /// The models that it may call beside the run's.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub other_models: Vec<String>,
    /// The sandbox that tools run in.
    pub sandbox: SandboxId,
    /// How strongly they are confined.
    #[serde(deserialize_with = "known")]
    pub sandbox_level: SandboxLevel,
    /// The sandbox's driver, unless that is `local`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub driver: Option<String>,
    /// The sandbox's image.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<String>,
    /// The limits of `[sandbox]` that its engine did not enforce when the run started.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub soft_limits: Vec<String>,
    /// What the run lacks because its worker is an agent program.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub caveats: Vec<String>,
    /// The sandbox's working folder.
    pub workspace: PathBuf,
    /// Whether that is a folder of the image's own, and not one of the host's.
    #[serde(default, skip_serializing_if = "is_default")]
    pub workspace_in_image: bool,
    /// Which of the folders that hosts have had for that workspace it is. Each restore makes another.
    #[serde(default, skip_serializing_if = "is_default")]
    pub workspace_copy: i64,
    /// Whether snapshots are taken of it.
    #[serde(default, skip_serializing_if = "is_default")]
    pub snapshots: bool,
    /// Set if the run is an undo.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub undoes: Option<UndoTarget>,
    /// `PROVIDER/MODEL`.
    pub model: String,
    /// Whether the model plays back a script.
    pub scripted: bool,
    /// The model's window.
    pub context_tokens: u64,
    /// The part of the window that is kept free for the reply.
    pub reply_tokens: u64,
    /// The rules that the caller gave.
    pub run_rules: Vec<Rule>,
    /// The rules of the settings and the profile, in falling precedence.
    pub host_rules: Vec<Vec<Rule>>,
    /// Whether calls with effects outside the sandbox wait for a person when no rule matches.
    pub asks_outside: bool,
    /// What the run may consume.
    pub budget: Budget,
    /// The names of the variables that users set for its tools.
    pub env: Vec<String>,
    /// The hosts that its tools may reach.
    pub hosts: Vec<String>,
    /// The names of the credentials that it was granted.
    pub credentials: Vec<String>,
    /// The caller's own labels, such as the run that this one was forked from.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub labels: BTreeMap<String, String>,
}

impl Setup {
    /// Whether an agent program takes the worker's place.
    pub fn runs_a_program(&self) -> bool {
        self.isolation == Isolation::Sandbox
    }
}

/// The most that a run may consume, across parks and crashes.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Budget {
    /// Model replies.
    pub steps: u32,
    /// Input and output tokens together.
    pub tokens: Option<u64>,
    /// US dollars.
    pub cost_usd: Option<f64>,
    /// Running time, which leaves out time spent parked or waiting for a person.
    pub time_ms: Option<u64>,
}

/// What one model call consumed.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Spend {
    /// What the provider reported.
    pub usage: Usage,
    /// The host's estimate, which stands in for budgets when the provider reported no counts.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub estimate: Option<Usage>,
    /// How long the call took.
    pub duration_ms: u64,
}

/// Where a run stands after a step. With it, a long run is described from its last step alone.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Total {
    /// Model replies.
    pub steps: u32,
    /// What providers reported.
    pub usage: Usage,
    /// The estimated tokens of further input that the window has room for.
    pub input_room: u64,
}

/// A decision about reaching the network.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    /// The name or address that was asked for.
    pub host: String,
    /// The port.
    pub port: u16,
    /// Why it was refused. It was allowed if there is no reason.
    pub refused: Option<String>,
    /// The credential that the host added.
    pub credential: Option<String>,
}

/// How a run stopped.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stop {
    /// The run's thread.
    pub thread: ThreadId,
    /// Parked, or one of the finished statuses.
    #[serde(deserialize_with = "known")]
    pub status: RunStatus,
    /// Whether the loop, and not the model, wrote the answer.
    #[serde(default, skip_serializing_if = "is_default")]
    pub reply_by_loop: bool,
    /// Why it parked.
    #[serde(default, deserialize_with = "known")]
    pub reason: Option<ParkReason>,
    /// What the whole run has consumed.
    pub usage: Usage,
    /// The model calls that it has completed.
    pub steps: u32,
    /// The files that it has changed, as far as snapshots show.
    #[serde(default, skip_serializing_if = "is_default")]
    pub files_changed: u32,
    /// Whether calls may have changed files since the last snapshot.
    #[serde(default, skip_serializing_if = "is_default")]
    pub uncaptured: bool,
    /// Why it failed, or the detail of why it parked.
    #[serde(default, deserialize_with = "known")]
    pub error: Option<ErrorCode>,
    /// When a run that is parked for its provider is worth resuming.
    pub retry_at: Option<Millis>,
}
