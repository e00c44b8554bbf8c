// The calls of all runs that wait for a person. Cards are only added at the end, so that no button ever moves.

/** @import { Page, Run } from "./api.js" */
import { events, get, questionsOf, Refusal } from "./api.js";
import { RunCards } from "./cards.js";
import { find, setText } from "./page.js";

const PARKED_RUNS_MAX = 200;
const RUNS_AT_A_TIME = 20;

const panel = find("#inbox", HTMLElement);
const list = find("#approvals", HTMLElement);
const more = find("#more", HTMLButtonElement);

/** The runs that have cards, each with the last of its events that was read.
 * @type {Map<string, { cards: RunCards, seq: number }>} */
const shown = new Map();
let runsWanted = RUNS_AT_A_TIME;

/** @param {() => Promise<void>} refresh */
export function setUpInbox(refresh) {
  more.addEventListener("click", () => {
    runsWanted += RUNS_AT_A_TIME;
    refresh();
  });
  find("#clear", HTMLButtonElement).addEventListener("click", () => {
    shown.clear();
    list.replaceChildren();
    refresh();
  });
}

/** @param {() => Promise<void>} onDecided */
export async function refreshInbox(onDecided) {
  const { runs, hasMore } = await readParkedRuns();
  const waiting = runs.filter((run) => questionsOf(run).length).sort((a, b) => a.updated_ms - b.updated_ms);
  const calls = waiting.flatMap(questionsOf).length;
  const among = hasMore ? ", and more in older runs" : "";
  setText(find("#inbox-count", HTMLElement), `${calls || "none"} waiting${among}`);
  setText(find("#to-inbox", HTMLElement), calls ? `Approvals (${calls})` : "Approvals");
  document.title = calls ? `(${calls}) turnhost` : "turnhost";
  if (panel.hidden) return;

  for (const { run } of waiting.slice(0, runsWanted)) {
    if (!shown.has(run)) shown.set(run, { cards: new RunCards(onDecided, { namesRun: true }), seq: 0 });
  }
  more.hidden = waiting.every(({ run }) => shown.has(run));
  for (const [id, entry] of shown) {
    const parked = waiting.find(({ run }) => run === id);
    if (!parked && entry.cards.shown.every((card) => card.isSettled)) continue;
    try {
      await refreshCards(parked ?? (await get(`runs/${id}`)), entry);
    } catch (error) {
      // One run that is gone or damaged must not keep the others from being decided.
      if (!(error instanceof Refusal)) throw error;
    }
    if (shown.get(id) !== entry) return;
    for (const card of entry.cards.shown) if (!card.item.isConnected) card.appendTo(list);
  }
}

/** Runs that are parked for a budget or a result must not push out those that are parked for a person. */
async function readParkedRuns() {
  /** @param {string} filter @returns {Promise<Page>} */
  const read = (filter) => get(`runs?${filter}&limit=${PARKED_RUNS_MAX}`);
  const newest = await read("status=parked");
  const asking = newest.next ? [await read("reason=approval"), await read("reason=unknown_outcome")] : [];
  const byId = new Map([newest, ...asking].flatMap(({ runs }) => runs).map((run) => [run.run, run]));
  return { runs: [...byId.values()], hasMore: asking.some(({ next }) => next) };
}

/** Only a call that has left the pending ones needs the run's events.
 * @param {Run} run @param {{ cards: RunCards, seq: number }} entry */
async function refreshCards(run, entry) {
  const open = questionsOf(run).map(({ call }) => entry.cards.card(call));
  if (entry.cards.shown.some((card) => !card.isSettled && !(card.isOpen && open.includes(card)))) {
    for await (const event of events(run.run, entry.seq)) {
      entry.seq = event.seq ?? entry.seq;
      entry.cards.observe(event);
    }
  }
  await entry.cards.update(run);
}
