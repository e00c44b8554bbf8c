// The thread that is open, as one conversation, with what can be done next: steer, resume, cancel or follow up.

/** @import { Page, Run } from "./api.js" */
import { get, isOver, post, Refusal } from "./api.js";
import { act, arrange, find, setText, showStatus, submitsPrompt } from "./page.js";
import { Turn } from "./turn.js";

const TURNS_MAX = 200;
/** Only the newest turn can change, so a refresh reads a few. */
const TURNS_REFRESHED = 3;

/** For each limit: its label, and twice what the run has used of it.
 * @type {Record<string, [string, (run: Run) => number | string]>} */
const LIMITS = {
  max_steps: ["Steps in all", ({ steps }) => steps * 2],
  max_tokens: [
    "Tokens in all",
    ({ usage }) => ((usage.input_tokens ?? 0) + (usage.output_tokens ?? 0)) * 2 || "",
  ],
  max_cost: ["Dollars in all", ({ usage }) => Math.ceil((usage.cost_usd ?? 0) * 200) / 100 || ""],
  timeout: ["Time in all, such as 20m", () => ""],
};

const title = find("#thread-title", HTMLElement);
const status = find("#thread-status", HTMLElement);
const facts = find("#thread-facts", HTMLElement);
const list = find("#turns", HTMLElement);
const controls = find("#controls", HTMLElement);
const resume = find("#resume", HTMLFormElement);
const limit = find("#limit", HTMLInputElement);
const message = find("#message", HTMLTextAreaElement);
const sent = find("#sent", HTMLElement);
const send = find("#send", HTMLButtonElement);
const cancel = find("#cancel", HTMLButtonElement);

export class Thread {
  #runId;
  #onChange;
  #closing = new AbortController();
  /** @type {Map<string, Turn>} */
  #turns = new Map();
  /** The newest turn, which the controls act on. @type {Run | undefined} */
  #last;

  /** Shows the thread of this run, from the next `refresh` until `close`.
   * @param {string} runId @param {() => Promise<void>} onChange */
  constructor(runId, onChange) {
    this.#runId = runId;
    this.#onChange = onChange;
    for (const part of [list, status, facts, sent, find("#controls .problem", HTMLElement)])
      part.replaceChildren();
    controls.hidden = true;
    message.value = "";
    setText(title, "Thread");

    const { signal } = this.#closing;
    submitsPrompt(message, send, (text, headers) => this.#say(text, headers), signal);
    cancel.addEventListener("click", () => act(cancel, () => this.#post("cancel", {})), { signal });
    const goOn = (/** @type {Event} */ event) => {
      event.preventDefault();
      const value = /^[\d.]+$/.test(limit.value) ? Number(limit.value) : limit.value;
      const body = limit.name ? { [limit.name]: value } : {};
      act(find("#resume button", HTMLButtonElement), () => this.#post("resume", body));
    };
    resume.addEventListener("submit", goOn, { signal });
  }

  close() {
    this.#closing.abort();
  }

  async refresh() {
    const { signal } = this.#closing;
    const isFirst = !this.#last;
    const runs = await this.#readRuns();
    if (signal.aborted || !runs[0]) return;
    for (const run of runs) {
      const turn = this.#turns.get(run.run) ?? new Turn(run, signal, this.#onChange);
      const isWanted = run === runs[0] || run.run.startsWith(this.#runId);
      if (!this.#turns.has(run.run) && isWanted) turn.open();
      this.#turns.set(run.run, turn);
      await turn.update(run);
    }
    if (signal.aborted) return;
    const turns = [...this.#turns.values()].sort((a, b) => a.run.created_ms - b.run.created_ms);
    arrange(
      list,
      turns.map((turn) => turn.item),
    );
    this.#showLast(runs[0]);
    if (!isFirst) return;
    title.focus();
    turns
      .slice(1)
      .find(({ run }) => run.run.startsWith(this.#runId))
      ?.item.scrollIntoView();
  }

  /** The turns that may have news, newest first. */
  async #readRuns() {
    /** @param {string} thread @param {number} limit @returns {Promise<Page>} */
    const page = (thread, limit) => get(`runs?thread=${thread}&limit=${limit}`);
    const last = this.#last;
    if (last) {
      const { runs } = await page(last.thread, TURNS_REFRESHED);
      return runs.some(({ run }) => run === last.run) ? runs : (await page(last.thread, TURNS_MAX)).runs;
    }
    try {
      /** @type {Run} */
      const opened = await get(`runs/${encodeURIComponent(this.#runId)}`);
      const { runs } = await page(opened.thread, TURNS_MAX);
      return runs.some(({ run }) => run === opened.run) ? runs : [...runs, opened];
    } catch (error) {
      if (!(error instanceof Refusal) || error.status === 401) throw error;
      if (!this.#closing.signal.aborted) setText(facts, `This run cannot be shown: ${error.message}`);
      return [];
    }
  }

  /** @param {Run} run */
  #showLast(run) {
    const hasChanged = run.run !== this.#last?.run || run.updated_ms !== this.#last.updated_ms;
    this.#last = run;
    setText(title, `Thread ${run.thread.slice(0, 8)}`);
    showStatus(status, run);
    setText(facts, factsOf(run).join(" · "));
    controls.hidden = false;
    cancel.hidden = isOver(run);
    setText(send, isOver(run) ? "Follow up" : "Steer");
    message.placeholder = isOver(run) ? "What next?" : "Add to the task";
    resume.hidden = run.status !== "parked" || run.pending.length > 0;
    if (!hasChanged) return;

    setText(sent, "");
    const name = run.error?.remedies?.find(({ name }) => name && name in LIMITS)?.name ?? "";
    const [label = "", suggest] = LIMITS[name] ?? [];
    setText(find("#limit-name", HTMLElement), label);
    Object.assign(limit, { name, value: suggest?.(run) ?? "", hidden: !name, required: Boolean(name) });
  }

  /** @param {string} text @param {Record<string, string>} headers */
  async #say(text, headers) {
    if (this.#last && isOver(this.#last)) {
      await post("runs", { prompt: text, thread: this.#last.thread, inherit: true }, headers);
      return this.#onChange();
    }
    await this.#post("input", { text });
    setText(sent, "Sent. The model gets it with its next call.");
  }

  /** @param {string} action @param {object} body */
  async #post(action, body) {
    await post(`runs/${this.#last?.run}/${action}`, body);
    await this.#onChange();
    message.focus({ preventScroll: true });
  }
}

/** @param {Run} run */
function factsOf(run) {
  const model = run.scripted ? `scripted model (${run.model.split("/").at(-1)})` : run.model;
  return [
    model,
    `${run.worker}:${run.isolation}`,
    run.grants?.length && `grants ${run.grants.join(", ")}`,
    run.caveats?.length && "an agent program, with no per-call approvals and no recovery in mid-turn",
    `sandbox ${run.sandbox_level}`,
  ].filter(Boolean);
}
