// The client of `turnhost serve`.
/// <reference lib="esnext.disposable" preserve="true" />

import type * as api from "./api.ts";
import { Connection, decode } from "./connection.ts";
import { TurnhostError } from "./error.ts";
import { type Event, follow } from "./events.ts";
import type { LocalOptions, LocalServer } from "./local.ts";
import { CONFLICT, type Handlers, Session } from "./session.ts";
import { definitionOf, jsonSchemaOf, parse, resultText, type Schema, type Tool } from "./tools.ts";

const PAGE_ITEMS_MAX = 200;
const KEY = /^[!-~]([ -~]*[!-~])?$/;
/** Nothing restarts a private server, but it may close a connection or be busy like any other. */
const LOCAL_RETRY_SECONDS = 5;

export interface ClientOptions {
  /** For how many seconds a request is tried again while the server is away. By default 60. */
  retryFor?: number;
  /** How many seconds a claim on a call lasts. It is renewed while the tool runs. By default 30. */
  claimTimeout?: number;
}

/** Text, or bytes. Node's `openAsBlob` gives a `Blob` that is streamed from disk. */
export type Content = string | Uint8Array | Blob;

export interface StartOptions<T = unknown> extends api.TurnOptions {
  tools?: Tool[] | undefined;
  /** The schema that the answer must fit. */
  output?: Schema<T> | undefined;
  /** Files to put in the workspace first, by their paths there. */
  files?: Record<string, Content> | undefined;
  /** The same key gives the same run, and uploads nothing again. */
  key?: string | undefined;
}

export interface AttachOptions<T = unknown> extends Handlers {
  output?: Schema<T> | undefined;
}

export interface RunOptions<T = unknown> extends StartOptions<T>, AttachOptions<T> {}

/** A run that is over or parked. `output` is set if it completed and was asked for one. */
export interface Result<T = unknown> extends api.Run {
  output?: T | undefined;
}

export interface RunFilters
  extends Omit<api.Operations["list_runs"]["parameters"], "label" | "before" | "limit"> {
  labels?: Record<string, string> | undefined;
  /** At most this many in all. */
  limit?: number | undefined;
}

/** A run, or its id. */
type RunId = string | { run: string };

export class Client {
  readonly #connection: Connection;
  readonly #claimMs: number;
  #server: LocalServer | undefined;

  /** `url` and `token` are `TURNHOST_URL` and `TURNHOST_TOKEN` by default. */
  constructor(url?: string, token?: string, { retryFor = 60, claimTimeout = 30 }: ClientOptions = {}) {
    this.#connection = new Connection(url, token, retryFor * 1000);
    this.#claimMs = claimTimeout * 1000;
  }

  /** Starts a private server, which stops when the client is closed or this program ends. */
  static async local(options: LocalOptions = {}): Promise<Client> {
    const server = await (await import("./local.ts")).startServer(options);
    const client = new Client(server.url, server.token, { retryFor: LOCAL_RETRY_SECONDS });
    client.#server = server;
    return client;
  }

  get url(): string {
    return this.#connection.url;
  }

  /** Stops a private server. Its runs stay in the store. */
  async close(): Promise<void> {
    await this.#server?.stop();
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }

  /** Starts a turn as `start` does, and sees it to its end as `attach` does. */
  async run<T = unknown>(prompt: string, options: RunOptions<T> = {}): Promise<Result<T>> {
    const { approve, onEvent, wait, signal, ...turn } = options;
    signal?.throwIfAborted();
    const { tools, output } = turn;
    return this.attach(await this.start(prompt, turn), { tools, output, approve, onEvent, wait, signal });
  }

  /** Starts a turn, and returns once it is stored. With `thread`, it inherits the last turn's rules by default. */
  async start(prompt: string, options: StartOptions = {}): Promise<api.Run> {
    const { tools, output, files = {}, key, ...turn } = options;
    if (key !== undefined && !KEY.test(key)) {
      const message = `the key ${JSON.stringify(key)} cannot be a header; use printable ASCII, with no space at either end`;
      throw new TurnhostError("invalid_input", message);
    }
    const body: api.NewRun = {
      ...turn,
      prompt,
      inherit: turn.inherit ?? Boolean(turn.thread),
      tools: tools?.map(definitionOf),
      output_schema: output && jsonSchemaOf(output),
    };
    // A key of our own makes the request safe to repeat.
    const headers = { "idempotency-key": key ?? crypto.randomUUID() };
    const post = (body: api.NewRun) => this.#connection.json("start_run", { body, headers });
    if (Object.keys(files).length === 0) return post(body);

    const findEarlier = async () => (key === undefined ? undefined : this.#latest({ key }));
    const earlier = await findEarlier();
    const { workspace, driver, image, ...rest } = body;
    const thread = workspace ? undefined : body.thread;
    const existing = body.sandbox ?? (thread ? (await this.#latest({ thread }))?.sandbox : undefined);
    if (existing) {
      if (!earlier) await this.#uploadAll(existing, files);
      return post(body);
    }
    if (earlier) return post({ ...rest, sandbox: earlier.sandbox });
    const { sandbox } = await this.createSandbox({ workspace, driver, image });
    try {
      await this.#uploadAll(sandbox, files);
      return await post({ ...rest, sandbox });
    } catch (error) {
      // With no answer, the run may have started in the sandbox all the same.
      const status = error instanceof TurnhostError ? error.status : undefined;
      if (status !== undefined && status < 500) await this.stopSandbox(sandbox).catch(() => {});
      // Another program may have used the key meanwhile, with a sandbox of its own.
      const first = status === CONFLICT ? await findEarlier() : undefined;
      if (first) return post({ ...rest, sandbox: first.sandbox });
      throw error;
    }
  }

  /**
   * Follows a run from its first event, runs its calls to `tools`, and asks `approve` about approvals.
   *
   * It returns once the run is over, or is parked for anything else. A run that failed is a result too.
   */
  async attach<T = unknown>(run: RunId, options: AttachOptions<T> = {}): Promise<Result<T>> {
    const last = await new Session(this.#connection, this.#claimMs, options).attend(idOf(run));
    if (!options.output || last.output === undefined) return last as Result<T>;
    const output = await parse(options.output, last.output).catch((cause) => {
      const message = `the output of run ${last.run} fits its JSON Schema, and not the schema's own checks: ${cause}`;
      throw new TurnhostError("invalid_output", message, { cause });
    });
    return { ...last, output };
  }

  /** A conversation, new unless `id` names one, whose turns all have these tools and handlers. */
  thread(options: Handlers & { id?: string | undefined } = {}): Thread {
    const { id, ...handlers } = options;
    return new Thread(this, id, handlers);
  }

  /** Describes a run. */
  show(run: RunId): Promise<api.Run> {
    return this.#connection.json("show_run", { parameters: { run: idOf(run) } });
  }

  /** The runs that match every filter, newest first, a page at a time. */
  async *runs(filters: RunFilters = {}): AsyncGenerator<api.Run> {
    const { labels = {}, limit = Infinity, ...query } = filters;
    const label = Object.entries(labels).map(([name, value]) => `${name}=${value}`);
    let before: string | undefined;
    for (let left = limit; left > 0; ) {
      const parameters = { ...query, label, before, limit: Math.min(left, PAGE_ITEMS_MAX) };
      const { runs, next } = await this.#connection.json("list_runs", { parameters });
      yield* runs;
      if (next === null) return;
      before = next;
      left -= runs.length;
    }
  }

  /** A run's events behind the `seq` of `after`, until it is parked or over. It reconnects by itself. */
  events(run: RunId, options: { after?: number; signal?: AbortSignal } = {}): AsyncGenerator<Event> {
    return follow(this.#connection, idOf(run), options.after ?? 0, options.signal);
  }

  /** The calls that wait for a decision, with the diffs of those that would change a file. */
  async approvals(run: RunId): Promise<api.Approval[]> {
    return (await this.#connection.json("list_approvals", { parameters: { run: idOf(run) } })).approvals;
  }

  /** Lets a pending call run. To run one again whose outcome is unknown, give that `kind`. */
  approve(run: RunId, call: string, options: Pick<api.Verdict, "by" | "kind"> = {}): Promise<api.Run> {
    const body = { ...options, kind: options.kind ?? "approval", decision: "approve" } as const;
    return this.#connection.json("decide_call", { parameters: { run: idOf(run), call }, body });
  }

  /** Refuses a pending call. The model is told the reason. */
  deny(run: RunId, call: string, options: Omit<api.Verdict, "decision"> = {}): Promise<api.Run> {
    const body = { ...options, decision: "deny" } as const;
    return this.#connection.json("decide_call", { parameters: { run: idOf(run), call }, body });
  }

  /** Claims a call to a tool, or renews the claim that `claim` names. `attach` does this by itself. */
  claim(run: RunId, call: string, options: api.NewClaim = {}): Promise<api.Claim> {
    const body = { ...options, claim: options.claim ?? crypto.randomUUID() };
    return this.#connection.json("claim_call", { parameters: { run: idOf(run), call }, body });
  }

  /** Gives a call to a tool its result. `attach` does this by itself. */
  complete(run: RunId, call: string, output: unknown, options: { error?: boolean } = {}): Promise<api.Run> {
    const body = { ...options, output: resultText(output) };
    return this.#connection.json("complete_call", { parameters: { run: idOf(run), call }, body });
  }

  /** Adds to what the user has said. */
  steer(run: RunId, text: string): Promise<api.Run> {
    return this.#connection.json("steer_run", { parameters: { run: idOf(run) }, body: { text }, once: true });
  }

  /** Has a parked run go on, as with a higher limit. `attach` then follows it. */
  resume(run: RunId, options: api.Resumption = {}): Promise<api.Run> {
    return this.#connection.json("resume_run", { parameters: { run: idOf(run) }, body: options });
  }

  /** Ends a run. Its thread stays usable. */
  cancel(run: RunId): Promise<api.Run> {
    return this.#connection.json("cancel_run", { parameters: { run: idOf(run) } });
  }

  /** What a run, or one of its steps, changed in the workspace. */
  diff(run: RunId, options: { step?: number } = {}): Promise<api.Diff> {
    return this.#connection.json("diff_run", { parameters: { ...options, run: idOf(run) } });
  }

  /** A run's trajectory, or its signed receipt. */
  export(run: RunId, format: "atif" | "pinchbench" | "receipt" | "receipt-without-content"): Promise<string> {
    return this.#connection.text("export_run", { parameters: { run: idOf(run), format } });
  }

  /** Makes a sandbox, whose files last between runs. */
  createSandbox(options: api.NewSandbox = {}): Promise<api.Sandbox> {
    return this.#connection.json("create_sandbox", { body: options });
  }

  /** Describes a sandbox. */
  sandbox(sandbox: string): Promise<api.Sandbox> {
    return this.#connection.json("show_sandbox", { parameters: { sandbox } });
  }

  /** All sandboxes, newest first. */
  async *sandboxes(): AsyncGenerator<api.Sandbox> {
    let before: string | undefined;
    do {
      const page: api.SandboxPage = await this.#connection.json("list_sandboxes", { parameters: { before } });
      yield* page.sandboxes;
      before = page.next ?? undefined;
    } while (before);
  }

  /** Ends a sandbox's processes and removes it, with its workspace if turnhost made that. */
  async stopSandbox(sandbox: string): Promise<void> {
    await this.#connection.text("stop_sandbox", { parameters: { sandbox }, once: true });
  }

  /** Runs a program in a sandbox. */
  exec(sandbox: string, command: api.Command): Promise<api.Executed> {
    return this.#connection.json("run_command", {
      parameters: { sandbox },
      body: command,
      once: true,
      silenceMs: 0,
    });
  }

  /** Writes a file of a workspace. */
  async upload(sandbox: string, path: string, content: Content): Promise<void> {
    const blob = content instanceof Blob ? content : new Blob([content]);
    await this.#connection.text("write_file", { parameters: { sandbox, path }, content: blob, silenceMs: 0 });
  }

  /** Reads a file of a workspace into memory. */
  async download(sandbox: string, path: string): Promise<Blob> {
    const chunks = [];
    for await (const chunk of this.downloadStream(sandbox, path)) chunks.push(chunk);
    return new Blob(chunks);
  }

  /** Streams a file of a workspace. Node's `writeFile` takes this as it is. */
  async *downloadStream(sandbox: string, path: string): AsyncGenerator<Uint8Array> {
    const { headers, chunks } = await this.#connection.open("read_file", { parameters: { sandbox, path } });
    if (isFolder(headers)) {
      await decode(chunks);
      throw new TurnhostError("invalid_input", `${path} is a folder; list it, and download its files`);
    }
    yield* chunks;
  }

  /** Lists a folder of a workspace. */
  async listFiles(sandbox: string, path = ""): Promise<api.FolderEntry[]> {
    const { headers, chunks } = await this.#connection.open("read_file", { parameters: { sandbox, path } });
    if (isFolder(headers)) return (JSON.parse(await decode(chunks)) as api.Folder).entries;
    for await (const _ of chunks) break;
    throw new TurnhostError("invalid_input", `${path} is a file; download it instead`);
  }

  async #uploadAll(sandbox: string, files: Record<string, Content>): Promise<void> {
    for (const [path, content] of Object.entries(files)) await this.upload(sandbox, path, content);
  }

  async #latest(filters: RunFilters): Promise<api.Run | undefined> {
    return (await this.runs({ ...filters, limit: 1 }).next()).value;
  }
}

/** A conversation. Each turn has the history and the sandbox of the last, and inherits its rules. */
export class Thread {
  /** There is none until a new thread's first turn has started. */
  id: string | undefined;
  readonly #client: Client;
  readonly #handlers: Handlers;

  constructor(client: Client, id: string | undefined, handlers: Handlers) {
    this.id = id;
    this.#client = client;
    this.#handlers = handlers;
  }

  /** Takes the next turn, as the client's `run` does. */
  async run<T = unknown>(
    prompt: string,
    options: Omit<StartOptions<T>, "thread" | "tools"> = {},
  ): Promise<Result<T>> {
    const run = await this.#client.start(prompt, {
      ...options,
      tools: this.#handlers.tools,
      thread: this.id,
    });
    this.id = run.thread;
    return this.#client.attach(run, { ...this.#handlers, output: options.output });
  }
}

function idOf(run: RunId): string {
  return typeof run === "string" ? run : run.run;
}

function isFolder(headers: Headers): boolean {
  return headers.get("content-type")?.startsWith("application/json") ?? false;
}
