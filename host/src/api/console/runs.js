// The list of runs. Its search, filter and page are in the address, so that a reload or a link keeps them.

/** @import { Page, Run } from "./api.js" */
import { get, Refusal } from "./api.js";
import { arrange, element, find, labelsOf, setText, showStatus, timeOf, titleOf } from "./page.js";

const PAGE_RUNS = 20;
const LABEL = /(?<!\S)label:(?:"([^"]*)"|(\S+))/g;

const search = find("#search", HTMLInputElement);
const filter = find("#filter", HTMLSelectElement);
const list = find("#runs", HTMLElement);
const newest = find("#newest", HTMLButtonElement);
const older = find("#older", HTMLButtonElement);

const inAddress = (/** @type {string} */ name) => new URLSearchParams(location.search).get(name) ?? "";

/** @param {() => Promise<void>} refresh */
export function setUpRuns(refresh) {
  const goTo = (before = "") => {
    const query = queryOf([
      ["q", search.value],
      ["status", filter.value],
      ["before", before],
    ]);
    history.replaceState(null, "", `${location.pathname}${query && "?"}${query}${location.hash}`);
    refresh();
  };
  const fillIn = () => {
    search.value = inAddress("q");
    filter.value = inAddress("status");
  };
  search.addEventListener("input", () => goTo());
  filter.addEventListener("change", () => goTo());
  newest.addEventListener("click", () => goTo());
  older.addEventListener("click", () => goTo(older.value));
  addEventListener("popstate", fillIn);
  fillIn();
}

/** @param {string | null} openRun */
export async function refreshRuns(openRun) {
  const [status = "", reason = ""] = inAddress("status").split(":");
  const labels = [...inAddress("q").matchAll(LABEL)].map((match) => ["label", match[1] ?? match[2] ?? ""]);
  const fields = { q: inAddress("q").replace(LABEL, "").trim(), status, reason, before: inAddress("before") };
  /** @type {Page} */
  let page = { runs: [], next: null };
  let problem = "";
  try {
    page = await get(`runs?limit=${PAGE_RUNS}&${queryOf([...Object.entries(fields), ...labels])}`);
  } catch (error) {
    if (!(error instanceof Refusal && [400, 404, 413].includes(error.status))) throw error;
    problem = error.message;
  }
  setText(find("nav .problem", HTMLElement), problem);
  arrange(
    list,
    page.runs.map((run) => listItem(run, run.run === openRun)),
  );
  newest.hidden = !fields.before;
  older.hidden = !page.next;
  older.value = page.next ?? "";
  find("#pages", HTMLElement).hidden = !fields.before && !page.next;
}

/** Empty values are left out. @param {string[][]} pairs */
function queryOf(pairs) {
  return new URLSearchParams(pairs.filter(([, value]) => value)).toString();
}

/** @param {Run} run @param {boolean} isOpen */
function listItem(run, isOpen) {
  let item = document.getElementById(run.run);
  if (!item) {
    const facts = element("span", {}, timeOf(run));
    const link = element(
      "a",
      { href: `#run=${run.run}` },
      element("div", {}, titleOf(run)),
      labelsOf(run),
      element("div", { class: "row quiet" }, facts, element("span", { class: "status" })),
    );
    item = element("li", { id: run.run }, link);
  }
  item.firstElementChild?.setAttribute("aria-current", `${isOpen}`);
  for (const status of item.querySelectorAll("span")) if (status.matches(".status")) showStatus(status, run);
  return item;
}
