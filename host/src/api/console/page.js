// Builds and updates the page. Text only ever enters it as text nodes.

import { Refusal } from "./api.js";

/** Characters that would hide or reorder text, or that look like a plain space. */
const UNSEEN = /((?![ \n\t])[\p{Cc}\p{Cf}\p{Z}\p{Default_Ignorable_Code_Point}])/u;

/** @template {Element} T @param {string} selector @param {new () => T} type @returns {T} */
export function find(selector, type) {
  const found = document.querySelector(selector);
  if (found instanceof type) return found;
  throw new Error(`the page has no ${selector}`);
}

/**
 * @template {keyof HTMLElementTagNameMap} Tag
 * @param {Tag} tag @param {Record<string, string>} attributes @param {(Node | string)[]} children
 */
export function element(tag, attributes = {}, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

/** Leaves unchanged text alone, so that a selection stays and a screen reader does not repeat it.
 * @param {Element} target @param {string} text */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

/** `text` with each unseen character spelled out and marked. @param {string} text */
export function exactly(text) {
  const spelled = document.createDocumentFragment();
  for (const [index, part] of text.split(UNSEEN).entries()) {
    spelled.append(index % 2 ? element("mark", {}, `\\u{${part.codePointAt(0)?.toString(16)}}`) : part);
  }
  return spelled;
}

/** A diff of one file, with its lines coloured. @param {string} text */
export function coloured(text) {
  const lines = document.createDocumentFragment();
  let isInHunk = false;
  for (const line of text.split(/(?<=\n)/)) {
    isInHunk ||= line.startsWith("@@");
    const style = isInHunk ? { "+": "added", "-": "removed", "@": "quiet" }[line.charAt(0)] : "quiet";
    lines.append(element("span", { class: style ?? "" }, exactly(line)));
  }
  return lines;
}

/** @param {number} number @param {string} noun */
export function count(number, noun) {
  return `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
}

/** Every argument in full. @param {import("./api.js").Call} call */
export function describe(call) {
  const lines = Object.entries(call.arguments).map(
    ([name, value]) => `${name}: ${typeof value === "string" ? value : JSON.stringify(value)}`,
  );
  return lines.join("\n");
}

/**
 * Makes `list` hold `items` in order, and touches no item that stays, so that focus and typing survive.
 * @param {Element} list @param {Element[]} items
 */
export function arrange(list, items) {
  for (const child of [...list.children]) if (!items.includes(child)) child.remove();
  for (const [index, item] of items.entries()) {
    if (list.children[index] !== item) list.insertBefore(item, list.children[index] ?? null);
  }
}

/**
 * Does what `button` asks for, once at a time, and shows a failure in the card that holds it.
 * @param {HTMLButtonElement} button @param {() => Promise<void>} action
 */
export async function act(button, action) {
  const problem = button.closest(".card")?.querySelector(".problem");
  if (!problem || button.ariaDisabled === "true") return;
  // A button that is truly disabled would lose the keyboard's focus.
  button.ariaDisabled = "true";
  setText(problem, "");
  await action().catch((error) => setText(problem, explain(error)));
  button.ariaDisabled = "false";
}

/** @param {unknown} error */
export function explain(error) {
  return error instanceof Refusal ? error.message : "The server does not answer.";
}

/** @param {import("./api.js").Run} run */
export function timeOf(run) {
  const date = new Date(run.created_ms);
  const isToday = date.toDateString() === new Date().toDateString();
  return date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" });
}

/** @param {import("./api.js").Run} run */
export function labelsOf(run) {
  const label = (/** @type {[string, string]} */ pair) => element("span", { class: "label" }, pair.join("="));
  return element("p", { class: "labels" }, ...Object.entries(run.labels ?? {}).map(label));
}

/** @param {import("./api.js").Run} run */
export function titleOf(run) {
  return run.title?.trim() || `Run ${run.run.slice(0, 8)}`;
}

/** @param {HTMLElement} target @param {import("./api.js").Run} run */
export function showStatus(target, { status, reason, interrupted }) {
  const shown = interrupted ? "interrupted" : status;
  target.dataset.status = shown;
  setText(target, reason ? `${shown}: ${reason.replace("_", " ")}` : shown);
}

/**
 * Has the form of `field` give its text to `send`, also at Ctrl+Enter. The idempotency key in `headers` stays the
 * same until the form changes, so that trying again after a lost answer starts no second run.
 * @param {HTMLTextAreaElement} field @param {HTMLButtonElement} button
 * @param {(text: string, headers: Record<string, string>) => Promise<void>} send @param {AbortSignal} [signal]
 */
export function submitsPrompt(field, button, send, signal) {
  let key = "";
  const submit = async () => {
    // `randomUUID` exists only on secure pages.
    key ||= `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
    const text = field.value;
    await send(text, { "idempotency-key": key });
    if (field.value === text) field.value = key = "";
  };
  const onInput = () => {
    key = "";
  };
  const onSubmit = (/** @type {Event} */ event) => {
    event.preventDefault();
    act(button, submit);
  };
  const onKey = (/** @type {KeyboardEvent} */ event) => {
    if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) field.form?.requestSubmit();
  };
  field.form?.addEventListener("input", onInput, { signal });
  field.form?.addEventListener("submit", onSubmit, { signal });
  field.addEventListener("keydown", onKey, { signal });
}
