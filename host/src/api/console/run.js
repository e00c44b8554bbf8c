// The run that is open: where it stands, and its events as they happen.

/** @import { Run } from "./api.js" */
import { events, get, post, Refusal } from "./api.js";
import { act, find, setText, showStatus, titleOf } from "./page.js";
import { Timeline } from "./timeline.js";

const RECONNECT_MS = 1000;

const panel = find("#run", HTMLElement);
const title = find("#run-title", HTMLElement);
const problem = find("#run .problem", HTMLElement);
const cancel = find("#cancel", HTMLButtonElement);

let watching = new AbortController();

/** Shows this run, or none. @param {string | null} id @param {() => Promise<void>} onChange */
export async function openRun(id, onChange) {
  watching.abort();
  watching = new AbortController();
  const { signal } = watching;
  panel.hidden = true;
  if (!id) return;

  const [path, timeline] = [`runs/${encodeURIComponent(id)}`, new Timeline()];
  const end = async () => {
    await post(`${path}/cancel`);
    title.focus();
    await onChange();
  };
  cancel.addEventListener("click", () => act(cancel, end), { signal });

  let [seq, lastUpdate] = [0, 0];
  const update = async () => {
    /** @type {Run} */
    const run = await get(path);
    signal.throwIfAborted();
    if (run.updated_ms !== lastUpdate) setText(problem, run.error?.message ?? "");
    lastUpdate = run.updated_ms;
    show(run);
    return run;
  };
  // A stream also ends when the run parks or a server restarts, so only the run's status ends this.
  while (!signal.aborted) {
    try {
      const run = await update();
      for await (const event of events(run.run, seq, signal)) {
        signal.throwIfAborted();
        seq = event.seq ?? seq;
        timeline.add(event);
        const isNews = event.at_ms >= lastUpdate && /^run\.(started|resumed|stopped)$/.test(event.type);
        if (isNews) await Promise.all([update(), onChange()]);
      }
      if (isOver(run)) return;
    } catch (error) {
      if (error instanceof Refusal && error.status < 500 && !signal.aborted) return showMissing(error);
    }
    await new Promise((resolve) => setTimeout(resolve, RECONNECT_MS));
  }
}

/** @param {Run} run */
function isOver(run) {
  return ["completed", "failed", "cancelled"].includes(run.status);
}

/** @param {Run} run */
function show(run) {
  const model = run.scripted ? `scripted model (${run.model.split("/").at(-1)})` : run.model;
  const facts = [
    run.run.slice(0, 8),
    model,
    `${run.worker}:${run.isolation}`,
    `sandbox ${run.sandbox_level}`,
  ];
  showStatus(find("#run-status", HTMLElement), run);
  fill(titleOf(run), facts.join(" · "), run.reply, !isOver(run));
}

/** @param {Refusal} refusal */
function showMissing(refusal) {
  setText(problem, refusal.message);
  setText(find("#run-status", HTMLElement), "");
  fill("This run cannot be shown", "", null, false);
}

/** @param {string} heading @param {string} facts @param {string | null} reply @param {boolean} mayCancel */
function fill(heading, facts, reply, mayCancel) {
  setText(title, heading);
  setText(find("#run-facts", HTMLElement), facts);
  setText(find("#reply-text", HTMLElement), reply ?? "");
  find("#reply", HTMLElement).hidden = reply === null;
  cancel.hidden = !mayCancel;
  if (panel.hidden) {
    panel.hidden = false;
    title.focus();
  }
}
