// Signs in, starts runs, chooses between the inbox and a thread, and keeps the page current.

import { post, Refusal, token } from "./api.js";
import { refreshInbox, setUpInbox } from "./inbox.js";
import { explain, find, setText, submitsPrompt } from "./page.js";
import { refreshRuns, setUpRuns } from "./runs.js";
import { Thread } from "./thread.js";

const REFRESH_MS = 2000;

const signIn = find("#sign-in", HTMLFormElement);
const name = find("#name", HTMLInputElement);
const prompt = find("#prompt", HTMLTextAreaElement);
const offline = find("#offline", HTMLElement);

/** @type {Thread | undefined} */
let thread;
let refreshing = Promise.resolve();
let isRefreshQueued = false;

const fragment = () => new URLSearchParams(location.hash.slice(1));

/** Resolves once the page shows what the server knew at the call. One at a time, so that no old answer wins. */
function refresh() {
  if (isRefreshQueued) return refreshing;
  isRefreshQueued = true;
  refreshing = refreshing.then(async () => {
    isRefreshQueued = false;
    if (!token.get()) return;
    try {
      await thread?.refresh();
      await refreshRuns(fragment().get("run"));
      await refreshInbox(refresh);
      setText(offline, "");
    } catch (error) {
      if (error instanceof Refusal && error.status === 401) return leave("That is not this server's token.");
      setText(offline, `${explain(error).replace(/\.?$/, ".")} This page may be out of date.`);
    }
  });
  return refreshing;
}

/** Shows what the address and the token call for. A token in the address is taken out of it at once. */
function route() {
  const given = fragment().get("token");
  if (given) {
    token.set(given);
    history.replaceState(null, "", location.pathname + location.search);
  }
  const isIn = token.get() !== null;
  signIn.hidden = isIn;
  find("#account", HTMLElement).hidden = find("main", HTMLElement).hidden = !isIn;
  if (!isIn) find("#token", HTMLInputElement).focus();

  const run = isIn && fragment().get("run");
  thread?.close();
  thread = run ? new Thread(run, refresh) : undefined;
  find("#thread", HTMLElement).hidden = !thread;
  find("#inbox", HTMLElement).hidden = Boolean(thread);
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
find("#sign-out", HTMLButtonElement).addEventListener("click", () => {
  token.forget();
  location.reload();
});
name.value = localStorage.getItem("name") ?? "";
name.addEventListener("input", () => localStorage.setItem("name", name.value));

submitsPrompt(prompt, find("#start button", HTMLButtonElement), async (text, headers) => {
  const ask = find("#careful", HTMLInputElement).checked ? ["write", "edit", "shell"] : [];
  const { run } = await post("runs", { prompt: text, ask }, headers);
  location.hash = `run=${run}`;
});

setUpRuns(refresh);
setUpInbox(refresh);
addEventListener("hashchange", route);
route();
for (;;) {
  await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  await refresh();
}
