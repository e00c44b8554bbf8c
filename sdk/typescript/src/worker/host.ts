// What a loop can ask of the host, keyed so that running the loop again from the top repeats nothing.

import { type Connection, ContextOverflow } from "./connection.ts";
import { type AssistantMessage, fromWire, type Message, type ToolResult, toWire } from "./messages.ts";
import type { Call, Content, Description, Meta, Start, Stop, ToolDefinition, Usage } from "./wire.ts";

const RENAMED_PREFIX = "own_";
/** These names stay the host's even if a rule takes the tool away. */
const BUILT_IN_TOOLS = ["edit", "http", "read", "search", "shell", "write"];
const CUT_OFF = "The call did not run: your reply was cut off. Send it again, in smaller pieces.";
const MALFORMED =
  "The call did not run: the arguments of a call in your reply were no JSON object. Send them again.";
/** What a frame has beside a request's fields. */
const FRAMING_BYTES = 64;

/** One whole request to a model. */
export interface ModelRequest {
  messages: Message[];
  /** One of `Host.models`. By default, the run's. */
  model?: string | undefined;
  /** By default, the host's. */
  system?: string | undefined;
  /** Whether the project's instructions and the notes on the sandbox follow `system`. By default they do. */
  briefing?: boolean | undefined;
  /** The names of the host's tools to offer. By default, all. */
  hostTools?: string[] | undefined;
  /** Tools whose calls the loop answers itself. One with the name of a host's tool is offered as `own_NAME`. */
  ownTools?: ToolDefinition[] | undefined;
  settings?: Settings | undefined;
}

/** `docs/grants.md` says what each does. */
export interface Settings {
  tool_choice?: "auto" | "none" | "required" | { tool: string } | undefined;
  parallel_tool_calls?: boolean | undefined;
  output_schema?: { name: string; schema: object; strict: boolean } | undefined;
  temperature?: number | undefined;
  top_p?: number | undefined;
  stop?: string[] | undefined;
  max_output_tokens?: number | undefined;
}

/** The model's reply. Put it into later requests unchanged, and it keeps its signed reasoning. */
export interface Reply extends AssistantMessage {
  calls: Call[];
  reasoning: string;
  usage: Usage;
  stop: Stop;
}

/**
 * The host, as a loop sees it.
 *
 * After a park or a crash the loop runs again from the top, and the host answers from its journal. A request is
 * known by its position, so the loop must ask in the same order when it gets the same answers. Requests are made
 * one at a time, which keeps that true of a loop that does several things at once.
 */
export class Host {
  /** The host's tools. */
  readonly tools: readonly ToolDefinition[];
  /** The run's model. */
  readonly model: string;
  /** The other models that the manifest lists. */
  readonly models: readonly string[];
  /** The model's window, in tokens. */
  readonly contextTokens: number;
  readonly #connection: Connection;
  readonly #limits: Start["limits"];
  /** The keys that an earlier worker used, and this one has not reached yet. */
  readonly #ahead: Set<string>;
  readonly #counts = { generate: 0, call: 0, receive: 0 };
  /** The calls to tools that were offered under another name, as the model made them. */
  readonly #renamedCalls = new Map<string, Call>();
  #queue: Promise<unknown> = Promise.resolve();

  /** Joins the run wherever it stands, and gives the conversation from before the loop first began. */
  static async join(connection: Connection, start: Start): Promise<[Host, Message[]]> {
    const context = [...start.context];
    while (context.length < start.context_total) {
      context.push(...(await connection.ask("history", { scope: "context", from: context.length })).messages);
    }
    if (start.open_calls.length > 0) {
      context.push(...(await connection.ask("tools", { calls: start.open_calls })).results);
    }
    const description = await connection.ask("describe", {});
    const host = new Host(connection, start, description);
    return [host, await host.#read(context.slice(0, description.opening))];
  }

  private constructor(connection: Connection, { limits }: Start, description: Description) {
    this.tools = description.tools;
    this.model = description.model;
    this.models = description.models;
    this.contextTokens = limits.context_tokens;
    this.#connection = connection;
    this.#limits = limits;
    this.#ahead = new Set(description.keys.filter((key) => /^(generate|receive)\//.test(key)));
  }

  /**
   * Calls a model. It rejects with `ContextOverflow` if the request does not fit. If a call to one of `ownTools` is
   * cut off or malformed, the model is told so and asked again.
   */
  generate(request: ModelRequest): Promise<Reply> {
    return this.#inTurn(async () => {
      for (let { messages } = request; ; ) {
        const [reply, isUsable] = await this.#generate({ ...request, messages });
        if (isUsable) return reply;
        const text = reply.stop === "calls" ? MALFORMED : CUT_OFF;
        const results = reply.calls.map(({ call }) => ({ role: "tool" as const, call, text, failed: true }));
        messages = [...messages, reply, ...results];
      }
    });
  }

  /** Has the host run these calls to its tools, all from one reply, and gives their results in the model's order. */
  settle(calls: string[]): Promise<ToolResult[]> {
    return this.#inTurn(() => this.#settle(calls));
  }

  /** Has the host run a call that no model made. It needs the grant `calls`. */
  call(tool: string, args: object): Promise<ToolResult> {
    return this.#inTurn(async () => {
      const key = this.#nextKey("call");
      const { message } = await this.#connection.ask("call", { key, tool, arguments: JSON.stringify(args) });
      const [result] = (await this.#settle(message.calls.map(({ call }) => call))) as [ToolResult];
      return result;
    });
  }

  /** Takes steering from the user, and notes from the host. Call it before each step, and pass them to the model. */
  receive(): Promise<Message[]> {
    return this.#inTurn(async () => {
      const key = this.#nextKey("receive");
      const isStored = this.#ahead.delete(key);
      // New input must wait for a new step: the model would never see it in one that is answered from the journal.
      if (!isStored && (this.#ahead.size > 0 || this.#connection.unread === 0)) return [];
      const { messages } = await this.#connection.ask("receive", { key });
      if (!isStored && messages.length > 0) this.#connection.unread = 0;
      return this.#read(messages);
    });
  }

  /** What the run has consumed. Unlike the other answers, it differs when the loop runs again. */
  usage(): Promise<Usage> {
    return this.#inTurn(async () => (await this.#connection.ask("usage", {})).total);
  }

  /** Also says whether all calls to the loop's tools are usable. A malformed one has `{}`, which a framework would run. */
  async #generate(request: ModelRequest): Promise<[Reply, boolean]> {
    const key = this.#nextKey("generate");
    const isStored = this.#ahead.delete(key);
    // A refusal is not stored. Were this request to succeed now, every later key would name another request.
    if (!isStored && this.#ahead.size > 0) throw new ContextOverflow();
    const { hostTools, ownTools = [] } = request;
    const settings = JSON.stringify(this.#settingsOf(request));
    const fields = {
      key,
      model: request.model ?? null,
      system: request.system?.toWellFormed() ?? null,
      briefing: request.briefing ?? true,
      // The host does not read them again, and a long run would send the square of its length.
      messages: isStored ? [] : request.messages.map((message) => toWire(message, this.#renamedCalls)),
      host_tools: hostTools && hostTools.length < this.tools.length ? hostTools : null,
      own_tools: ownTools.map((tool) => ({ ...tool, name: this.#offeredName(tool.name) })),
      settings: settings === "{}" ? null : settings,
    };
    if (isLongerThan(JSON.stringify(fields), this.#limits.frame_bytes - FRAMING_BYTES))
      throw new ContextOverflow();
    const { message, usage, stop, malformed } = await this.#connection.ask("generate", fields);
    const [content] = (await this.#resolve([message])) as [Content];
    let isUsable = true;
    const calls = content.calls.map((call) => {
      const own = ownTools.find(({ name }) => this.#offeredName(name) === call.tool);
      if (own && own.name !== call.tool) this.#renamedCalls.set(call.call, call);
      if (own && malformed.includes(call.call)) isUsable = false;
      return { ...call, tool: own?.name ?? call.tool };
    });
    return [
      { role: "assistant", text: content.text, calls, reasoning: content.reasoning, usage, stop },
      isUsable,
    ];
  }

  #inTurn<T>(work: () => Promise<T>): Promise<T> {
    const result = this.#queue.then(work);
    this.#queue = result.catch(() => {});
    return result;
  }

  #nextKey(kind: "generate" | "call" | "receive"): string {
    return `${kind}/${this.#counts[kind]++}`;
  }

  /** The host refuses another tool under the name of one of its own. */
  #offeredName(ownName: string): string {
    const isTaken = BUILT_IN_TOOLS.includes(ownName) || this.tools.some(({ name }) => name === ownName);
    return isTaken ? RENAMED_PREFIX + ownName : ownName;
  }

  #settingsOf({ settings = {}, ownTools = [] }: ModelRequest): Settings {
    const choice = settings.tool_choice;
    const chosen = typeof choice === "object" && ownTools.find(({ name }) => name === choice.tool);
    return chosen ? { ...settings, tool_choice: { tool: this.#offeredName(chosen.name) } } : settings;
  }

  async #settle(calls: string[]): Promise<ToolResult[]> {
    if (calls.length === 0) return [];
    const { results } = await this.#connection.ask("tools", { calls });
    return (await this.#read(results)) as ToolResult[];
  }

  async #read(metas: Meta[]): Promise<Message[]> {
    const contents = await this.#resolve(metas);
    return metas.map((meta, index) => fromWire(meta, contents[index] as Content));
  }

  async #resolve(metas: Meta[]): Promise<Content[]> {
    const contents: Content[] = [];
    while (contents.length < metas.length) {
      let bytes = 0;
      const messages = metas
        .slice(contents.length, contents.length + this.#limits.resolve_references)
        .filter((meta, index) => {
          bytes += meta.bytes;
          return index === 0 || bytes <= this.#limits.resolve_bytes;
        })
        .map(({ reference, role }) => ({ reference, role }));
      contents.push(...(await this.#connection.ask("resolve", { messages })).messages);
    }
    return contents;
  }
}

/** Whether `text` may have more than this many bytes in UTF-8, where a code unit beyond ASCII has at most three. */
function isLongerThan(text: string, bytes: number): boolean {
  if (3 * text.length <= bytes) return false;
  return text.length + 2 * text.replace(/[ -~]+/g, "").length > bytes;
}
