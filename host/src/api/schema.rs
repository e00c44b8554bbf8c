//! Describes the library's types to OpenAPI. Responses serialise the library's types themselves, so that the API
//! and `--json` cannot differ. A test checks these descriptions against them.
#![expect(dead_code, reason = "only the shapes of these types are used")]

use std::collections::BTreeMap;

use turnhost::{ApprovalKind, Decision, Isolation, ParkReason, RunStatus, SandboxLevel, Visibility};
use utoipa::ToSchema;

/// Defines a function that gives the schema of one of the library's enums.
macro_rules! names {
    ($visibility:vis $function:ident, $enum:ty, $description:literal $(, or $null:ident)?) => {
        $visibility fn $function() -> utoipa::openapi::Object {
            use utoipa::openapi::{ObjectBuilder, Type};
            let names = <$enum>::ALL.iter().map(|value| serde_json::Value::from(value.as_str()));
            ObjectBuilder::new()
                .schema_type(Type::String)
                $(.schema_type(utoipa::openapi::schema::SchemaType::from_iter([Type::String, Type::$null])))?
                .enum_values(Some(names $(.chain([serde_json::Value::$null]))?))
                .description(Some($description))
                .build()
        }
    };
}
pub(super) use names;

names!(pub statuses, RunStatus, "Where a run stands.");
names!(pub park_reasons, ParkReason, "Why a run is parked.");
names!(reasons, ParkReason, "Why the run is parked.", or Null);
names!(isolations, Isolation, "Where the worker runs.");
names!(visibilities, Visibility, "What the worker may learn.");
names!(levels, SandboxLevel, "How strongly tools are confined.");
names!(
    kinds,
    ApprovalKind,
    "What is asked: whether the call may run, whether it may run again although it may have had its effect, or its result."
);

/// What a run works with, and where it stands.
#[derive(ToSchema)]
pub struct Run {
    #[schema(format = "uuid")]
    run: String,
    #[schema(format = "uuid")]
    thread: String,
    #[schema(schema_with = statuses)]
    status: RunStatus,
    #[schema(schema_with = reasons, required)]
    reason: Option<ParkReason>,
    /// The model's answer, once the run has completed.
    #[schema(required)]
    reply: Option<String>,
    /// That answer as checked JSON, if the run has an output schema.
    #[schema(value_type = Value, required = false)]
    output: Option<serde_json::Value>,
    /// The calls that wait for a decision or a result, in the model's order.
    pending: Vec<PendingCall>,
    /// The decisions that it has yet to take up. Each then becomes an `approval.decided` event.
    decided: Vec<DecidedCall>,
    usage: Usage,
    /// The model calls that it has completed.
    steps: u32,
    /// How many files it had changed when it stopped. It is absent if there are none.
    #[schema(nullable = false)]
    files_changed: Option<u32>,
    /// For an undo, which calls no model: the run whose changes it puts back.
    #[schema(nullable = false, format = "uuid")]
    undoes: Option<String>,
    #[schema(required)]
    error: Option<Error>,
    /// Present if the loop wrote `reply` in the model's place.
    reply_by_loop: Option<bool>,
    /// Whether it is running and has no live host, so that it waits for one.
    interrupted: bool,
    /// The start of its prompt.
    #[schema(required)]
    title: Option<String>,
    profile: String,
    /// `pi`, `rust`, `lean`, or the path of a manifest.
    worker: String,
    #[schema(schema_with = isolations)]
    isolation: Isolation,
    #[schema(schema_with = visibilities)]
    visibility: Visibility,
    /// What else the worker may do: any of `prompts`, `tools` and `calls`.
    grants: Vec<String>,
    /// The models that it may call beside the run's.
    other_models: Vec<String>,
    #[schema(format = "uuid")]
    sandbox: String,
    #[schema(schema_with = levels)]
    sandbox_level: SandboxLevel,
    /// Whether turnhost keeps commands from all of the network but the allowed hosts.
    network_confined: bool,
    /// The limits, such as `max_memory_mib`, that a container's engine was given and does not enforce.
    soft_limits: Vec<String>,
    /// Only for an agent program: what its run lacks, `no_call_approvals` and `no_mid_turn_recovery`.
    #[schema(nullable = false)]
    caveats: Option<Vec<String>>,
    /// Such as `local` or `podman`.
    driver: String,
    #[schema(required)]
    image: Option<String>,
    /// `PROVIDER/MODEL`.
    model: String,
    /// Whether the model plays back a script.
    scripted: bool,
    workspace: String,
    /// The names of the variables that were set for its commands.
    env: Vec<String>,
    /// The hosts that its tools may reach.
    hosts: Vec<String>,
    /// The names of its credentials.
    credentials: Vec<String>,
    /// Its caller's labels. A fork also has `forked_from` and `forked_at`.
    labels: BTreeMap<String, String>,
    /// When it started, in milliseconds since the Unix epoch.
    created_ms: u64,
    /// When its status last changed.
    updated_ms: u64,
}

/// A call that waits for a decision, or for its result from the caller.
#[derive(ToSchema)]
pub struct PendingCall {
    call: String,
    tool: String,
    /// Exactly what it would run with.
    #[schema(value_type = Object)]
    arguments: serde_json::Value,
    #[schema(schema_with = kinds)]
    kind: ApprovalKind,
}

/// A person's answer about a call.
#[derive(ToSchema)]
pub struct DecidedCall {
    call: String,
    #[schema(schema_with = super::control::decisions)]
    decision: Decision,
    by: String,
    #[schema(required)]
    reason: Option<String>,
}

/// What model calls consumed. What is not known is null, never zero.
#[derive(ToSchema)]
pub struct Usage {
    /// Includes the cached tokens.
    #[schema(required)]
    input_tokens: Option<u64>,
    #[schema(required)]
    cached_tokens: Option<u64>,
    #[schema(required)]
    output_tokens: Option<u64>,
    #[schema(required)]
    cost_usd: Option<f64>,
}

names!(pub codes, turnhost::ErrorCode, "What went wrong, for a program. Later versions may add codes.");

/// Why a run failed, or the detail of why it is parked.
#[derive(ToSchema)]
#[schema(as = RunError)]
pub struct Error {
    #[schema(schema_with = codes)]
    code: turnhost::ErrorCode,
    message: String,
    #[schema(nullable = false)]
    remedies: Option<Vec<Remedy>>,
}

/// Something that the caller can do about an error.
#[derive(ToSchema)]
pub struct Remedy {
    /// `set_option`, `resume`, `steer`, `cancel`, `show`, `follow`, `next_turn`, `list_runs`, `list_sandboxes` or
    /// `install_worker`. Later versions may add actions.
    action: String,
    /// For `set_option`: the field of the request.
    #[schema(nullable = false)]
    name: Option<String>,
    #[schema(nullable = false, format = "uuid")]
    run: Option<String>,
    #[schema(nullable = false, format = "uuid")]
    thread: Option<String>,
    #[schema(nullable = false)]
    lane: Option<String>,
}

/// A workspace with its variables and its confinement.
#[derive(ToSchema)]
pub struct Sandbox {
    #[schema(format = "uuid")]
    sandbox: String,
    /// The kind of its driver.
    kind: String,
    /// Such as `local` or `podman`.
    driver: String,
    #[schema(required)]
    image: Option<String>,
    workspace: String,
    /// Whether turnhost made that folder, and so deletes it with the sandbox.
    owns_workspace: bool,
    /// The names of its variables.
    env: Vec<String>,
    /// The unfinished run that holds it.
    #[schema(required, format = "uuid")]
    held_by: Option<String>,
    /// When it was made, in milliseconds since the Unix epoch.
    created_ms: u64,
    /// When it was last used.
    used_ms: u64,
}

names!(changes, turnhost::Change, "What became of a file.");

/// One file of a patch.
#[derive(ToSchema)]
pub struct FileStat {
    /// Its path in the workspace.
    path: String,
    #[schema(schema_with = changes)]
    change: turnhost::Change,
    /// The lines that it has gained.
    insertions: u64,
    /// The lines that it has lost.
    deletions: u64,
    /// Whether it is in git's binary form, which counts no lines.
    binary: bool,
}

/// One entry of a folder.
#[derive(ToSchema)]
pub struct FolderEntry {
    /// With U+FFFD for bytes that are not UTF-8.
    name: String,
    kind: EntryKind,
    /// Its size, if it is a file.
    #[schema(required)]
    bytes: Option<u64>,
}

/// What an entry is. `other` is a socket, a FIFO or a device.
#[derive(ToSchema)]
#[schema(rename_all = "snake_case")]
pub enum EntryKind {
    File,
    Folder,
    Link,
    Other,
}

/// Any bytes.
#[derive(ToSchema)]
#[schema(value_type = String, format = Binary)]
pub struct Binary(Vec<u8>);
