// The API's types and routes. sdk/generate.py writes this file from the OpenAPI document.
// biome-ignore-all format: generated

/** A call that waits for a decision, or for its result from the caller. */
export interface PendingCall {
  /** Exactly what it would run with. */
  arguments: Record<string, unknown>;
  call: string;
  /** What is asked: whether the call may run, whether it may run again although it may have had its effect, or its result. */
  kind: "approval" | "unknown_outcome" | "result";
  tool: string;
}

export interface Approval extends PendingCall {
  /** The change that a `write` or an `edit` would make now, unless its sandbox is out of reach. */
  diff: string | null;
}

export interface Approvals {
  /** In the model's order. */
  approvals: Array<Approval>;
}

/** Any bytes. */
export type Binary = string;

/** `true` if the call failed, or a message that says why. */
export type CallError = boolean | string;

export interface CallResult {
  error?: CallError | null | undefined;
  /** What the model is shown: text as it is, and any other value as JSON. */
  output?: unknown | undefined;
}

export interface Claim {
  /** Send this again to renew the claim. */
  claim: string;
  /** When it expires, in milliseconds since the Unix epoch. */
  expires_ms: number;
}

/** A length of time: seconds, or text such as `10m`. */
export type Time = number | string;

/** A program to run. Its `timeout` is two minutes unless set, and an hour at most. */
export interface Command {
  /** The program and its arguments. No shell reads them. */
  command: Array<string>;
  /** Variables for this command. */
  env?: Record<string, string> | undefined;
  stdin?: string | undefined;
  timeout?: Time | null | undefined;
}

/** A person's answer about a call. */
export interface DecidedCall {
  by: string;
  call: string;
  /** Whether the call runs. */
  decision: "approve" | "deny";
  reason: string | null;
}

/** One file of a patch. */
export interface FileStat {
  /** Whether it is in git's binary form, which counts no lines. */
  binary: boolean;
  /** What became of a file. */
  change: "added" | "modified" | "deleted";
  /** The lines that it has lost. */
  deletions: number;
  /** The lines that it has gained. */
  insertions: number;
  /** Its path in the workspace. */
  path: string;
}

/** What a run has changed so far. */
export interface Diff {
  /** The patch's files, in its order. */
  files: Array<FileStat>;
  /** What its reader should know, such as that some changes were not captured. */
  notes: Array<string>;
  /** What `turnhost diff` prints, and `git apply` takes. */
  patch: string;
}

/** What an entry is. `other` is a socket, a FIFO or a device. */
export type EntryKind = "file" | "folder" | "link" | "other";

export interface Executed {
  /** Null if the command ran out of time and was ended. */
  exit_code: number | null;
  stderr: string;
  /** Its first MiB, with U+FFFD for bytes that are not UTF-8. */
  stdout: string;
  /** Whether either stream had more. */
  truncated: boolean;
}

/** One entry of a folder. */
export interface FolderEntry {
  /** Its size, if it is a file. */
  bytes: number | null;
  kind: EntryKind;
  /** With U+FFFD for bytes that are not UTF-8. */
  name: string;
}

export interface Folder {
  /** In the order of their names. Those that may not be read are left out. */
  entries: Array<FolderEntry>;
}

export interface Health {
  /** `ok`, `draining` or `store_unavailable`. */
  status: string;
}

export interface Input {
  text: string;
}

export interface NewClaim {
  /** The claim's name, which renews it. One of the client's own, new for each attempt at the call, also makes this request safe to repeat. By default the server makes one. */
  claim?: string | null | undefined;
  timeout?: Time | null | undefined;
}

/** A tool that the caller runs. */
export interface Tool {
  /** What it does, for the model. */
  description?: string | undefined;
  /** Up to 64 letters, digits, `_` and `-`. It cannot be the name of one of the host's tools. */
  name: string;
  /** Whether running a call twice does no harm. */
  replay_safe?: boolean | undefined;
  /** The JSON Schema of its arguments, which are an object. */
  schema: Record<string, unknown>;
}

/** A turn to start. It can tighten the operator's settings, and cannot loosen them. */
export interface NewRun {
  /** Tools whose calls wait for approval. */
  ask?: Array<string> | undefined;
  /** Credentials that the run needs. It is refused unless the profile grants them. */
  credentials?: Array<string> | undefined;
  /** Tools to keep from the model. */
  deny?: Array<string> | undefined;
  /** A driver that the operator lists. */
  driver?: string | null | undefined;
  /** Variables for the run's commands. */
  env?: Record<string, string> | undefined;
  /** Begin a new thread with these messages, such as `{"role": "user", "text": "Hello"}`. */
  history?: Array<Record<string, unknown>> | undefined;
  /** The image of such a driver. */
  image?: string | null | undefined;
  /** PNG, JPEG, GIF or WebP files in base64, shown after the prompt. */
  images?: Array<string> | undefined;
  /** Keep the lane, rules, limits, variables and labels of that thread's last turn, as far as a request could ask for them. */
  inherit?: boolean | undefined;
  /** Up to 32 labels, which find the run and reach its tools. A key has at most 64 bytes and no `=`, and a value 256. */
  labels?: Record<string, string> | undefined;
  /** Park after this cost in US dollars. */
  max_cost?: number | null | undefined;
  /** Park after this many model replies. */
  max_steps?: number | null | undefined;
  /** Park after this many tokens. */
  max_tokens?: number | null | undefined;
  /** Another model of the server's provider, or `script/demo`. */
  model?: string | null | undefined;
  /** A JSON Schema that the answer must fit. The run then has `output`, or fails with `invalid_output`. */
  output_schema?: Record<string, unknown> | null | undefined;
  /** The task. */
  prompt: string;
  /** Work in this sandbox. */
  sandbox?: string | null | undefined;
  /** Replaces the system prompt. */
  system?: string | null | undefined;
  /** Go on in this thread. */
  thread?: string | null | undefined;
  timeout?: Time | null | undefined;
  /** The caller's own tools. A call to one parks the run until it is given its result. */
  tools?: Array<Tool> | undefined;
  /** An isolated, built-in lane that sees no more than the server's own, such as `rust:process`. */
  worker?: string | null | undefined;
  /** Work in this folder, which must lie directly in the server's workspace root. */
  workspace?: string | null | undefined;
}

export interface NewSandbox {
  /** A driver that the operator lists. */
  driver?: string | null | undefined;
  /** Variables for every use. */
  env?: Record<string, string> | undefined;
  /** The image of such a driver. */
  image?: string | null | undefined;
  /** A folder directly in the server's workspace root. Without one, the profile chooses. */
  workspace?: string | null | undefined;
}

/** Something that the caller can do about an error. */
export interface Remedy {
  /** `set_option`, `resume`, `steer`, `cancel`, `show`, `follow`, `next_turn`, `list_runs`, `list_sandboxes` or `install_worker`. Later versions may add actions. */
  action: string;
  lane?: string | undefined;
  /** For `set_option`: the field of the request. */
  name?: string | undefined;
  run?: string | undefined;
  thread?: string | undefined;
}

/** Why a request was refused, or failed. */
export interface Problem {
  /** What went wrong, for a program. Later versions may add codes. */
  code: "invalid_input" | "invalid_settings" | "limit_exceeded" | "unauthorized" | "forbidden" | "not_found" | "ambiguous_id" | "conflict" | "thread_busy" | "run_held" | "queue_full" | "run_finished" | "sandbox_unavailable" | "sandbox_busy" | "tool_unavailable" | "worker_unavailable" | "worker_failed" | "false_claim" | "provider_auth" | "provider_quota" | "provider_refused" | "provider_unavailable" | "context_overflow" | "empty_reply" | "budget_spent" | "no_progress" | "store_unavailable" | "store_damaged" | "format_too_new" | "lease_lost" | "receipt_invalid" | "output_failed" | "internal" | "invalid_output";
  /** The cause and the remedy, for a person. Its wording may change. */
  detail: string;
  /** What the caller can do about it, for a program. */
  remedies?: Array<Remedy> | undefined;
  /** The HTTP status. */
  status: number;
  /** The phrase of the HTTP status. */
  title: string;
}

/** How to go on. Each limit is on the whole run, and none can exceed the operator's ceiling. */
export interface Resumption {
  max_cost?: number | null | undefined;
  max_steps?: number | null | undefined;
  max_tokens?: number | null | undefined;
  timeout?: Time | null | undefined;
  /** Go on from the transcript in this lane. */
  worker?: string | null | undefined;
}

/** Why a run failed, or the detail of why it is parked. */
export interface RunError {
  /** What went wrong, for a program. Later versions may add codes. */
  code: "invalid_input" | "invalid_settings" | "limit_exceeded" | "unauthorized" | "forbidden" | "not_found" | "ambiguous_id" | "conflict" | "thread_busy" | "run_held" | "queue_full" | "run_finished" | "sandbox_unavailable" | "sandbox_busy" | "tool_unavailable" | "worker_unavailable" | "worker_failed" | "false_claim" | "provider_auth" | "provider_quota" | "provider_refused" | "provider_unavailable" | "context_overflow" | "empty_reply" | "budget_spent" | "no_progress" | "store_unavailable" | "store_damaged" | "format_too_new" | "lease_lost" | "receipt_invalid" | "output_failed" | "internal" | "invalid_output";
  message: string;
  remedies?: Array<Remedy> | undefined;
}

/** What model calls consumed. What is not known is null, never zero. */
export interface Usage {
  cached_tokens: number | null;
  cost_usd: number | null;
  /** Includes the cached tokens. */
  input_tokens: number | null;
  output_tokens: number | null;
}

/** What a run works with, and where it stands. */
export interface Run {
  /** Only for an agent program: what its run lacks, `no_call_approvals` and `no_mid_turn_recovery`. */
  caveats?: Array<string> | undefined;
  /** When it started, in milliseconds since the Unix epoch. */
  created_ms: number;
  /** The names of its credentials. */
  credentials: Array<string>;
  /** The decisions that it has yet to take up. Each then becomes an `approval.decided` event. */
  decided: Array<DecidedCall>;
  /** Such as `local` or `podman`. */
  driver: string;
  /** The names of the variables that were set for its commands. */
  env: Array<string>;
  error: RunError | null;
  /** How many files it had changed when it stopped. It is absent if there are none. */
  files_changed?: number | undefined;
  /** What else the worker may do: any of `prompts`, `tools` and `calls`. */
  grants: Array<string>;
  /** The hosts that its tools may reach. */
  hosts: Array<string>;
  image: string | null;
  /** Whether it is running and has no live host, so that it waits for one. */
  interrupted: boolean;
  /** Where the worker runs. */
  isolation: "wasm" | "process" | "none" | "container" | "sandbox";
  /** Its caller's labels. A fork also has `forked_from` and `forked_at`. */
  labels: Record<string, string>;
  /** `PROVIDER/MODEL`. */
  model: string;
  /** Whether turnhost keeps commands from all of the network but the allowed hosts. */
  network_confined: boolean;
  /** The models that it may call beside the run's. */
  other_models: Array<string>;
  /** That answer as checked JSON, if the run has an output schema. */
  output?: unknown | undefined;
  /** The calls that wait for a decision or a result, in the model's order. */
  pending: Array<PendingCall>;
  profile: string;
  /** Why the run is parked. */
  reason: "approval" | "unknown_outcome" | "budget" | "provider" | "no_progress" | "sandbox" | "tool_result" | null;
  /** The model's answer, once the run has completed. */
  reply: string | null;
  /** Present if the loop wrote `reply` in the model's place. */
  reply_by_loop?: boolean | null | undefined;
  run: string;
  sandbox: string;
  /** How strongly tools are confined. */
  sandbox_level: "full" | "reduced" | "none" | "container" | "external";
  /** Whether the model plays back a script. */
  scripted: boolean;
  /** The limits, such as `max_memory_mib`, that a container's engine was given and does not enforce. */
  soft_limits: Array<string>;
  /** Where a run stands. */
  status: "queued" | "running" | "parked" | "completed" | "failed" | "cancelled";
  /** The model calls that it has completed. */
  steps: number;
  thread: string;
  /** The start of its prompt. */
  title: string | null;
  /** For an undo, which calls no model: the run whose changes it puts back. */
  undoes?: string | undefined;
  /** When its status last changed. */
  updated_ms: number;
  usage: Usage;
  /** What the worker may learn. */
  visibility: "blind" | "resolved";
  /** `pi`, `rust`, `lean`, or the path of a manifest. */
  worker: string;
  workspace: string;
}

export interface RunPage {
  /** The `before` of the next page, if there may be one. */
  next: string | null;
  runs: Array<Run>;
}

/** A workspace with its variables and its confinement. */
export interface Sandbox {
  /** When it was made, in milliseconds since the Unix epoch. */
  created_ms: number;
  /** Such as `local` or `podman`. */
  driver: string;
  /** The names of its variables. */
  env: Array<string>;
  /** The unfinished run that holds it. */
  held_by: string | null;
  image: string | null;
  /** The kind of its driver. */
  kind: string;
  /** Whether turnhost made that folder, and so deletes it with the sandbox. */
  owns_workspace: boolean;
  sandbox: string;
  /** When it was last used. */
  used_ms: number;
  workspace: string;
}

export interface SandboxPage {
  /** The `before` of the next page, if there is one. */
  next: string | null;
  sandboxes: Array<Sandbox>;
}

export interface Verdict {
  /** Who decided. The journal has it as `http:NAME`, since the server cannot check it. */
  by?: string | null | undefined;
  /** Whether the call runs. */
  decision: "approve" | "deny";
  /** The `kind` of the question that this answers. Without it, a repeat after a crash may approve a second run of the call. */
  kind?: "approval" | "unknown_outcome" | "result" | null | undefined;
  /** The model is told the reason for a denial. */
  reason?: string | null | undefined;
}

export interface Written {
  /** The size of the file. */
  bytes: number;
  /** As it was given. */
  path: string;
}

/** A turn to start. It can tighten the operator's settings, and cannot loosen them. */
export interface TurnOptions {
  /** Tools whose calls wait for approval. */
  ask?: Array<string> | undefined;
  /** Credentials that the run needs. It is refused unless the profile grants them. */
  credentials?: Array<string> | undefined;
  /** Tools to keep from the model. */
  deny?: Array<string> | undefined;
  /** A driver that the operator lists. */
  driver?: string | null | undefined;
  /** Variables for the run's commands. */
  env?: Record<string, string> | undefined;
  /** Begin a new thread with these messages, such as `{"role": "user", "text": "Hello"}`. */
  history?: Array<Record<string, unknown>> | undefined;
  /** The image of such a driver. */
  image?: string | null | undefined;
  /** PNG, JPEG, GIF or WebP files in base64, shown after the prompt. */
  images?: Array<string> | undefined;
  /** Keep the lane, rules, limits, variables and labels of that thread's last turn, as far as a request could ask for them. */
  inherit?: boolean | undefined;
  /** Up to 32 labels, which find the run and reach its tools. A key has at most 64 bytes and no `=`, and a value 256. */
  labels?: Record<string, string> | undefined;
  /** Park after this cost in US dollars. */
  max_cost?: number | null | undefined;
  /** Park after this many model replies. */
  max_steps?: number | null | undefined;
  /** Park after this many tokens. */
  max_tokens?: number | null | undefined;
  /** Another model of the server's provider, or `script/demo`. */
  model?: string | null | undefined;
  /** Work in this sandbox. */
  sandbox?: string | null | undefined;
  /** Replaces the system prompt. */
  system?: string | null | undefined;
  /** Go on in this thread. */
  thread?: string | null | undefined;
  timeout?: Time | null | undefined;
  /** An isolated, built-in lane that sees no more than the server's own, such as `rust:process`. */
  worker?: string | null | undefined;
  /** Work in this folder, which must lie directly in the server's workspace root. */
  workspace?: string | null | undefined;
}

export interface Operations {
  list_runs: {
    parameters: {
      /** Only runs whose prompt has all of these words, in any order and letter case. */
      q?: string | undefined;
      /** Where a run stands. */
      status?: "queued" | "running" | "parked" | "completed" | "failed" | "cancelled" | undefined;
      /** Why a run is parked. */
      reason?: "approval" | "unknown_outcome" | "budget" | "provider" | "no_progress" | "sandbox" | "tool_result" | undefined;
      /** Only the runs of this thread. */
      thread?: string | undefined;
      /** Only the run that was started with this `Idempotency-Key`. */
      key?: string | undefined;
      /** Only runs with this label, written as `KEY=VALUE`. It repeats. */
      label?: Array<string> | undefined;
      /** The `next` of the previous page. */
      before?: string | undefined;
      limit?: number | undefined;
    };
    body: never;
    response: RunPage;
  };
  start_run: {
    parameters: Record<string, never>;
    body: NewRun;
    response: Run;
  };
  show_run: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: never;
    response: Run;
  };
  list_approvals: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: never;
    response: Approvals;
  };
  decide_call: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
      /** The call's id, or a unique prefix */
      call: string;
    };
    body: Verdict;
    response: Run;
  };
  cancel_run: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: never;
    response: Run;
  };
  diff_run: {
    parameters: {
      /** Only what this step changed. */
      step?: number | undefined;
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: never;
    response: Diff;
  };
  stream_events: {
    parameters: {
      /** Only events whose `seq` is above this. */
      after?: number | undefined;
      /** With `false`, the stream ends at the last event that is stored now. */
      follow?: boolean | undefined;
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: never;
    response: never;
  };
  export_run: {
    parameters: {
      format: string;
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: never;
    response: unknown;
  };
  steer_run: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: Input;
    response: Run;
  };
  complete_call: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
      /** The call's id, or a unique prefix */
      call: string;
    };
    body: CallResult;
    response: Run;
  };
  claim_call: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
      /** The call's id, or a unique prefix */
      call: string;
    };
    body: NewClaim | null;
    response: Claim;
  };
  resume_run: {
    parameters: {
      /** The run's id, or a unique prefix */
      run: string;
    };
    body: Resumption | null;
    response: Run;
  };
  list_sandboxes: {
    parameters: {
      /** The `next` of the previous page. */
      before?: string | undefined;
      limit?: number | undefined;
    };
    body: never;
    response: SandboxPage;
  };
  create_sandbox: {
    parameters: Record<string, never>;
    body: NewSandbox | null;
    response: Sandbox;
  };
  show_sandbox: {
    parameters: {
      /** The sandbox's id, or a unique prefix */
      sandbox: string;
    };
    body: never;
    response: Sandbox;
  };
  stop_sandbox: {
    parameters: {
      /** The sandbox's id, or a unique prefix */
      sandbox: string;
    };
    body: never;
    response: never;
  };
  run_command: {
    parameters: {
      /** The sandbox's id, or a unique prefix */
      sandbox: string;
    };
    body: Command;
    response: Executed;
  };
  read_file: {
    parameters: {
      /** The sandbox's id, or a unique prefix */
      sandbox: string;
      /** A path relative to the workspace. Its slashes may be written as they are */
      path: string;
    };
    body: never;
    response: Folder;
  };
  write_file: {
    parameters: {
      /** The sandbox's id, or a unique prefix */
      sandbox: string;
      /** A path relative to the workspace. Its slashes may be written as they are */
      path: string;
    };
    body: never;
    response: Written;
  };
}

export const ROUTES = {
  list_runs: ["GET", "/v1/runs"],
  start_run: ["POST", "/v1/runs"],
  show_run: ["GET", "/v1/runs/{run}"],
  list_approvals: ["GET", "/v1/runs/{run}/approvals"],
  decide_call: ["POST", "/v1/runs/{run}/approvals/{call}"],
  cancel_run: ["POST", "/v1/runs/{run}/cancel"],
  diff_run: ["GET", "/v1/runs/{run}/diff"],
  stream_events: ["GET", "/v1/runs/{run}/events"],
  export_run: ["GET", "/v1/runs/{run}/export"],
  steer_run: ["POST", "/v1/runs/{run}/input"],
  complete_call: ["POST", "/v1/runs/{run}/results/{call}"],
  claim_call: ["POST", "/v1/runs/{run}/results/{call}/claim"],
  resume_run: ["POST", "/v1/runs/{run}/resume"],
  list_sandboxes: ["GET", "/v1/sandboxes"],
  create_sandbox: ["POST", "/v1/sandboxes"],
  show_sandbox: ["GET", "/v1/sandboxes/{sandbox}"],
  stop_sandbox: ["DELETE", "/v1/sandboxes/{sandbox}"],
  run_command: ["POST", "/v1/sandboxes/{sandbox}/exec"],
  read_file: ["GET", "/v1/sandboxes/{sandbox}/files/{path}"],
  write_file: ["PUT", "/v1/sandboxes/{sandbox}/files/{path}"],
} as const;
