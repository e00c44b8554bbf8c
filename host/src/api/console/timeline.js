// Draws a run's events as rows with bars. The time that the run spent parked is left out.

/** @import { Call, RunEvent, Usage } from "./api.js" */
import { describe, element, exactly, setText } from "./page.js";

const EXCERPT_CHARS_MAX = 200;

export class Timeline {
  list = element("ol", { class: "timeline", "aria-label": "Timeline" });
  totals = element("p", { class: "totals quiet" });
  /** The reply that is arriving. */
  draft = element("pre", { class: "draft prose" });
  /** The run's own clock, which stands still between a stop and the next start. */
  #now = 0;
  #lastAt = 0;
  #modelMs = 0;
  #toolMs = 0;
  /** @type {Usage | undefined} */
  #usage;
  /** The open calls. @type {Map<string, { call: Call, row?: Element, began?: number }>} */
  #calls = new Map();

  /** @param {RunEvent} event */
  add(event) {
    const { list, totals, draft } = this;
    if (event.type === "model.delta") return draft.append(event.text);
    if (!event.seq) return;
    const begins = event.type === "run.started" || event.type === "run.resumed";
    if (!begins) this.#now += Math.max(0, event.at_ms - this.#lastAt);
    this.#lastAt = event.at_ms;
    if (/^(model\.|run\.(stopped|resumed))/.test(event.type)) draft.replaceChildren();
    if ("usage" in event && event.type !== "run.stopped") this.#spend(event.usage);
    const added = this.#rowFor(event);
    if (added && !added.parentNode) list.append(added);
    list.style.setProperty("--total", `${Math.max(1, this.#now)}`);
    const times = `model ${duration(this.#modelMs)} · tools ${duration(this.#toolMs)}`;
    setText(totals, this.#usage ? `${times} · ${spent(this.#usage) || "tokens and cost not reported"}` : "");
  }

  /** The host that ran them is gone, so nobody knows how they ended. */
  doubtRunningCalls() {
    for (const open of this.#calls.values()) {
      if (open.began === undefined) continue;
      const unknown = row("fault", open.call.tool, describe(open.call), { result: "unknown" });
      open.row?.replaceWith(unknown);
      open.row = unknown;
      open.began = undefined;
    }
  }

  /** @param {RunEvent} event */
  #rowFor(event) {
    switch (event.type) {
      case "run.resumed":
        this.doubtRunningCalls();
        return undefined;
      case "message.added":
        // A loop with grants brings calls of its own.
        for (const call of event.calls ?? []) this.#calls.set(call.call, { call });
        return event.source === "prompt" || !event.text ? undefined : row("note", event.role, event.text);
      case "input.received":
        return row("note", "input", event.text);
      case "model.completed": {
        for (const call of event.calls) this.#calls.set(call.call, { call });
        this.#modelMs += event.duration_ms;
        const text = event.text || `Calls ${event.calls.map((call) => call.tool).join(", ")}`;
        const time = { start: Math.max(0, this.#now - event.duration_ms), length: event.duration_ms };
        return row("model", "model", text, { time, result: spent(event.usage) });
      }
      case "tool.started":
      case "tool.deferred":
      case "tool.completed":
        return this.#toolRow(event);
      case "approval.decided": {
        const tool = this.#calls.get(event.call)?.call.tool;
        return row("note", event.decision, `${tool}, by ${event.by}`);
      }
      case "model.retry":
        return row("fault", "retry", event.reason);
      case "context.compacted":
        return row("note", "summary", event.summary, { result: spent(event.usage) });
      case "program.refused":
        return row("fault", "refused", event.reason);
      case "worker.faulted":
        return row("fault", "worker", event.cause);
      case "run.warning":
        return row("fault", "warning", event.message);
      default:
        return undefined;
    }
  }

  /** @param {RunEvent & { type: "tool.started" | "tool.deferred" | "tool.completed" }} event */
  #toolRow(event) {
    const open = this.#calls.get(event.call);
    if (!open) return undefined;
    const text = describe(open.call);
    // A second attempt gets a row of its own, since the first one's outcome stays unknown.
    const earlier = event.type === "tool.started" ? undefined : open.row;
    if (event.type === "tool.started") {
      open.began = this.#now;
      open.row = row("tool", event.tool, text, { result: "running" });
    } else if (event.type !== "tool.completed") {
      open.row = row("waiting", event.tool, text, { result: "waits for its caller's result" });
    } else {
      const start = open.began ?? this.#now;
      const time = { start, length: this.#now - start };
      const kind = event.status === "ok" ? "tool" : "fault";
      open.row = row(kind, event.tool, text, { time, result: event.status, output: event.output });
      this.#toolMs += time.length;
      this.#calls.delete(event.call);
    }
    earlier?.replaceWith(open.row);
    return open.row;
  }

  /** A sum with an unknown term is unknown. @param {Usage} usage */
  #spend(usage) {
    const sum = this.#usage ?? { input_tokens: 0, output_tokens: 0, cost_usd: 0 };
    for (const key of /** @type {const} */ (["input_tokens", "output_tokens", "cost_usd"])) {
      sum[key] = sum[key] === null || usage[key] === null ? null : sum[key] + usage[key];
    }
    this.#usage = sum;
  }
}

/**
 * One line, which opens to show all of `text` and `output`.
 * @param {string} kind @param {string} name @param {string} text
 * @param {{ time?: { start: number, length: number }, result?: string, output?: string }} more
 */
function row(kind, name, text, { time, result = "", output = "" } = {}) {
  const bar = element("div", { class: time ? "bar" : "" });
  for (const [name, value] of Object.entries(time ?? {})) bar.style.setProperty(`--${name}`, `${value}`);
  const summary = element(
    "summary",
    {},
    element("span", { class: "clipped", title: name }, name),
    element("span", { class: "clipped" }, text.slice(0, EXCERPT_CHARS_MAX)),
    element("div", {}, bar),
    element("span", { class: "quiet" }, time ? duration(time.length) : ""),
    element("span", { class: "quiet clipped" }, result),
  );
  const details = element("details", {}, summary);
  const block = (/** @type {string} */ part) =>
    element("pre", { class: "code" }, part === text && kind === "tool" ? exactly(part) : part);
  details.addEventListener("toggle", () => details.append(block(text), block(output)), { once: true });
  return element("li", { "data-kind": kind }, details);
}

/** @param {number} ms */
function duration(ms) {
  if (ms < 1000) return `${ms} ms`;
  return ms < 120_000 ? `${(ms / 1000).toFixed(1)} s` : `${Math.round(ms / 60_000)} min`;
}

/** What is not known is left out. @param {Usage} usage */
function spent({ input_tokens, output_tokens, cost_usd }) {
  const parts = [
    input_tokens !== null && `${input_tokens.toLocaleString("en")} in`,
    output_tokens !== null && `${output_tokens.toLocaleString("en")} out`,
    cost_usd !== null && `$${cost_usd.toFixed(4)}`,
  ];
  return parts.filter(Boolean).join(" · ");
}
