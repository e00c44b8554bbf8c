// The calls that wait for a person, each with all of what would run.

/** @import { Approval, Page, Run } from "./api.js" */
import { get, post } from "./api.js";
import { act, arrange, describe, element, exactly, find, setText, titleOf } from "./page.js";

const RUNS_SHOWN_MAX = 20;
const PAGES_READ_MAX = 5;

const list = find("#approvals", HTMLElement);
/** Each run's cards by call, as of its last change. @type {Map<string, Map<string, Element>>} */
let cards = new Map();

/** @param {() => Promise<void>} onDecided */
export async function refreshInbox(onDecided) {
  const { runs, isAll } = await waitingRuns();
  /** @type {typeof cards} */
  const next = new Map();
  for (const run of runs) {
    const key = `${run.run} ${run.updated_ms}`;
    next.set(key, cards.get(key) ?? (await cardsOf(run, onDecided)));
  }
  cards = next;
  const shown = runs.flatMap(({ run, updated_ms, pending }) =>
    pending.flatMap(({ call }) => cards.get(`${run} ${updated_ms}`)?.get(call) ?? []),
  );
  arrange(list, shown);
  const count = isAll ? `${shown.length || "none"} waiting` : `${shown.length} among the newest parked runs`;
  setText(find("#inbox-count", HTMLElement), count);
  document.title = shown.length ? `(${shown.length}) turnhost` : "turnhost";
}

/** The oldest first, so that a new card never moves a button from under a finger. */
async function waitingRuns() {
  /** @type {Run[]} */
  const runs = [];
  let before = "";
  for (let pages = 0; pages < PAGES_READ_MAX && runs.length < RUNS_SHOWN_MAX; pages++) {
    /** @type {Page} */
    const page = await get(`runs?status=parked&limit=${RUNS_SHOWN_MAX * 2}${before}`);
    runs.push(...page.runs.filter((run) => run.pending.length));
    before = page.next ? `&before=${page.next}` : "";
    if (!before) break;
  }
  return { runs: runs.sort((a, b) => a.updated_ms - b.updated_ms), isAll: !before };
}

/** @param {Run} run @param {() => Promise<void>} onDecided */
async function cardsOf(run, onDecided) {
  /** @type {{ approvals: Approval[] }} */
  const { approvals } = await get(`runs/${run.run}/approvals`);
  return new Map(approvals.map((approval) => [approval.call, card(run, approval, onDecided)]));
}

/** @param {Run} run @param {Approval} approval @param {() => Promise<void>} onDecided */
function card(run, approval, onDecided) {
  const reason = element("input", { "aria-label": "Reason", placeholder: "Reason" });
  /** @param {string} label @param {string} style */
  const button = (label, style) => {
    const made = element("button", { type: "button", class: style }, label);
    const decide = async () => {
      const verdict = { decision: label.toLowerCase(), reason: reason.value || null, by: "console" };
      await post(`runs/${run.run}/approvals/${approval.call}`, verdict);
      // Not the next card's button: a second key press must not decide a call that nobody has read.
      find("#inbox-title", HTMLElement).focus({ preventScroll: true });
      await onDecided();
    };
    // The second half of a double click may land on the next card, which has moved up.
    made.addEventListener("click", (event) => event.detail < 2 && act(made, decide));
    return made;
  };
  const question =
    approval.kind === "unknown_outcome"
      ? " began before a crash, and may have had its effect. Run it again? It is for "
      : " needs approval for ";
  const link = element("a", { href: `#run=${run.run}` }, titleOf(run));
  return element(
    "li",
    { class: "card approval" },
    element("p", {}, element("strong", {}, approval.tool), question, link),
    approval.diff ? diff(approval.diff) : element("pre", { class: "code" }, exactly(describe(approval))),
    element("p", { class: "problem", role: "alert" }),
    element("div", { class: "row" }, reason, button("Deny", "danger"), button("Approve", "primary")),
  );
}

/** @param {string} text */
function diff(text) {
  const block = element("pre", { class: "code" });
  for (const [index, line] of text.split(/(?<=\n)/).entries()) {
    const style = index < 2 ? "quiet" : { "+": "added", "-": "removed", "@": "quiet" }[line.charAt(0)];
    block.append(element("span", { class: style ?? "" }, exactly(line)));
  }
  return block;
}
