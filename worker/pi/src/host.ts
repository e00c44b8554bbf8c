// The host as promises: requests matched with their replies, and what it says unasked.

import type { Answer, Answers, Claim, HostFrame, Pipe, Refusal, Requests, Start } from "./wire.ts";

const CHECKPOINT_SCHEMA = "turnhost-pi/1";
const PI_VERSION = "1.10.0";

/** All that the transcript cannot tell a restarted loop. */
export interface Memory {
  /** Whether the loop has compacted since the model last replied. */
  squeezed: boolean;
}

export class Refused extends Error {
  readonly code: string;

  constructor({ code, message }: Refusal) {
    super(message);
    this.code = code;
  }
}

export class Host {
  /** How many messages wait for the next model call. */
  unread = 0;
  memory: Memory = { squeezed: false };
  readonly #pipe: Pipe;
  readonly #open = new Map<number, (answer: Answer) => void>();
  #lastId = 0;
  #finished = false;

  /** Says hello, and calls `started` with the answer. */
  constructor(pipe: Pipe, started: (host: Host, start: Start) => void) {
    this.#pipe = pipe;
    pipe.listen((frame) => {
      this.#receive(frame);
      if (frame.start) started(this, frame.start);
    });
    pipe.send({
      hello: { name: "pi", version: PI_VERSION, checkpoint_schema: CHECKPOINT_SCHEMA, features: [] },
    });
  }

  /** Rejects with `Refused`. After a cancel it never settles, which stops the loop where it stands. */
  ask<Kind extends keyof Requests>(kind: Kind, fields: Requests[Kind]): Promise<Answers[Kind]> {
    const id = ++this.#lastId;
    return new Promise((resolve, reject) => {
      this.#open.set(id, (answer) => {
        const granted = (answer as Partial<Answers>)[kind];
        if (granted) resolve(granted);
        else reject(answer.refused ? new Refused(answer.refused) : new Error(`no answer to ${kind}`));
      });
      this.#send({ [kind]: { id, ...fields } });
    });
  }

  /** Checkpoints `memory` if it is news. */
  remember(memory: Memory): void {
    if (memory.squeezed === this.memory.squeezed) return;
    this.memory = memory;
    this.#checkpoint();
  }

  finish(claim: Claim, reason: string | null = null): void {
    if (claim === "parked") this.#checkpoint();
    this.#send({ finish: { claim, reason } });
    this.#finished = true;
  }

  #receive({ start, reply, input, cancel }: HostFrame): void {
    if (reply) {
      this.#open.get(reply.id)?.(reply.answer);
      this.#open.delete(reply.id);
    } else if (start) {
      this.unread = start.unread;
      if (start.checkpoint) this.memory = JSON.parse(fromHex(start.checkpoint));
    } else if (input) {
      this.unread = input.unread;
    } else if (cancel) {
      this.finish("cancelled");
    }
  }

  #checkpoint(): void {
    this.#send({ checkpoint: { schema: CHECKPOINT_SCHEMA, payload: toHex(JSON.stringify(this.memory)) } });
  }

  #send(frame: object): void {
    if (!this.#finished) this.#pipe.send(frame);
  }
}

function toHex(ascii: string): string {
  return Array.from(ascii, (character) => character.charCodeAt(0).toString(16)).join("");
}

function fromHex(hex: string): string {
  return hex.replace(/../g, (pair) => String.fromCharCode(Number.parseInt(pair, 16)));
}
