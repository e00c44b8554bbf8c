// Signs in, lists and starts runs, and keeps the page current.

/** @import { Page, Run } from "./api.js" */
import { get, post, Refusal, token } from "./api.js";
import { refreshInbox } from "./inbox.js";
import { act, arrange, element, find, setText, showStatus, titleOf } from "./page.js";
import { openRun } from "./run.js";

const REFRESH_MS = 2000;
const PAGE_RUNS = 20;

const signIn = find("#sign-in", HTMLFormElement);
const signOut = find("#sign-out", HTMLButtonElement);
const start = find("#start", HTMLFormElement);
const prompt = find("#prompt", HTMLTextAreaElement);
const filter = find("#filter", HTMLSelectElement);
const runs = find("#runs", HTMLElement);
const [newer, older] = [find("#newer", HTMLButtonElement), find("#older", HTMLButtonElement)];

/** The `before` of each page on the way to this one. @type {string[]} */
const cursors = [];
/** Stays the same until the form changes, so that trying again after a lost answer starts no second run. */
let requestKey = "";
let refreshing = Promise.resolve();

const fragment = () => new URLSearchParams(location.hash.slice(1));

/** One at a time, so that an old answer never replaces a newer one. */
function refresh() {
  refreshing = refreshing.then(async () => {
    if (!token.get()) return;
    try {
      await refreshRuns();
      await refreshInbox(refresh);
      setText(find("#offline", HTMLElement), "");
    } catch (error) {
      const isRefusal = error instanceof Refusal;
      if (isRefusal && error.status === 401) return leave("That is not this server's token.");
      setText(find("#offline", HTMLElement), isRefusal ? error.message : "The server does not answer.");
    }
  });
  return refreshing;
}

async function refreshRuns() {
  const query = Object.entries({ limit: `${PAGE_RUNS}`, status: filter.value, before: cursors.at(-1) ?? "" });
  /** @type {Page} */
  const page = await get(`runs?${new URLSearchParams(query.filter(([, value]) => value))}`);
  arrange(runs, page.runs.map(listItem));
  newer.hidden = !cursors.length;
  older.hidden = !page.next;
  older.value = page.next ?? "";
  find("#pages", HTMLElement).hidden = !cursors.length && !page.next;
}

/** @param {Run} run */
function listItem(run) {
  let item = document.getElementById(run.run);
  if (!item) {
    const date = new Date(run.created_ms);
    const isToday = date.toDateString() === new Date().toDateString();
    const time = date.toLocaleString([], isToday ? { timeStyle: "short" } : { dateStyle: "medium" });
    const link = element(
      "a",
      { href: `#run=${run.run}` },
      element("div", { class: "clipped" }, titleOf(run)),
      element("div", { class: "row quiet" }, element("span", {}, time), element("span", { class: "status" })),
    );
    item = element("li", { id: run.run }, link);
  }
  item.firstElementChild?.setAttribute("aria-current", `${fragment().get("run") === run.run}`);
  for (const status of item.querySelectorAll("span")) if (status.matches(".status")) showStatus(status, run);
  return item;
}

/** Shows what the address and the token call for. A token in the address is taken out of it at once. */
function route() {
  const given = fragment().get("token");
  if (given) {
    token.set(given);
    history.replaceState(null, "", location.pathname);
  }
  const isIn = token.get() !== null;
  signIn.hidden = isIn;
  signOut.hidden = find("main", HTMLElement).hidden = !isIn;
  if (!isIn) find("#token", HTMLInputElement).focus();
  openRun(isIn ? fragment().get("run") : null, refresh);
  refresh();
}

/** @param {string} reason */
function leave(reason) {
  token.forget();
  setText(find("#sign-in .problem", HTMLElement), reason);
  route();
}

signIn.addEventListener("submit", (event) => {
  event.preventDefault();
  token.set(find("#token", HTMLInputElement).value.trim());
  signIn.reset();
  route();
  prompt.focus();
});
signOut.addEventListener("click", () => {
  token.forget();
  location.reload();
});

start.addEventListener("input", () => {
  requestKey = "";
});
start.addEventListener("submit", (event) => {
  event.preventDefault();
  act(find("#start button", HTMLButtonElement), async () => {
    // `randomUUID` exists only on secure pages.
    requestKey ||= `console-${crypto.getRandomValues(new Uint32Array(4)).join("-")}`;
    const ask = find("#careful", HTMLInputElement).checked ? ["write", "edit", "shell"] : [];
    const { run } = await post("runs", { prompt: prompt.value, ask }, { "idempotency-key": requestKey });
    prompt.value = requestKey = "";
    cursors.length = 0;
    location.hash = `run=${run}`;
  });
});
prompt.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) start.requestSubmit();
});

filter.addEventListener("change", () => {
  cursors.length = 0;
  refresh();
});
newer.addEventListener("click", () => {
  cursors.pop();
  refresh();
});
older.addEventListener("click", () => {
  if (cursors.at(-1) !== older.value) cursors.push(older.value);
  refresh();
});

addEventListener("hashchange", route);
route();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  await refresh();
}
