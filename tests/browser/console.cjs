// Uses the console in Chromium, as a person would. The suite `api::outside` starts the server and plays the
// model. Arguments: the server's address, its token, and the markup that the model and its tools give.

const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

/** @typedef {import("playwright-core").Page} Page */

const [url = "", token = "", markup = ""] = process.argv.slice(2);
const HANG_MS = 120_000;

/** Presses Tab until `target` has the focus. @param {import("playwright-core").Locator} target */
async function tabTo(target) {
  await target.waitFor();
  for (let presses = 0; presses < 50; presses++) {
    if (await target.evaluate((it) => it === document.activeElement)) return;
    await target.page().keyboard.press("Tab");
  }
  assert.fail(`the keyboard does not reach ${target}`);
}

/** @param {import("playwright-core").Locator} target */
async function pressByKeyboard(target) {
  await tabTo(target);
  await target.page().keyboard.press("Enter");
}

/** @param {Page} page */
async function signIn(page) {
  await page.goto(url);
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
  for (const _ of [1, 2]) await page.waitForResponse(/status=parked/);
  await page.keyboard.press("Tab");
  await page.keyboard.press("Enter");
  await remove.waitFor({ state: "detached" });
  await pressByKeyboard(show.getByRole("button", { name: "Approve" }));
}

/** @param {Page} page */
async function readTheReply(page) {
  await page.locator("#run-status", { hasText: "completed" }).waitFor();
  assert.equal(await page.getByRole("region", { name: "Reply" }).textContent(), `Done: ${markup}`);
  await page.locator("#run-totals", { hasText: "3,000 in · 300 out · $0.0084" }).waitFor();
  assert.equal(await page.locator("[data-kind=model] .bar").count(), 3);

  const shown = page.locator("#timeline details", { hasText: "cat page.html" });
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
  await page.locator("#timeline", { hasText: "Think about" }).waitFor();
  console.log("watching");
  // The model never ends this reply, so the text can only have come as deltas.
  await page.locator("#draft", { hasText: `So far ${markup}` }).waitFor();
  assert.equal(await page.evaluate(() => document.documentElement.scrollWidth), 320);
  await page.getByRole("button", { name: "Cancel run" }).click();
  await page.locator("#run-status", { hasText: "cancelled" }).waitFor();
}

/** @param {Page} page */
async function findARunAgain(page) {
  await page.goto(`${url}/#token=${token}`);
  await page.getByLabel("Status").selectOption("completed");
  await page.locator("#runs a", { hasText: "Think about" }).waitFor({ state: "detached" });
  assert.equal(page.url(), `${url}/`);
  await page.locator("#runs a", { hasText: `Greet ${markup}` }).click();
  await page.locator("#timeline", { hasText: "shell, by http:console" }).waitFor();
}

async function main() {
  const browser = await chromium.launch({ executablePath: process.env.TEST_CHROMIUM ?? "" });
  /** @type {string[]} */
  const faults = [];
  const newTab = async () => {
    const page = await browser.newPage();
    page.setDefaultTimeout(HANG_MS);
    page.on("pageerror", (error) => faults.push(error.message));
    page.on("console", (line) => {
      // A wrong token is the one error that is meant to happen.
      if (line.type() === "error" && !line.text().includes("401")) faults.push(line.text());
    });
    page.on("request", (request) => request.url().startsWith(url) || faults.push(request.url()));
    return page;
  };
  try {
    const page = await newTab();
    for (const step of [signIn, approveByKeyboard, readTheReply, watchAndCancelOnAPhone]) await step(page);
    await findARunAgain(await newTab());
    assert.deepEqual(faults, []);
  } finally {
    await browser.close();
  }
}

main();
