// One run of the open thread: its prompt, its steps as they happen, its reply, and the files that it changed.

/** @import { FileStat, Run, RunEvent } from "./api.js" */
import { events, get, isOver } from "./api.js";
import { RunCards } from "./cards.js";
import { coloured, count, element, exactly, explain, labelsOf, setText, showStatus, timeOf } from "./page.js";
import { Timeline } from "./timeline.js";

const RECONNECT_MS = 1000;
/** The events after which a run's description or its cards differ. */
const NEWS = /^(run\.(started|resumed|stopped)$|approval\.)/;

export class Turn {
  item;
  run;
  #onChange;
  #cards;
  #timeline = new Timeline();
  #status = element("span", { class: "status" });
  #prompt = element("pre", { class: "prompt prose" });
  #stepCount = element("summary", { class: "quiet" });
  #steps = element("details", {}, this.#stepCount, this.#timeline.list, this.#timeline.totals);
  #reply = element("pre", { class: "reply prose" });
  #output = element("pre", { class: "output code" });
  #fileCount = element("summary");
  #files = element("div");
  #changes = element("details", { class: "changes", hidden: "" }, this.#fileCount, this.#files);
  #error = element("p", { class: "problem" });

  /**
   * Its events are read once its steps are opened, and until `signal`.
   * @param {Run} run @param {AbortSignal} signal @param {() => Promise<void>} onChange
   */
  constructor(run, signal, onChange) {
    this.run = run;
    this.#onChange = onChange;
    this.#cards = new RunCards(onChange, { namesRun: false });
    const facts = element("span", {}, `${timeOf(run)} · run ${run.run.slice(0, 8)}`);
    this.item = element(
      "li",
      { class: "card turn" },
      element("div", { class: "row quiet" }, facts, this.#status),
      labelsOf(run),
      this.#prompt,
      this.#steps,
      this.#timeline.draft,
      this.#reply,
      this.#output,
      this.#changes,
      this.#error,
    );
    setText(this.#prompt, run.title ?? "");
    this.#steps.addEventListener("toggle", () => this.#follow(signal), { once: true });
    this.#changes.addEventListener("toggle", () => this.#showChanges());
  }

  open() {
    this.#steps.open = true;
  }

  /** @param {Run} run */
  async update(run) {
    const hasChanged = run.updated_ms !== this.run.updated_ms;
    this.run = run;
    showStatus(this.#status, run);
    setText(
      this.#stepCount,
      count(run.steps, "step") + (run.reply_by_loop ? ", and a reply by the loop itself" : ""),
    );
    const output = run.output === undefined || run.output === null ? "" : JSON.stringify(run.output, null, 2);
    setText(this.#output, output);
    // The output is the reply, parsed.
    setText(this.#reply, output ? "" : (run.reply ?? ""));
    setText(this.#error, run.error?.message ?? "");
    // They are counted when the run stops.
    setText(this.#fileCount, run.files_changed ? count(run.files_changed, "changed file") : "Changed files");
    if (run.files_changed || isOver(run)) this.#changes.hidden = !run.files_changed;
    if (hasChanged) this.#showChanges();
    if (run.interrupted) this.#timeline.doubtRunningCalls();
    await this.#cards.update(run);
  }

  /** A stream also ends when the run parks or a server restarts, so only the run's status ends this.
   * @param {AbortSignal} signal */
  async #follow(signal) {
    let seq = 0;
    while (!signal.aborted) {
      try {
        const wasOver = isOver(this.run);
        for await (const event of events(this.run.run, seq, signal)) {
          seq = event.seq ?? seq;
          this.#observe(event);
        }
        if (wasOver) return;
      } catch {
        // The page's own refresh reports a server that is away.
      }
      await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
    }
  }

  /** @param {RunEvent} event */
  #observe(event) {
    if (event.type === "message.added" && event.source === "prompt") setText(this.#prompt, event.text);
    if (event.type === "files.changed" && !isOver(this.run)) this.#changes.hidden = false;
    this.#timeline.add(event);
    this.#cards.observe(event);
    if (event.type === "approval.requested") this.#cards.card(event.call).appendTo(this.#timeline.list);
    if (NEWS.test(event.type) && event.at_ms >= this.run.updated_ms) this.#onChange();
  }

  async #showChanges() {
    if (!this.#changes.open) return;
    try {
      /** @type {{ patch: string, files: FileStat[], notes: string[] }} */
      const { patch, files, notes } = await get(`runs/${this.run.run}/diff`);
      const patches = byFile(patch);
      this.#files.replaceChildren(...files.map((file, index) => fileDiff(file, patches[index] ?? "")));
      this.#files.append(...notes.map((note) => element("p", { class: "quiet" }, note)));
    } catch (error) {
      this.#files.replaceChildren(element("p", { class: "problem" }, explain(error)));
    }
  }
}

/** A file that became a link, or the reverse, has two parts with the same first line. @param {string} patch */
function byFile(patch) {
  /** @type {Map<string | undefined, string>} */
  const parts = new Map();
  for (const part of patch.split(/(?<=\n)(?=diff --git )/)) {
    const [header] = part.split("\n", 1);
    parts.set(header, (parts.get(header) ?? "") + part);
  }
  return [...parts.values()];
}

/** @param {FileStat} file @param {string} patch */
function fileDiff({ path, change, insertions, deletions, binary }, patch) {
  const size = binary ? "binary" : `+${insertions} −${deletions}`;
  const name = element("code", {}, exactly(path));
  const details = element(
    "details",
    {},
    element("summary", {}, name, element("span", { class: "quiet" }, ` ${change}, ${size}`)),
  );
  const lines = () =>
    element("pre", { class: "code unfolded", tabindex: "0" }, binary ? "Not text." : coloured(patch));
  details.addEventListener("toggle", () => details.append(lines()), { once: true });
  return details;
}
