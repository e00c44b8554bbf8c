// Opens a benchmark's report in Chromium, follows its first score, and prints what a reader gets as JSON.

import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const { TEST_BROWSER_MODULES, TEST_CHROMIUM } = process.env;
if (!TEST_BROWSER_MODULES || !TEST_CHROMIUM) {
  throw new Error("set the variables that tests/browser/setup prints");
}
const { chromium } = createRequire(`${TEST_BROWSER_MODULES}/`)("playwright-core");

const browser = await chromium.launch({ executablePath: TEST_CHROMIUM });
try {
  // Without the page's policy, so that the escaping is tested by itself.
  const page = await browser.newPage({ bypassCSP: true });
  let requests = 0;
  page.on("request", () => requests++);
  await page.goto(pathToFileURL(process.argv[2]).href);

  const textAtFirst = await page.innerText("body");
  await page.click("#tasks a");
  await page.waitForSelector("details[open]");
  const backgrounds = {};
  for (const colorScheme of ["light", "dark"]) {
    await page.emulateMedia({ colorScheme });
    backgrounds[colorScheme] = await page.evaluate(() => getComputedStyle(document.body).backgroundColor);
  }
  const seen = {
    title: await page.title(),
    textAtFirst,
    textOnceOpened: await page.innerText("body"),
    foreignElements: await page.locator("script, img").count(),
    backgrounds,
    requests,
  };
  console.log(JSON.stringify(seen));
} finally {
  await browser.close();
}
