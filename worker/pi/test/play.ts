// Plays the host's side of the wire, frame by frame.

import assert from "node:assert/strict";
import { setImmediate } from "node:timers/promises";
import { serve } from "../src/agent.ts";
import {
  type Answer,
  type Content,
  type Handle,
  type HostFrame,
  handle,
  type Meta,
  type Role,
  type Start,
} from "../src/wire.ts";

type Fields = { id?: number; messages?: Handle[] };

export class Play {
  /** The references of each `resolve`, which is answered without being asked. */
  readonly resolves: string[][] = [];
  readonly #contents = new Map<string, Content>();
  readonly #frames: Record<string, Fields>[] = [];
  #listener: (frame: HostFrame) => void = () => {};
  #lastId = 0;

  message(role: Role, fields: Partial<Meta> = {}): Meta {
    const meta = {
      reference: `r${this.#contents.size}`,
      role,
      bytes: 10,
      tokens: 10,
      calls: [],
      result: null,
      ...fields,
    };
    const calls = meta.calls.map(({ call, tool }) => ({ call, tool: tool ?? "", arguments: '{"n":"4.7"}' }));
    this.#contents.set(meta.reference, { text: "text", reasoning: "", images: [], calls });
    return meta;
  }

  reply(...calls: string[]): Meta {
    return this.message("assistant", {
      calls: calls.map((call) => ({ call, tool: call === "unknown" ? null : "read" })),
    });
  }

  result(call: string, status = "ok"): Meta {
    return this.message("tool", { result: { call, status } });
  }

  start(context: Meta[], fields: Partial<Start> = {}): void {
    serve({
      send: (frame) => this.#frames.push(JSON.parse(JSON.stringify(frame))),
      listen: (listener) => {
        this.#listener = listener;
      },
    });
    assert.ok(this.#frames.shift()?.hello);
    const limits = { resolve_references: 3, resolve_bytes: 100, context_tokens: 1000 };
    const usual = { limits, context_total: context.length, open_calls: [], unread: 0, checkpoint: null };
    this.send({ start: { visibility: "resolved", context, ...usual, ...fields } });
  }

  send(frame: HostFrame): void {
    this.#listener(frame);
  }

  answer(answer: Answer): void {
    this.send({ reply: { id: this.#lastId, answer } });
  }

  refuse(code: string): void {
    this.answer({ refused: { code, message: `refused: ${code}` } });
  }

  /** Asserts what the next frame is, apart from its id. */
  async expect(expected: object | undefined): Promise<void> {
    for (;;) {
      await setImmediate();
      const frame = this.#frames.shift();
      if (!frame) return assert.equal(frame, expected);
      const [[kind, { id, ...fields }]] = Object.entries(frame) as [[string, Fields]];
      this.#lastId = id ?? this.#lastId;
      if (kind !== "resolve") return assert.deepEqual({ [kind]: fields }, expected);
      const references = (fields.messages ?? []).map(({ reference }) => reference);
      this.resolves.push(references);
      this.answer({
        resolve: { messages: references.map((reference) => this.#contents.get(reference) as Content) },
      });
    }
  }

  expectModel(keep: number, ...append: Meta[]): Promise<void> {
    return this.expect({ model: { keep, append: append.map(handle) } });
  }

  expectCheckpoint(squeezed: boolean): Promise<void> {
    return this.expect({ checkpoint: { schema: "turnhost-pi/1", payload: payload(squeezed) } });
  }

  expectFinish(claim: string, reason: string | null = null): Promise<void> {
    return this.expect({ finish: { claim, reason } });
  }
}

export function payload(squeezed: boolean): string {
  return Buffer.from(JSON.stringify({ squeezed })).toString("hex");
}
