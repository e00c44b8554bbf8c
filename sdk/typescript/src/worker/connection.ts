// The pipe as promises: requests matched with their replies, and the ways in which the host ends a worker.

import type { Answer, Answers, Claim, HostFrame, Pipe, Requests, Start } from "./wire.ts";

/** The host refused a request, and the run goes on. */
export class Refused extends Error {
  override readonly name: string = "Refused";
  /** Such as `invalid_request` or `not_permitted`. */
  readonly code: string;

  constructor(code: string, message: string) {
    super(`${message} (${code})`);
    this.code = code;
  }
}

/** The request does not fit the model's window. The loop may send a shorter one. */
export class ContextOverflow extends Refused {
  override readonly name = "ContextOverflow";

  constructor() {
    super("context_overflow", "the messages do not fit the model's window");
  }
}

export class Connection {
  /** Resolves with the answer to `hello`. */
  readonly started: Promise<Start>;
  /** How many messages wait to be received. */
  unread = 0;
  readonly #pipe: Pipe;
  readonly #open = new Map<number, (answer: Answer) => void>();
  #lastId = 0;
  #finished = false;

  constructor(pipe: Pipe, hello: { name: string; version: string; features: string[] }) {
    this.#pipe = pipe;
    this.started = new Promise((resolve) => {
      pipe.listen((frame) => {
        this.#receive(frame);
        if (frame.start) resolve(frame.start);
      });
    });
    pipe.send({ hello: { ...hello, checkpoint_schema: "" } });
  }

  /**
   * Rejects with `Refused`. If the run is parked, cancelled or failed, it finishes the worker and never settles.
   * That stops the loop where it stands, and a framework cannot mistake the stop for an error to retry.
   */
  ask<Kind extends keyof Requests>(kind: Kind, fields: Requests[Kind]): Promise<Answers[Kind]> {
    const id = ++this.#lastId;
    return new Promise((resolve, reject) => {
      this.#open.set(id, (answer) => {
        const { refused, tools } = answer;
        if (tools?.waiting.length) this.finish("parked");
        else if (!refused) resolve((answer as Answers)[kind]);
        else if (refused.code === "parked" || refused.code === "failed") this.finish(refused.code);
        else if (refused.code === "context_overflow") reject(new ContextOverflow());
        else reject(new Refused(refused.code, refused.message));
      });
      this.#send({ [kind]: { id, ...fields } });
    });
  }

  finish(claim: Claim, reason: string | null = null): void {
    this.#send({ finish: { claim, reason: reason?.toWellFormed() ?? null } });
    this.#finished = true;
  }

  #receive({ start, reply, input, cancel }: HostFrame): void {
    this.unread = (start ?? input ?? this).unread;
    if (reply) {
      this.#open.get(reply.id)?.(reply.answer);
      this.#open.delete(reply.id);
    } else if (cancel) {
      this.finish("cancelled");
    }
  }

  #send(frame: object): void {
    if (!this.#finished) this.#pipe.send(frame);
  }
}
