// Pi's own loop, with the host as its model and its tools.

import {
  type AgentEvent,
  type AgentLoopConfig,
  type AgentTool,
  type AgentToolResult,
  runAgentLoop,
} from "@earendil-works/pi-agent-core";
import { type AssistantMessageEventStream, createAssistantMessageEventStream } from "@earendil-works/pi-ai";
import { Host, Refused } from "./host.ts";
import { HOST_MODEL, NO_CONTENT, toBlocks, toReply } from "./messages.ts";
import { type Resolved, Transcript } from "./transcript.ts";
import type { Answers, Claim, Meta, Pipe, Start } from "./wire.ts";

/** Pi coerces arguments to fit a schema, and answers for itself when they do not. That check is the host's. */
const ANY_ARGUMENTS = {};

type Ending = [claim: Claim, reason?: string];

/** Runs one worker's life on `pipe`, from `hello` to `finish`. */
export function serve(pipe: Pipe): void {
  new Host(pipe, async (host, start) => {
    host.finish(...(await new Agent(host, start).run().catch(endingOf)));
  });
}

function endingOf(error: unknown): Ending {
  if (error instanceof Refused && (error.code === "parked" || error.code === "failed")) return [error.code];
  return ["failed", error instanceof Error ? error.message : String(error)];
}

class Agent {
  readonly #host: Host;
  readonly #start: Start;
  readonly #transcript: Transcript;
  /** A tool for each call of the latest reply, so that unknown names reach the host like any other. */
  readonly #tools: AgentTool[] = [];
  /** The reply whose calls were open at the start. Pi cannot suspend, so it is given this reply again. */
  #replay: Resolved | undefined;
  /** The host's names for the messages of this turn that Pi has yet to append, in their order. */
  #coming: Meta[] = [];
  #ending: Ending | undefined;

  constructor(host: Host, start: Start) {
    this.#host = host;
    this.#start = start;
    this.#transcript = new Transcript(host, start.limits);
  }

  async run(): Promise<Ending> {
    const { visibility, open_calls, context_total } = this.#start;
    if (visibility !== "resolved")
      return ["failed", "Pi reads content, so it needs the visibility `resolved`"];
    let context = this.#start.context;
    while (context.length < context_total) {
      const page = await this.#host.ask("history", { scope: "context", from: context.length });
      context = context.concat(page.messages);
    }
    const answered = context.at(-1)?.role === "assistant" && open_calls.length === 0;
    if (answered && this.#host.unread === 0) return ["completed"];

    const resolved = await this.#transcript.resolve(context);
    this.#replay = open_calls.length > 0 ? resolved.pop() : undefined;
    this.#transcript.extendSent(resolved);
    const emit = (event: AgentEvent) => this.#observe(event);
    await runAgentLoop([], { messages: [] }, this.#config(), emit, undefined, () => this.#stream());
    return this.#ending ?? ["completed"];
  }

  /**
   * On each turn Pi scans its context for tool declarations, which are the host's to make. So that context
   * holds only the turn at hand, and the whole transcript comes in where Pi calls the model.
   */
  #config(): AgentLoopConfig {
    return {
      model: HOST_MODEL,
      prepareNextTurn: () => ({ context: { messages: [] } }),
      prepareRequest: () => ({ context: { messages: [], tools: this.#tools } }),
      convertToLlm: () => this.#transcript.messages,
      finishTurn: ({ newMessages }) => {
        // Pi keeps these for its return value, and so would hold on to what compaction sets aside.
        newMessages.length = 0;
        if (this.#ending) return { action: "end" };
        return this.#host.unread > 0 ? { action: "continue" } : undefined;
      },
    };
  }

  #observe(event: AgentEvent): void {
    if (event.type !== "message_end") return;
    const meta = this.#coming.shift();
    if (!meta) return;
    this.#transcript.push(meta, event.message);
    if (meta === this.#replay?.meta) {
      // The live context that `start` gave is the last list, and it has this reply.
      this.#transcript.extendSent([]);
      this.#replay = undefined;
    }
  }

  async #stream(): Promise<AssistantMessageEventStream> {
    const stream = createAssistantMessageEventStream();
    try {
      const { meta, content } = this.#replay ?? (await this.#callModel());
      this.#coming = [meta];
      this.#offer(content.calls);
      const reason = content.calls.length > 0 ? "toolUse" : "stop";
      stream.push({ type: "done", reason, message: toReply(content) });
    } catch (error) {
      this.#ending = endingOf(error);
      stream.push({ type: "error", reason: "error", error: { ...toReply(NO_CONTENT), stopReason: "error" } });
    }
    return stream;
  }

  async #callModel(): Promise<Resolved> {
    let answer: Answers["model"] | undefined;
    while (!answer) {
      try {
        answer = await this.#host.ask("model", this.#transcript.change());
      } catch (error) {
        if (!(error instanceof Refused && error.code === "context_overflow")) throw error;
        await this.#transcript.compact();
      }
    }
    this.#host.unread = Math.max(0, this.#host.unread - answer.delivered.length);
    this.#host.remember({ squeezed: false });
    const resolved = await this.#transcript.resolve([...answer.delivered, answer.message]);
    const reply = resolved.pop() as Resolved;
    this.#transcript.extendSent(resolved);
    return reply;
  }

  /** The first call that Pi executes asks for all, so that the host can order effects and overlap reads. */
  #offer(calls: Resolved["content"]["calls"]): void {
    let settled: Promise<Resolved[]> | undefined;
    const execute = async (id: string): Promise<AgentToolResult> => {
      settled ??= this.#settle(calls.map(({ call }) => call));
      const result = (await settled).find(({ meta }) => meta.result?.call === id);
      const isError = result?.meta.result?.status !== "ok";
      return { content: toBlocks(result?.content ?? NO_CONTENT), details: undefined, isError };
    };
    this.#tools.length = 0;
    for (const { tool } of calls) {
      this.#tools.push({ name: tool, label: tool, description: "", parameters: ANY_ARGUMENTS, execute });
    }
  }

  /** Gives nothing if the run stops here. Pi would turn a rejection into a result and go on. */
  async #settle(calls: string[]): Promise<Resolved[]> {
    try {
      const { results, waiting } = await this.#host.ask("tools", { calls });
      if (waiting.length === 0) {
        const resolved = await this.#transcript.resolve(results);
        this.#coming = results;
        return resolved;
      }
      this.#ending = ["parked"];
    } catch (error) {
      this.#ending = endingOf(error);
    }
    return [];
  }
}
