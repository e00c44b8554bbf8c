// Sees one run to its end: streams its events, answers its approvals, and runs the caller's tools.

import type { Approval, CallResult, PendingCall, Run } from "./api.ts";
import { type Connection, decode, sleep } from "./connection.ts";
import { TurnhostError } from "./error.ts";
import { type Event, follow } from "./events.ts";
import { parse, resultText, type Tool } from "./tools.ts";

const POLL_MS = 500;
export const CONFLICT = 409;
/** The reasons for which a run goes on by itself once nothing is pending. */
const ANSWERABLE: Array<Run["reason"]> = ["approval", "unknown_outcome", "tool_result"];

export interface Handlers {
  tools?: Tool[] | undefined;
  /** Returns `true` to approve. Anything else denies, and text is the reason that the model is told. */
  approve?: ((approval: Approval) => boolean | string | Promise<boolean | string>) | undefined;
  onEvent?: ((event: Event) => unknown) | undefined;
  /** Keep waiting when the run is parked for something else, such as a person's approval in the console. */
  wait?: boolean | undefined;
  /** Stops following the run, which goes on. A tool that has begun still gives its result. */
  signal?: AbortSignal | undefined;
}

/**
 * What a parked run calls for, once this client has done what it can. `poll` is for a call that another client has
 * claimed: that one will give the result, or its claim will expire.
 */
type Next = "follow" | "poll" | "leave";

export class Session {
  readonly #connection: Connection;
  readonly #claimMs: number;
  readonly #handlers: Handlers;
  #cursor = 0;

  constructor(connection: Connection, claimMs: number, handlers: Handlers) {
    this.#connection = connection;
    this.#claimMs = claimMs;
    this.#handlers = handlers;
  }

  /** Gives the run once it is over, or is parked for something that this client cannot give. */
  async attend(id: string): Promise<Run> {
    const { onEvent, wait, signal } = this.#handlers;
    for (;;) {
      await this.#readEvents(id);
      const run = await this.#connection.json("show_run", { parameters: { run: id }, signal });
      if (run.status === "queued" || run.status === "running") continue;
      if (run.status !== "parked") {
        // Another client may have taken it to its end since the stream ended.
        if (onEvent) await this.#readEvents(id);
        return run;
      }
      const next = await this.#answer(run);
      if (next === "leave" && !wait) return run;
      if (next !== "follow") await sleep(POLL_MS);
    }
  }

  async #readEvents(run: string): Promise<void> {
    for await (const event of follow(this.#connection, run, this.#cursor, this.#handlers.signal)) {
      this.#cursor = event.seq ?? this.#cursor;
      await this.#handlers.onEvent?.(event);
    }
  }

  async #answer(run: Run): Promise<Next> {
    if (run.pending.length === 0) return ANSWERABLE.includes(run.reason) ? "follow" : "leave";
    const { tools, approve, signal } = this.#handlers;
    let next: Next = "leave";
    for (const pending of run.pending) {
      const tool = tools?.find(({ name }) => name === pending.tool);
      if (pending.kind !== "result" || !tool) continue;
      signal?.throwIfAborted();
      // Calls keep the model's order, so none begins while an earlier one is another client's.
      if (!(await this.#run(run, pending, tool))) return "poll";
      next = "follow";
    }
    // Whether to repeat a call with an unknown outcome is for a person to say, so `approve` is not asked.
    if (!approve || !run.pending.some(({ kind }) => kind === "approval")) return next;
    const { approvals } = await this.#connection.json("list_approvals", {
      parameters: { run: run.run },
      signal,
    });
    for (const approval of approvals) {
      if (approval.kind !== "approval") continue;
      const answer = await approve(approval);
      const reason = typeof answer === "string" ? answer : undefined;
      const body = { decision: answer === true ? "approve" : "deny", kind: "approval", reason } as const;
      await conflictOf(
        this.#connection.text("decide_call", { parameters: { run: run.run, call: approval.call }, body }),
      );
    }
    return "follow";
  }

  /** Runs a call and sends its result, if this client can claim it. */
  async #run({ run, thread, sandbox, labels }: Run, pending: PendingCall, tool: Tool): Promise<boolean> {
    const parameters = { run, call: pending.call };
    // The name is new for each attempt, so that no restarted program can take up a claim that has been used.
    const claim = {
      parameters,
      body: { claim: crypto.randomUUID(), timeout: `${Math.round(this.#claimMs)}ms` },
    };
    if (await conflictOf(this.#connection.text("claim_call", claim))) return false;
    const intervalMs = this.#claimMs / 3;
    const renew = async () =>
      decode((await this.#connection.open("claim_call", { ...claim, silenceMs: intervalMs })).chunks);
    const renewals = setInterval(() => renew().catch(() => {}), intervalMs);
    try {
      let body: CallResult;
      try {
        const input = await parse(tool.input, pending.arguments);
        body = {
          output: resultText(await tool.run(input, { id: pending.call, run, thread, sandbox, labels })),
        };
      } catch (error) {
        console.warn(`the tool ${tool.name} failed in run ${run}:`, error);
        body = { output: resultText(error instanceof Error ? String(error) : error), error: true };
      }
      const conflict = await conflictOf(this.#connection.text("complete_call", { parameters, body }));
      if (conflict)
        console.warn(`the tool ${tool.name} ran, and its result came too late: ${conflict.message}`);
    } finally {
      clearInterval(renewals);
    }
    return true;
  }
}

/** Gives the conflict, if someone else came first or the run is over. */
async function conflictOf(request: Promise<unknown>): Promise<TurnhostError | undefined> {
  try {
    await request;
    return undefined;
  } catch (error) {
    if (error instanceof TurnhostError && error.status === CONFLICT) return error;
    throw error;
  }
}
