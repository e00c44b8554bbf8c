// Talks to the server. Addresses are relative, so that a proxy can serve the console under any path.

/**
 * @typedef {Record<"input_tokens" | "output_tokens" | "cost_usd", number | null>} Usage
 * @typedef {{ call: string, tool: string, arguments: Record<string, unknown> }} Call
 * @typedef {Call & { kind: string, diff?: string | null }} Approval
 * @typedef {{ call: string, decision: string, by: string, reason: string | null }} Decision
 * @typedef {{ path: string, change: string, insertions: number, deletions: number, binary: boolean }} FileStat
 * @typedef {object} Run
 * @property {string} run
 * @property {string} thread
 * @property {string} status
 * @property {string | null} reason
 * @property {boolean} interrupted
 * @property {string | null} title
 * @property {Record<string, string>} [labels]
 * @property {string | null} reply
 * @property {boolean} [reply_by_loop]
 * @property {unknown} [output]
 * @property {{ message: string, remedies?: { name?: string }[] } | null} error
 * @property {Approval[]} pending
 * @property {Decision[]} decided
 * @property {number} steps
 * @property {Usage} usage
 * @property {number} [files_changed]
 * @property {string} model
 * @property {boolean} scripted
 * @property {string} worker
 * @property {string} isolation
 * @property {string[]} [grants]
 * @property {string[]} [caveats]
 * @property {string} sandbox_level
 * @property {number} created_ms
 * @property {number} updated_ms
 * @typedef {{ runs: Run[], next: string | null }} Page
 * @typedef {{ seq?: number, at_ms: number } & (
 *   | { type: "run.started" | "run.resumed" }
 *   | { type: "run.stopped", usage: Usage }
 *   | { type: "message.added", source: string, role: string, text: string, calls?: Call[] }
 *   | { type: "input.received" | "model.delta", text: string }
 *   | { type: "model.completed", text: string, calls: Call[], usage: Usage, duration_ms: number }
 *   | { type: "model.retry" | "program.refused", reason: string }
 *   | { type: "model.discarded", usage: Usage }
 *   | { type: "context.compacted", summary: string, usage: Usage }
 *   | { type: "approval.requested", call: string }
 *   | ({ type: "approval.decided" } & Decision)
 *   | { type: "tool.started" | "tool.deferred", call: string, tool: string }
 *   | { type: "tool.completed", call: string, tool: string, status: string, output: string }
 *   | { type: "files.changed" }
 *   | { type: "worker.faulted", cause: string }
 *   | { type: "run.warning", message: string }
 * )} RunEvent
 */

/** A server that is frozen, or behind a broken link, would otherwise never be noticed. */
const ANSWER_MS_MAX = 30_000;

/** The token lasts as long as the tab. It is no cookie, so no other page can have the browser send it. */
export const token = {
  get: () => sessionStorage.getItem("token"),
  set: (/** @type {string} */ value) => sessionStorage.setItem("token", value),
  forget: () => sessionStorage.removeItem("token"),
};

/** The server's own answer, as opposed to a failure to reach it. */
export class Refusal extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @param {string} path @param {RequestInit} options */
async function send(path, options) {
  const headers = { ...options.headers, authorization: `Bearer ${fitForHeader(token.get() ?? "")}` };
  const response = await fetch(`v1/${path}`, { ...options, headers });
  if (response.ok) return response;
  const problem = await response.json().catch(() => ({ detail: `the server answered ${response.status}` }));
  throw new Refusal(response.status, problem.detail);
}

/** No token has other characters, and `fetch` would throw on them. @param {string} text */
function fitForHeader(text) {
  return text.replace(/[^!-~]/g, "?");
}

/** @template T @param {string} path @returns {Promise<T>} */
export async function get(path) {
  return (await send(path, { signal: AbortSignal.timeout(ANSWER_MS_MAX) })).json();
}

/** @param {string} path @param {object} body @param {Record<string, string>} headers @returns {Promise<Run>} */
export async function post(path, body = {}, headers = {}) {
  const json = { "content-type": "application/json", ...headers };
  return (await send(path, { method: "POST", body: JSON.stringify(body), headers: json })).json();
}

/** @param {Run} run */
export function isOver(run) {
  return ["completed", "failed", "cancelled"].includes(run.status);
}

/** The pending calls that wait for a person, and not for a caller's result. @param {Run} run */
export function questionsOf(run) {
  return run.pending.filter(({ kind }) => kind !== "result");
}

/**
 * A run's events after `seq`. With `signal` they go on until the run stops, and otherwise they are those stored now.
 * `EventSource` cannot send the token.
 * @param {string} run @param {number} seq @param {AbortSignal} [signal]
 * @returns {AsyncGenerator<RunEvent>}
 */
export async function* events(run, seq, signal) {
  const path = `runs/${run}/events?after=${seq}&follow=${Boolean(signal)}`;
  const { body } = await send(path, { signal: signal ?? AbortSignal.timeout(ANSWER_MS_MAX) });
  const reader = body?.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let chunk = await reader?.read(); chunk && !chunk.done; chunk = await reader?.read()) {
    const lines = (rest + chunk.value).split("\n");
    rest = lines.pop() ?? "";
    for (const line of lines) {
      if (line.startsWith("data:")) yield JSON.parse(line.slice("data:".length));
    }
  }
}
