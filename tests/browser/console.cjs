// Uses the console in Chromium, as people would. The suite `api::console` starts the server and plays the model.
// Arguments: a scenario, the server's address, its token, and the markup that the model and its tools give.
// A line on stdout tells the suite to do its next part.

const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

/** @typedef {import("playwright-core").Page} Page */
/** @typedef {import("playwright-core").Locator} Locator */
/** @typedef {(fragment?: string) => Promise<Page>} NewTab */

const [scenario = "", url = "", token = "", markup = ""] = process.argv.slice(2);
const HANG_MS = 120_000;

/** Presses Tab until `target` has the focus. @param {Locator} target */
async function tabTo(target) {
  await target.waitFor();
  for (let presses = 0; presses < 50; presses++) {
    if (await target.evaluate((it) => it === document.activeElement)) return;
    await target.page().keyboard.press("Tab");
  }
  assert.fail(`the keyboard does not reach ${target}`);
}

/** @param {Locator} target */
async function pressByKeyboard(target) {
  await tabTo(target);
  await enabled(target).waitFor();
  await target.page().keyboard.press("Enter");
}

/** @param {Locator} target */
function enabled(target) {
  return target.and(target.page().locator(':not([aria-disabled="true"])'));
}

/** @param {Page | Locator} within @param {string} name */
function button(within, name) {
  return within.getByRole("button", { name, exact: true });
}

/** @param {Page} page @param {string} status */
function statusIs(page, status) {
  return page.locator("#thread-status").getByText(status, { exact: true }).waitFor();
}

/** Waits until the page has brought itself up to date twice. @param {Page} page */
async function refreshes(page) {
  for (const _ of [1, 2]) await page.waitForResponse(/status=parked&limit/);
}

/** Calls the API as a program would. @param {string} path @param {object} [body] */
async function api(path, body) {
  const headers = { authorization: `Bearer ${token}` };
  const response = await fetch(`${url}/v1/${path}`, {
    method: body ? "POST" : "GET",
    headers,
    body: JSON.stringify(body),
  });
  const text = await response.text();
  assert.ok(response.ok, text);
  return path.endsWith("/events") ? text : JSON.parse(text);
}

/** Starts a run, waits until it stops, and gives its id. @param {object} request @returns {Promise<string>} */
async function settled(request) {
  const { run } = await api("runs", request);
  await api(`runs/${run}/events`);
  return run;
}

/** Holds back a page's requests from its next one on. Gives what lets them go.
 * @param {Page} page @param {RegExp} address */
async function holdBack(page, address) {
  let release = () => {};
  const isReleased = new Promise((resolve) => {
    release = () => resolve(undefined);
  });
  await page.route(address, (route) => isReleased.then(() => route.continue()));
  await page.waitForRequest(address);
  return release;
}

/** @param {Page} page */
async function signIn(page) {
  await button(page, "Sign out").click();
  await page.getByLabel("Token").waitFor();
  await page.keyboard.type("wrong\n");
  await page.getByText("That is not this server's token.").waitFor();
  await page.keyboard.type(`${token}\n`);
  await page.getByText("none waiting").waitFor();
}

/** @param {Page} page */
async function approveByKeyboard(page) {
  await page.keyboard.type(`Greet ${markup}`);
  await page.keyboard.press("Tab");
  await page.keyboard.press("Space");
  await pressByKeyboard(page.getByRole("button", { name: "Start" }));

  const write = page.locator(".approval", { hasText: "b/page.html" });
  assert.equal(await write.locator(".added").textContent(), `+${markup}\n`);
  await pressByKeyboard(write.getByRole("button", { name: "Approve" }));

  const show = page.locator(".approval", { hasText: "cat page.html" });
  const remove = page.locator(".approval", { hasText: "rm page.html" });
  assert.equal(await remove.locator("pre").textContent(), "command: rm page.html #\\u{202e} sl");
  await tabTo(remove.getByLabel("Reason"));
  await page.keyboard.type("keep it");
  // What is being typed outlives a refresh of the inbox.
  await refreshes(page);
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await remove.getByText("Denied by console (keep it). It did not run.").waitFor();
  await pressByKeyboard(show.getByRole("button", { name: "Approve" }));
}

/** @param {Page} page */
async function readTheReply(page) {
  await statusIs(page, "completed");
  assert.equal(await page.locator(".reply").textContent(), `Done: ${markup}`);
  await page.locator(".totals", { hasText: "3,000 in · 300 out · $0.0084" }).waitFor();
  assert.equal(await page.locator("[data-kind=model] .bar").count(), 3);

  const shown = page.locator(".timeline details", { hasText: "cat page.html" });
  await pressByKeyboard(shown.locator("summary"));
  assert.ok((await shown.locator("pre").nth(1).textContent())?.includes(markup));
  assert.equal(await page.locator("main img, main script, main b").count(), 0);
  assert.equal(await page.evaluate(() => "injected" in window), false);
}

/** @param {Page} page */
async function watchAndCancelOnAPhone(page) {
  await page.setViewportSize({ width: 320, height: 640 });
  await page.getByLabel("New run").fill(`Think about ${"x".repeat(300)}`);
  await page.getByRole("button", { name: "Start" }).click();
  await page.locator(".prompt", { hasText: "x".repeat(300) }).waitFor();
  console.log("watching");
  // The model never ends this reply, so the text can only have come as deltas.
  await page.locator(".draft", { hasText: `So far ${markup}` }).waitFor();
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
  await page.getByRole("button", { name: "Cancel run" }).click();
  await statusIs(page, "cancelled");
}

/** @param {Page} page */
async function findARunAgain(page) {
  await page.getByLabel("Status").selectOption("completed");
  await page.locator("#runs a", { hasText: "Think about" }).waitFor({ state: "detached" });
  assert.equal(page.url(), `${url}/?status=completed`);
  await page.locator("#runs a", { hasText: `Greet ${markup}` }).click();
  await page.locator(".timeline", { hasText: "shell, by http:console" }).waitFor();
}

/** @param {NewTab} newTab */
async function basics(newTab) {
  const page = await newTab();
  for (const step of [signIn, approveByKeyboard, readTheReply, watchAndCancelOnAPhone]) await step(page);
  await findARunAgain(await newTab());
}

/** Each run asks about `echo one` and `echo two` at once. @param {NewTab} newTab */
async function twoApprovers(newTab) {
  const first = await settled({ prompt: "First", ask: ["shell"] });
  const second = await settled({ prompt: "Second", ask: ["shell"] });
  const [ann, bo] = [await newTab(), await newTab()];
  await ann.getByLabel("Your name").fill("Ann");
  await bo.getByLabel("Your name").fill("Bo");
  const card = (/** @type {Page} */ page, /** @type {number} */ index) =>
    page.locator(".approval").nth(index);
  const pendingOf = async (/** @type {string} */ run) => (await api(`runs/${run}`)).pending.length;
  const clickInPlace = () => ann.mouse.down().then(() => ann.mouse.up());

  // Ann's pointer rests on a card that Bo decides. The run stays parked, so no event tells of it yet.
  await enabled(button(card(ann, 3), "Approve")).waitFor();
  await button(card(ann, 0), "Approve").hover();
  const places = () =>
    ann.locator(".approval").evaluateAll((all) => all.map((it) => it.getBoundingClientRect().y));
  const before = await places();
  await button(card(bo, 0), "Deny").click();
  await card(ann, 0).getByText("Denied by Bo. It did not run.").waitFor();
  assert.deepEqual(await places(), before);
  await clickInPlace();
  await refreshes(ann);
  assert.equal(await pendingOf(first), 1);

  // Ann's page hears nothing while Bo approves and the command runs.
  const comeBack = await holdBack(ann, /v1\/runs\?/);
  await button(card(bo, 1), "Approve").click();
  await card(bo, 1).getByText("Approved by Bo. It ran.").waitFor();
  await Promise.all([ann.waitForResponse(/approvals\//), button(card(ann, 1), "Deny").click()]);
  comeBack();
  const notice = card(ann, 1).getByText("Your denial came too late. Approved by Bo. It ran.");
  await notice.waitFor();
  await refreshes(ann);
  assert.ok(await notice.isVisible());
  assert.deepEqual(await places(), before);

  // If a card does come to lie under a resting pointer, it takes no click.
  const box = await button(card(ann, 2), "Approve").boundingBox();
  assert.ok(box);
  await ann.mouse.move(box.x + 9, box.y + 9 - ((before[2] ?? 0) - (before[0] ?? 0)));
  await button(ann, "Clear decided").press("Enter");
  await enabled(button(card(ann, 0).filter({ hasText: "Second" }), "Approve")).waitFor();
  await clickInPlace();
  await card(ann, 0).getByText("This card moved under the pointer").waitFor();
  assert.equal(await pendingOf(second), 2);
  await clickInPlace();
  await card(bo, 2).getByText("Approved by Ann. It will run.").waitFor();
}

/** The run asks about a write of the file `a`. @param {NewTab} newTab */
async function twoInAThread(newTab) {
  const run = await settled({ prompt: "Write it", ask: ["write"] });
  const [ann, bo] = [await newTab(), await newTab(`run=${run}`)];
  const card = (/** @type {Page} */ page) => page.locator("#thread .approval");

  // Ann's card comes late, and is clicked the moment that it does.
  await ann.evaluate(() => {
    const observer = new MutationObserver(() => {
      const approve = document.querySelector("#thread .approval .primary");
      if (!approve) return;
      observer.disconnect();
      approve.dispatchEvent(new MouseEvent("click"));
    });
    observer.observe(document, { childList: true, subtree: true });
  });
  const [showCard] = await Promise.all([holdBack(ann, /events\?after=0/), ann.goto(`${url}/#run=${run}`)]);
  await refreshes(ann);
  showCard();
  await card(ann).waitFor();
  await refreshes(ann);
  assert.equal((await api(`runs/${run}`)).pending.length, 1);

  // Ann's page learns that the run is over before it has the events.
  const [sendRuns, sendEvents] = [await holdBack(ann, /v1\/runs\?/), await holdBack(ann, /events\?/)];
  await button(card(bo), "Approve").click();
  await statusIs(bo, "completed");
  await Promise.all([ann.waitForResponse(/approvals\//), button(card(ann), "Deny").click()]);
  sendRuns();
  await statusIs(ann, "completed");
  assert.equal(await card(ann).locator(".outcome").textContent(), "Your denial came too late.");
  sendEvents();
  await card(ann).getByText("Your denial came too late. Approved by console. It ran.").waitFor();
}

/** The server allows one step, and a caller up to three. @param {NewTab} newTab */
async function conversation(newTab) {
  const { sandbox } = await api("sandboxes", {});
  await api(`sandboxes/${sandbox}/exec`, { command: ["sh", "-c", "touch kept; chmod 644 kept"] });
  const run = await settled({ prompt: "Write the page", sandbox });
  const page = await newTab(`run=${run}`);
  await statusIs(page, "parked: budget");
  await page.getByLabel("Message").fill("Keep it short");
  await button(page, "Steer").click();
  await page.getByText("The model gets it with its next call.").waitFor();

  const steps = page.getByLabel("Steps in all");
  assert.equal(await steps.inputValue(), "2");
  await steps.fill("4");
  await button(page, "Resume").click();
  await page.getByRole("alert").getByText("above this server's limit of 3").waitFor();
  await steps.fill("3");
  await button(page, "Resume").click();
  await statusIs(page, "completed");
  await page.locator(".timeline", { hasText: "Keep it short" }).waitFor();

  await page.getByLabel("Message").fill("And a title?");
  await page.keyboard.press("Control+Enter");
  await page.locator(".reply", { hasText: "It has one." }).waitFor();
  await page.reload();
  await page.locator(".reply", { hasText: "It has one." }).waitFor();
  const said = await page.locator(".prompt, .reply").allTextContents();
  assert.deepEqual(said, ["Write the page", "Written.", "And a title?", "It has one."]);

  await page.getByText("3 changed files").click();
  await page.getByText('cannot carry the permissions that changed on these: "kept"').waitFor();
  await page.getByText("<b>é.bin added, binary").waitFor();
  await page.getByText("page.html added, +1 −0").click();
  assert.equal(await page.locator(".changes .added").textContent(), `+${markup}\n`);
  assert.equal(await page.locator("main img, main script, main b").count(), 0);
}

/** Each run asks about a write of 3,000 lines. @param {NewTab} newTab */
async function crowd(newTab) {
  const start = "Please look through the quarterly report and reconcile the ledger of customer";
  const request = (/** @type {number} */ n) => ({
    prompt: `${start} c${n}`,
    ask: ["write"],
    labels: { team: `t${n % 25}` },
  });
  const oldest = await settled(request(0));
  await Promise.all(Array.from({ length: 50 }, (_, n) => settled(request(n + 1))));
  const page = await newTab();
  await page.getByText("51 waiting").waitFor();
  // A stand-in for a full page of newer runs that are parked for something else.
  await page.route(/status=parked&limit/, (route) => route.fulfill({ json: { runs: [], next: oldest } }));
  await refreshes(page);
  assert.equal(await page.locator("#inbox-count").textContent(), "51 waiting");
  const cards = page.locator(".approval");
  await cards.nth(19).waitFor();
  assert.match((await cards.first().getByRole("link").textContent()) ?? "", / c0$/);
  assert.ok(((await cards.first().boundingBox())?.height ?? Infinity) < 400);
  assert.equal(await button(page, "Approve").count(), 0);
  await button(page, "Show more").click();
  await cards.nth(39).waitFor();

  const listed = page.locator("#runs a");
  await page.getByLabel("Status").selectOption("parked: approval");
  await page.getByLabel("Search").fill("ledger label:team=t0");
  await listed.nth(3).waitFor({ state: "detached" });
  await page.reload();
  await listed.nth(2).waitFor();
  assert.equal(await listed.count(), 3);
  assert.equal(await page.getByLabel("Search").inputValue(), "ledger label:team=t0");
  assert.equal(await page.getByLabel("Status").inputValue(), "parked:approval");
  await page.getByLabel("Search").fill("C0");
  await listed.nth(1).waitFor({ state: "detached" });
  const title = listed.getByText(`${start} c0`);
  assert.ok(
    await title.evaluate((it) => it.scrollWidth <= it.clientWidth && it.scrollHeight <= it.clientHeight),
  );
  assert.equal(await listed.locator(".label").textContent(), "team=t0");

  await title.click();
  const card = page.locator("#thread .approval");
  await page.locator("#inbox").waitFor({ state: "hidden" });
  await button(card, "Show all 3,003 lines").click();
  assert.equal(await card.locator(".added").count(), 3000);
  await button(card, "Approve").click();
  await card.getByText("Approved by console. It ran.").waitFor();
  assert.equal((await api(`runs/${oldest}`)).pending.length, 0);
}

/** The suite kills the server during two runs' commands, and starts it again. @param {NewTab} newTab */
async function crash(newTab) {
  const approved = await newTab(`run=${await settled({ prompt: "Ask\n".repeat(30), ask: ["shell"] })}`);
  await button(approved, "Approve").click();
  const plain = await newTab(`run=${(await api("runs", { prompt: "Go" })).run}`);
  const row = (/** @type {Page} */ page, /** @type {string} */ result) =>
    page.locator(".timeline summary").getByText(result, { exact: true });
  for (const page of [approved, plain]) await row(page, "running").waitFor();
  console.log("kill it");

  await approved.setViewportSize({ width: 320, height: 480 });
  await approved.evaluate(() => scrollTo(0, document.body.scrollHeight));
  const notice = approved.getByText("The server does not answer. This page may be out of date.");
  await notice.waitFor();
  assert.ok(await approved.evaluate(() => scrollY > 100));
  assert.equal((await notice.boundingBox())?.y, 0);
  console.log("start it");

  await notice.waitFor({ state: "hidden" });
  await statusIs(approved, "parked: unknown outcome");
  await statusIs(plain, "completed");
  for (const page of [approved, plain]) {
    await row(page, "unknown").waitFor();
    assert.equal(await row(page, "running").count(), 0);
  }
  const card = approved.locator(".approval", { hasText: "began before a crash" });
  await button(card, "Deny").click();
  await card.getByText("Denied by console. It began, and its outcome is unknown.").waitFor();
}

/** @param {NewTab} newTab */
async function lanes(newTab) {
  const page = await newTab();
  await page.locator("#runs").getByText("By a program").click();
  await page.getByText("an agent program, with no per-call approvals and no recovery in mid-turn").waitFor();
  await page.locator(".timeline [data-kind=tool]", { hasText: "agent" }).waitFor();
  await page.locator("#runs").getByText("By a loop").click();
  await page.locator("#thread-facts", { hasText: "grants prompts, tools" }).waitFor();
}

/** @param {NewTab} newTab */
async function service(newTab) {
  const schema = { type: "object" };
  const tools = [{ name: "refund", description: "Refunds an order.", schema }];
  const labels = { customer: markup };
  const run = await settled({ prompt: "Refund it", tools, ask: ["refund"], output_schema: schema, labels });
  const page = await newTab(`run=${run}`);
  await button(page, "Approve").click();
  await statusIs(page, "parked: tool result");
  await page.getByText("Approved by console. It waits for its caller's result.").waitFor();
  await page.locator("[data-kind=waiting]", { hasText: "order: 42" }).waitFor();
  await page.getByRole("link", { name: "Approvals", exact: true }).waitFor();
  assert.equal(await button(page, "Resume").count(), 0);

  await api(`runs/${run}/results/${(await api(`runs/${run}`)).pending[0].call}`, { output: "Refunded." });
  await statusIs(page, "completed");
  await page.locator("[data-kind=waiting]").waitFor({ state: "detached" });
  assert.deepEqual(JSON.parse((await page.locator(".output").textContent()) ?? ""), { note: markup });
  assert.equal(await page.locator(".turn .label").textContent(), `customer=${markup}`);
}

async function main() {
  const browser = await chromium.launch({ executablePath: process.env.TEST_CHROMIUM ?? "" });
  /** @type {string[]} */
  const faults = [];
  /** @type {NewTab} */
  const newTab = async (fragment) => {
    const page = await browser.newPage();
    page.setDefaultTimeout(HANG_MS);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (line) => {
      // These refusals, and a server that is away, are meant to happen.
      const isMeant = /status of 40[139] |net::ERR_/.test(line.text());
      if (line.type() === "error" && !isMeant) faults.push(line.text());
    });
    page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
    await page.goto(`${url}/#token=${token}`);
    await button(page, "Sign out").waitFor();
    if (fragment) await page.goto(`${url}/#${fragment}`);
    return page;
  };
  const play = { basics, twoApprovers, twoInAThread, conversation, crowd, crash, lanes, service }[scenario];
  assert.ok(play, `there is no scenario ${scenario}`);
  try {
    await play(newTab);
    assert.deepEqual(faults, []);
  } catch (error) {
    console.error(new Set(faults));
    for (const page of browser.contexts().flatMap((context) => context.pages())) {
      console.error((await page.locator("body").ariaSnapshot()).slice(0, 4000));
    }
    throw error;
  } finally {
    await browser.close();
  }
}

main();
