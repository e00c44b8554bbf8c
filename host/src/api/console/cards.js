// A card for each call that waits, with all of what would run. It stays once the call is decided, and says how.

/** @import { Approval, Decision, Run, RunEvent } from "./api.js" */
import { get, isOver, post, questionsOf, Refusal } from "./api.js";
import { act, coloured, count, describe, element, exactly, find, setText, titleOf } from "./page.js";

const UNFOLDED_LINES_MAX = 25;
const UNFOLDED_CHARS_MAX = 3000;
/** How long Approve ignores clicks once a card has new text. Nobody reads that fast. */
const READING_MS = 700;

/** @type {Record<string, string>} */
const QUESTIONS = {
  approval: "needs approval",
  unknown_outcome: "began before a crash, may have had its effect, and needs approval to run again",
};
/** What became of a call, by the status of its result. @type {Record<string, string>} */
const PROGRESS = {
  running: "It has begun.",
  deferred: "It waits for its caller's result.",
  ok: "It ran.",
  error: "It ran, and failed.",
  interrupted: "It began, and was stopped.",
  timed_out: "It began, and ran out of time.",
  unknown: "It began, and its outcome is unknown.",
};

/** What the mouse was last moved onto, as opposed to what has slid beneath it since. @type {EventTarget | null} */
let aimedAt = null;
let lastPoint = "";
addEventListener("pointermove", ({ target, screenX, screenY }) => {
  if (lastPoint !== `${screenX} ${screenY}`) aimedAt = target;
  lastPoint = `${screenX} ${screenY}`;
});

/** The cards of one run. Give it the run's events in order, and its description whenever that is read. */
export class RunCards {
  /** @type {Map<string, Card>} */
  #cards = new Map();
  /** What the diffs were last read for. An earlier call's denial changes them. */
  #version = "";
  #onDecided;
  #namesRun;

  /** @param {() => Promise<void>} onDecided @param {{ namesRun: boolean }} options */
  constructor(onDecided, { namesRun }) {
    this.#onDecided = onDecided;
    this.#namesRun = namesRun;
  }

  /** The cards that have something to show. */
  get shown() {
    return [...this.#cards.values()].filter((card) => card.item.hasChildNodes());
  }

  /** It is empty until its call is found pending. @param {string} call */
  card(call) {
    const card = this.#cards.get(call) ?? new Card(call, this.#onDecided);
    this.#cards.set(call, card);
    return card;
  }

  /** @param {RunEvent} event */
  observe(event) {
    if (event.type === "approval.requested") this.card(event.call);
    if ("call" in event) this.#cards.get(event.call)?.observe(event);
  }

  /** @param {Run} run */
  async update(run) {
    const questions = questionsOf(run);
    const version = JSON.stringify([run.updated_ms, questions.map(({ call, kind }) => [call, kind])]);
    if (questions.length && version !== this.#version) {
      /** @type {{ approvals: Approval[] }} */
      const { approvals } = await get(`runs/${run.run}/approvals`);
      for (const approval of approvals) this.card(approval.call).show(run, approval, this.#namesRun);
    }
    this.#version = version;
    for (const card of this.#cards.values()) card.update(run);
  }
}

class Card {
  item = element("li");
  /** Whether it waits for a person. */
  isOpen = false;
  /** Whether nothing more will happen to its call. */
  isSettled = false;

  #call;
  #onDecided;
  #run = "";
  #kind = "";
  #text = "";
  #render = exactly;
  /** @type {Decision | undefined} */
  #decision;
  /** A key of `PROGRESS`, or another status. */
  #progress = "";
  /** The decision that was made here, and refused because another came first. */
  #overruled = "";
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #reading;

  #heading = element("p");
  #body = element("pre");
  #outcome = element("p", { class: "outcome", role: "status", tabindex: "-1" });
  #problem = element("p", { class: "problem", role: "alert" });
  #reason = element("input", { "aria-label": "Reason", placeholder: "Reason" });
  #deny = element("button", { type: "button", class: "danger" }, "Deny");
  #unfold = element("button", { type: "button" });
  #approve = element("button", { type: "button", class: "primary" }, "Approve");
  #buttons = element("div", { class: "row" }, this.#reason, this.#deny, this.#unfold, this.#approve);
  #frame = element(
    "div",
    { class: "card approval" },
    this.#heading,
    this.#body,
    element("div", { class: "verdict" }, this.#buttons, this.#outcome),
    this.#problem,
  );

  /** @param {string} call @param {() => Promise<void>} onDecided */
  constructor(call, onDecided) {
    this.#call = call;
    this.#onDecided = onDecided;
    this.#decideWith(this.#deny, "deny");
    this.#decideWith(this.#approve, "approve");
    this.#unfold.addEventListener("click", () => {
      this.#fold("unfolded");
      this.#body.tabIndex = 0;
      this.#body.focus();
    });
  }

  /** @param {Run} run @param {Approval} approval @param {boolean} namesRun */
  show(run, approval, namesRun) {
    this.#run = run.run;
    if (approval.kind !== this.#kind) [this.#kind, this.#text, this.#overruled] = [approval.kind, "", ""];
    const link = namesRun ? [" for ", element("a", { href: `#run=${run.run}` }, titleOf(run))] : [];
    const question = QUESTIONS[approval.kind] ?? QUESTIONS.approval;
    this.#heading.replaceChildren(element("strong", {}, approval.tool), ` ${question}`, ...link);
    if (!this.item.hasChildNodes()) this.item.append(this.#frame);

    const text = approval.diff || describe(approval);
    if (text === this.#text) return;
    this.#text = text;
    this.#render = approval.diff ? coloured : exactly;
    const lines = text.trimEnd().split("\n").length;
    const size = lines > UNFOLDED_LINES_MAX ? count(lines, "line") : count(text.length, "character");
    setText(this.#unfold, `Show all ${size}`);
    const isLong = lines > UNFOLDED_LINES_MAX || text.length > UNFOLDED_CHARS_MAX;
    this.#fold(isLong ? "folded" : "");
  }

  /** Puts it at the end of `list`, where it has yet to be read. @param {Element} list */
  appendTo(list) {
    list.append(this.item);
    this.#leaveTimeToRead();
  }

  /** @param {RunEvent} event */
  observe(event) {
    // A crash can put a second question about the same call.
    if (event.type === "approval.requested") [this.#decision, this.#progress] = [undefined, ""];
    if (event.type === "approval.decided") this.#decision = event;
    if (event.type === "tool.started") this.#progress = "running";
    if (event.type === "tool.deferred") this.#progress = "deferred";
    if (event.type === "tool.completed") this.#progress = event.status;
  }

  /** @param {Run} run */
  update(run) {
    this.#decision ??= run.decided.find(({ call }) => call === this.#call);
    this.isOpen = !this.#decision && questionsOf(run).some(({ call }) => call === this.#call);
    this.isSettled = isOver(run) || !["", "running", "deferred"].includes(this.#progress);
    this.#frame.dataset.state = this.isOpen ? "open" : "closed";
    setText(this.#outcome, this.isOpen ? "" : this.#describeOutcome());
    this.#outcome.classList.toggle("problem", Boolean(this.#overruled));
  }

  #describeOutcome() {
    const { decision, by = "", reason } = this.#decision ?? {};
    const verb = decision === "approve" ? "Approved" : "Denied";
    const skipped = this.#kind === "unknown_outcome" ? "It did not run again." : "It did not run.";
    // The run's description can be ahead of its events, so that it is over does not say whether the call ran.
    const parts = [
      this.#overruled && `Your ${this.#overruled === "deny" ? "denial" : "approval"} came too late.`,
      decision && `${verb} by ${by.replace(/^http:/, "")}${reason ? ` (${reason})` : ""}.`,
      PROGRESS[this.#progress] ??
        (this.#progress || decision === "deny" ? skipped : decision && !this.isSettled && "It will run."),
    ];
    return parts.filter(Boolean).join(" ");
  }

  /** A call cannot be approved while any of it is folded away. @param {"" | "folded" | "unfolded"} state */
  #fold(state) {
    const start = () => this.#text.slice(0, UNFOLDED_CHARS_MAX).split("\n", UNFOLDED_LINES_MAX).join("\n");
    this.#body.replaceChildren(this.#render(state === "folded" ? start() : this.#text));
    this.#body.className = `code ${state}`;
    this.#unfold.hidden = state !== "folded";
    this.#approve.hidden = state === "folded";
    this.#leaveTimeToRead();
  }

  #leaveTimeToRead() {
    this.#approve.ariaDisabled = "true";
    clearTimeout(this.#reading);
    this.#reading = setTimeout(() => this.#approve.removeAttribute("aria-disabled"), READING_MS);
  }

  /** @param {HTMLButtonElement} button @param {string} decision */
  #decideWith(button, decision) {
    const decide = async () => {
      const by = find("#name", HTMLInputElement).value.trim() || "console";
      this.#overruled = "";
      try {
        await post(`runs/${this.#run}/approvals/${this.#call}`, {
          decision,
          kind: this.#kind,
          by,
          reason: this.#reason.value || null,
        });
      } catch (error) {
        if (!(error instanceof Refusal && error.status === 409)) throw error;
        this.#overruled = decision;
      }
      await this.#onDecided();
      // Not the next card's button: a second key press must not decide a call that nobody has read.
      this.#outcome.focus({ preventScroll: true });
    };
    const decideOnce = async () => {
      if (button.ariaDisabled === "true") return;
      await act(button, decide);
      // If it is still open, it has a new question or a problem to read.
      this.#leaveTimeToRead();
    };
    button.addEventListener("click", (event) => {
      if (event.detail > 1) return;
      const isByMouse = "pointerType" in event && event.pointerType === "mouse" && event.detail === 1;
      if (!isByMouse || aimedAt === button) return decideOnce();
      aimedAt = button;
      return setText(this.#problem, "This card moved under the pointer. Read it, and click again.");
    });
  }
}
