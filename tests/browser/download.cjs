// Uploads pages and a script, and opens them in Chromium on the console's origin, as if a proxy added the token.
// Arguments: the server's address, its token, and the path of a sandbox's files.

const assert = require("node:assert/strict");
const { chromium } = require("playwright-core");

const [url = "", token = "", files = ""] = process.argv.slice(2);
const CODE = "localStorage.setItem('ran', 'yes')";
const CONTENTS = {
  "page.html": `<!doctype html><script>${CODE}</script>`,
  "image.svg": `<svg xmlns="http://www.w3.org/2000/svg"><script>${CODE}</script></svg>`,
  "code.js": CODE,
};

async function main() {
  const browser = await chromium.launch({ executablePath: process.env.TEST_CHROMIUM ?? "" });
  try {
    // The console's own policy is off, so that only the download's headers stand in the way.
    const context = await browser.newContext({
      extraHTTPHeaders: { authorization: `Bearer ${token}` },
      bypassCSP: true,
    });
    context.setDefaultTimeout(120_000);
    const page = await context.newPage();
    await page.goto(url);
    for (const [name, data] of Object.entries(CONTENTS)) {
      const address = `${url}${files}/${name}`;
      await context.request.put(address, { data, headers: { "content-type": "text/html" } });
      const answer = await context.request.get(address);
      assert.equal(await answer.text(), data);
      assert.match(answer.headers()["content-security-policy"] ?? "", /^sandbox;/);

      const download = page.waitForEvent("download");
      await page.evaluate((to) => location.assign(to), address);
      assert.equal((await download).suggestedFilename(), name);
    }
    await assert.rejects(page.addScriptTag({ url: `${url}${files}/code.js` }));
    assert.equal(await page.evaluate(() => localStorage.getItem("ran")), null);
  } finally {
    await browser.close();
  }
}

main();
