// The one error that the client throws.

import type { Problem, Remedy } from "./api.ts";

/** A refusal of the server's, or a failure to reach or start one. */
export class TurnhostError extends Error {
  override readonly name = "TurnhostError";
  readonly code: Problem["code"] | "unreachable";
  /** The HTTP status, if there was one. */
  readonly status: number | undefined;
  readonly remedies: Remedy[];

  constructor(
    code: TurnhostError["code"],
    message: string,
    details: { status?: number; remedies?: Remedy[] | undefined; cause?: unknown } = {},
  ) {
    super(message, "cause" in details ? { cause: details.cause } : {});
    this.code = code;
    this.status = details.status;
    this.remedies = details.remedies ?? [];
  }
}
