"""The API's types and routes. sdk/generate.py writes this file from the OpenAPI document."""

# ruff: noqa: E501, I001
# fmt: off

from typing import Any, Literal, Required, TypedDict

from ._model import Model, Open

# A call that waits for a decision, or for its result from the caller.
class PendingCall(Model):
    # Exactly what it would run with.
    arguments: dict[str, Any]
    call: str
    # What is asked: whether the call may run, whether it may run again although it may have had its effect,
    # or its result.
    kind: Open[Literal["approval", "unknown_outcome", "result"]]
    tool: str

class Approval(PendingCall):
    # The change that a `write` or an `edit` would make now, unless its sandbox is out of reach.
    diff: str | None

class Approvals(Model):
    # In the model's order.
    approvals: list[Approval]

# Any bytes.
Binary = str

# `true` if the call failed, or a message that says why.
CallError = bool | str

class CallResult(TypedDict, total=False):
    error: CallError | None
    # What the model is shown: text as it is, and any other value as JSON.
    output: Any

class Claim(Model):
    # Send this again to renew the claim.
    claim: str
    # When it expires, in milliseconds since the Unix epoch.
    expires_ms: int

# A length of time: seconds, or text such as `10m`.
Time = int | str

# A program to run. Its `timeout` is two minutes unless set, and an hour at most.
class Command(TypedDict, total=False):
    # The program and its arguments. No shell reads them.
    command: Required[list[str]]
    # Variables for this command.
    env: dict[str, str]
    stdin: str
    timeout: Time | None

# A person's answer about a call.
class DecidedCall(Model):
    by: str
    call: str
    # Whether the call runs.
    decision: Open[Literal["approve", "deny"]]
    reason: str | None

# One file of a patch.
class FileStat(Model):
    # Whether it is in git's binary form, which counts no lines.
    binary: bool
    # What became of a file.
    change: Open[Literal["added", "modified", "deleted"]]
    # The lines that it has lost.
    deletions: int
    # The lines that it has gained.
    insertions: int
    # Its path in the workspace.
    path: str

# What a run has changed so far.
class Diff(Model):
    # The patch's files, in its order.
    files: list[FileStat]
    # What its reader should know, such as that some changes were not captured.
    notes: list[str]
    # What `turnhost diff` prints, and `git apply` takes.
    patch: str

# What an entry is. `other` is a socket, a FIFO or a device.
EntryKind = Open[Literal["file", "folder", "link", "other"]]

class Executed(Model):
    # Null if the command ran out of time and was ended.
    exit_code: int | None
    stderr: str
    # Its first MiB, with U+FFFD for bytes that are not UTF-8.
    stdout: str
    # Whether either stream had more.
    truncated: bool

# One entry of a folder.
class FolderEntry(Model):
    # Its size, if it is a file.
    bytes: int | None
    kind: EntryKind
    # With U+FFFD for bytes that are not UTF-8.
    name: str

class Folder(Model):
    # In the order of their names. Those that may not be read are left out.
    entries: list[FolderEntry]

class Health(Model):
    # `ok`, `draining` or `store_unavailable`.
    status: str

class Input(TypedDict, total=False):
    text: Required[str]

class NewClaim(TypedDict, total=False):
    # The claim's name, which renews it. One of the client's own, new for each attempt at the call, also makes
    # this request safe to repeat. By default the server makes one.
    claim: str | None
    timeout: Time | None

# A tool that the caller runs.
class Tool(TypedDict, total=False):
    # What it does, for the model.
    description: str
    # Up to 64 letters, digits, `_` and `-`. It cannot be the name of one of the host's tools.
    name: Required[str]
    # Whether running a call twice does no harm.
    replay_safe: bool
    # The JSON Schema of its arguments, which are an object.
    schema: Required[dict[str, Any]]

# A turn to start. It can tighten the operator's settings, and cannot loosen them.
class NewRun(TypedDict, total=False):
    # Tools whose calls wait for approval.
    ask: list[str]
    # Credentials that the run needs. It is refused unless the profile grants them.
    credentials: list[str]
    # Tools to keep from the model.
    deny: list[str]
    # A driver that the operator lists.
    driver: str | None
    # Variables for the run's commands.
    env: dict[str, str]
    # Begin a new thread with these messages, such as `{"role": "user", "text": "Hello"}`.
    history: list[dict[str, Any]]
    # The image of such a driver.
    image: str | None
    # PNG, JPEG, GIF or WebP files in base64, shown after the prompt.
    images: list[str]
    # Keep the lane, rules, limits, variables and labels of that thread's last turn, as far as a request could
    # ask for them.
    inherit: bool
    # Up to 32 labels, which find the run and reach its tools. A key has at most 64 bytes and no `=`, and a
    # value 256.
    labels: dict[str, str]
    # Park after this cost in US dollars.
    max_cost: float | None
    # Park after this many model replies.
    max_steps: int | None
    # Park after this many tokens.
    max_tokens: int | None
    # Another model of the server's provider, or `script/demo`.
    model: str | None
    # A JSON Schema that the answer must fit. The run then has `output`, or fails with `invalid_output`.
    output_schema: dict[str, Any] | None
    # The task.
    prompt: Required[str]
    # Work in this sandbox.
    sandbox: str | None
    # Replaces the system prompt.
    system: str | None
    # Go on in this thread.
    thread: str | None
    timeout: Time | None
    # The caller's own tools. A call to one parks the run until it is given its result.
    tools: list[Tool]
    # An isolated, built-in lane that sees no more than the server's own, such as `rust:process`.
    worker: str | None
    # Work in this folder, which must lie directly in the server's workspace root.
    workspace: str | None

class NewSandbox(TypedDict, total=False):
    # A driver that the operator lists.
    driver: str | None
    # Variables for every use.
    env: dict[str, str]
    # The image of such a driver.
    image: str | None
    # A folder directly in the server's workspace root. Without one, the profile chooses.
    workspace: str | None

# Something that the caller can do about an error.
class Remedy(Model):
    # `set_option`, `resume`, `steer`, `cancel`, `show`, `follow`, `next_turn`, `list_runs`, `list_sandboxes`
    # or `install_worker`. Later versions may add actions.
    action: str
    lane: str | None = None
    # For `set_option`: the field of the request.
    name: str | None = None
    run: str | None = None
    thread: str | None = None

# Why a request was refused, or failed.
class Problem(Model):
    # What went wrong, for a program. Later versions may add codes.
    code: Open[Literal["invalid_input", "invalid_settings", "limit_exceeded", "unauthorized", "forbidden", "not_found", "ambiguous_id", "conflict", "thread_busy", "run_held", "queue_full", "run_finished", "sandbox_unavailable", "sandbox_busy", "tool_unavailable", "worker_unavailable", "worker_failed", "false_claim", "provider_auth", "provider_quota", "provider_refused", "provider_unavailable", "context_overflow", "empty_reply", "budget_spent", "no_progress", "store_unavailable", "store_damaged", "format_too_new", "lease_lost", "receipt_invalid", "output_failed", "internal", "invalid_output"]]
    # The cause and the remedy, for a person. Its wording may change.
    detail: str
    # What the caller can do about it, for a program.
    remedies: list[Remedy] | None = None
    # The HTTP status.
    status: int
    # The phrase of the HTTP status.
    title: str

# How to go on. Each limit is on the whole run, and none can exceed the operator's ceiling.
class Resumption(TypedDict, total=False):
    max_cost: float | None
    max_steps: int | None
    max_tokens: int | None
    timeout: Time | None
    # Go on from the transcript in this lane.
    worker: str | None

# Why a run failed, or the detail of why it is parked.
class RunError(Model):
    # What went wrong, for a program. Later versions may add codes.
    code: Open[Literal["invalid_input", "invalid_settings", "limit_exceeded", "unauthorized", "forbidden", "not_found", "ambiguous_id", "conflict", "thread_busy", "run_held", "queue_full", "run_finished", "sandbox_unavailable", "sandbox_busy", "tool_unavailable", "worker_unavailable", "worker_failed", "false_claim", "provider_auth", "provider_quota", "provider_refused", "provider_unavailable", "context_overflow", "empty_reply", "budget_spent", "no_progress", "store_unavailable", "store_damaged", "format_too_new", "lease_lost", "receipt_invalid", "output_failed", "internal", "invalid_output"]]
    message: str
    remedies: list[Remedy] | None = None

# What model calls consumed. What is not known is null, never zero.
class Usage(Model):
    cached_tokens: int | None
    cost_usd: float | None
    # Includes the cached tokens.
    input_tokens: int | None
    output_tokens: int | None

# What a run works with, and where it stands.
class Run(Model):
    # Only for an agent program: what its run lacks, `no_call_approvals` and `no_mid_turn_recovery`.
    caveats: list[str] | None = None
    # When it started, in milliseconds since the Unix epoch.
    created_ms: int
    # The names of its credentials.
    credentials: list[str]
    # The decisions that it has yet to take up. Each then becomes an `approval.decided` event.
    decided: list[DecidedCall]
    # Such as `local` or `podman`.
    driver: str
    # The names of the variables that were set for its commands.
    env: list[str]
    error: RunError | None
    # How many files it had changed when it stopped. It is absent if there are none.
    files_changed: int | None = None
    # What else the worker may do: any of `prompts`, `tools` and `calls`.
    grants: list[str]
    # The hosts that its tools may reach.
    hosts: list[str]
    image: str | None
    # Whether it is running and has no live host, so that it waits for one.
    interrupted: bool
    # Where the worker runs.
    isolation: Open[Literal["wasm", "process", "none", "container", "sandbox"]]
    # Its caller's labels. A fork also has `forked_from` and `forked_at`.
    labels: dict[str, str]
    # `PROVIDER/MODEL`.
    model: str
    # Whether turnhost keeps commands from all of the network but the allowed hosts.
    network_confined: bool
    # The models that it may call beside the run's.
    other_models: list[str]
    # That answer as checked JSON, if the run has an output schema.
    output: Any | None = None
    # The calls that wait for a decision or a result, in the model's order.
    pending: list[PendingCall]
    profile: str
    # Why the run is parked.
    reason: Open[Literal["approval", "unknown_outcome", "budget", "provider", "no_progress", "sandbox", "tool_result"]] | None
    # The model's answer, once the run has completed.
    reply: str | None
    # Present if the loop wrote `reply` in the model's place.
    reply_by_loop: bool | None = None
    run: str
    sandbox: str
    # How strongly tools are confined.
    sandbox_level: Open[Literal["full", "reduced", "none", "container", "external"]]
    # Whether the model plays back a script.
    scripted: bool
    # The limits, such as `max_memory_mib`, that a container's engine was given and does not enforce.
    soft_limits: list[str]
    # Where a run stands.
    status: Open[Literal["queued", "running", "parked", "completed", "failed", "cancelled"]]
    # The model calls that it has completed.
    steps: int
    thread: str
    # The start of its prompt.
    title: str | None
    # For an undo, which calls no model: the run whose changes it puts back.
    undoes: str | None = None
    # When its status last changed.
    updated_ms: int
    usage: Usage
    # What the worker may learn.
    visibility: Open[Literal["blind", "resolved"]]
    # `pi`, `rust`, `lean`, or the path of a manifest.
    worker: str
    workspace: str

class RunPage(Model):
    # The `before` of the next page, if there may be one.
    next: str | None
    runs: list[Run]

# A workspace with its variables and its confinement.
class Sandbox(Model):
    # When it was made, in milliseconds since the Unix epoch.
    created_ms: int
    # Such as `local` or `podman`.
    driver: str
    # The names of its variables.
    env: list[str]
    # The unfinished run that holds it.
    held_by: str | None
    image: str | None
    # The kind of its driver.
    kind: str
    # Whether turnhost made that folder, and so deletes it with the sandbox.
    owns_workspace: bool
    sandbox: str
    # When it was last used.
    used_ms: int
    workspace: str

class SandboxPage(Model):
    # The `before` of the next page, if there is one.
    next: str | None
    sandboxes: list[Sandbox]

class Verdict(TypedDict, total=False):
    # Who decided. The journal has it as `http:NAME`, since the server cannot check it.
    by: str | None
    # Whether the call runs.
    decision: Required[Open[Literal["approve", "deny"]]]
    # The `kind` of the question that this answers. Without it, a repeat after a crash may approve a second
    # run of the call.
    kind: Open[Literal["approval", "unknown_outcome", "result"]] | None
    # The model is told the reason for a denial.
    reason: str | None

class Written(Model):
    # The size of the file.
    bytes: int
    # As it was given.
    path: str

# A turn to start. It can tighten the operator's settings, and cannot loosen them.
class TurnOptions(TypedDict, total=False):
    # Tools whose calls wait for approval.
    ask: list[str]
    # Credentials that the run needs. It is refused unless the profile grants them.
    credentials: list[str]
    # Tools to keep from the model.
    deny: list[str]
    # A driver that the operator lists.
    driver: str | None
    # Variables for the run's commands.
    env: dict[str, str]
    # Begin a new thread with these messages, such as `{"role": "user", "text": "Hello"}`.
    history: list[dict[str, Any]]
    # The image of such a driver.
    image: str | None
    # PNG, JPEG, GIF or WebP files in base64, shown after the prompt.
    images: list[str]
    # Keep the lane, rules, limits, variables and labels of that thread's last turn, as far as a request could
    # ask for them.
    inherit: bool
    # Up to 32 labels, which find the run and reach its tools. A key has at most 64 bytes and no `=`, and a
    # value 256.
    labels: dict[str, str]
    # Park after this cost in US dollars.
    max_cost: float | None
    # Park after this many model replies.
    max_steps: int | None
    # Park after this many tokens.
    max_tokens: int | None
    # Another model of the server's provider, or `script/demo`.
    model: str | None
    # Work in this sandbox.
    sandbox: str | None
    # Replaces the system prompt.
    system: str | None
    # Go on in this thread.
    thread: str | None
    timeout: Time | None
    # An isolated, built-in lane that sees no more than the server's own, such as `rust:process`.
    worker: str | None
    # Work in this folder, which must lie directly in the server's workspace root.
    workspace: str | None

Operation = Literal["list_runs", "start_run", "show_run", "list_approvals", "decide_call", "cancel_run", "diff_run", "stream_events", "export_run", "steer_run", "complete_call", "claim_call", "resume_run", "list_sandboxes", "create_sandbox", "show_sandbox", "stop_sandbox", "run_command", "read_file", "write_file"]

ROUTES: dict[Operation, tuple[str, str]] = {
    "list_runs": ("GET", "/v1/runs"),
    "start_run": ("POST", "/v1/runs"),
    "show_run": ("GET", "/v1/runs/{run}"),
    "list_approvals": ("GET", "/v1/runs/{run}/approvals"),
    "decide_call": ("POST", "/v1/runs/{run}/approvals/{call}"),
    "cancel_run": ("POST", "/v1/runs/{run}/cancel"),
    "diff_run": ("GET", "/v1/runs/{run}/diff"),
    "stream_events": ("GET", "/v1/runs/{run}/events"),
    "export_run": ("GET", "/v1/runs/{run}/export"),
    "steer_run": ("POST", "/v1/runs/{run}/input"),
    "complete_call": ("POST", "/v1/runs/{run}/results/{call}"),
    "claim_call": ("POST", "/v1/runs/{run}/results/{call}/claim"),
    "resume_run": ("POST", "/v1/runs/{run}/resume"),
    "list_sandboxes": ("GET", "/v1/sandboxes"),
    "create_sandbox": ("POST", "/v1/sandboxes"),
    "show_sandbox": ("GET", "/v1/sandboxes/{sandbox}"),
    "stop_sandbox": ("DELETE", "/v1/sandboxes/{sandbox}"),
    "run_command": ("POST", "/v1/sandboxes/{sandbox}/exec"),
    "read_file": ("GET", "/v1/sandboxes/{sandbox}/files/{path}"),
    "write_file": ("PUT", "/v1/sandboxes/{sandbox}/files/{path}"),
}
