// The client against the real server, with scripted models. TURNHOST_BINARY names the server, and TEST_PACKAGE the
// built package.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { randomBytes } from "node:crypto";
import { once } from "node:events";
import { mkdtempSync, openAsBlob, readFileSync, rmSync, writeFileSync } from "node:fs";
import { writeFile } from "node:fs/promises";
import { type AddressInfo, connect, createServer } from "node:net";
import { tmpdir } from "node:os";
import { type TestContext, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { z } from "zod";
import { startServer } from "../src/client/local.ts";
import { Client, type Event, type Run, tool } from "../src/index.ts";

const DONE = { text: "Done." };

function calls(...named: Array<[string, object]>) {
  return { calls: named.map(([tool, args]) => ({ tool, arguments: args })) };
}

const folders: string[] = [];
process.on("exit", () => {
  for (const folder of folders) rmSync(folder, { recursive: true });
});

function options(...replies: object[]) {
  const home = mkdtempSync(`${tmpdir()}/turnhost-test`);
  folders.push(home);
  writeFileSync(`${home}/script`, JSON.stringify(replies));
  return { model: `script/${home}/script`, worker: "rust", home };
}

async function all<T>(items: AsyncIterable<T>): Promise<T[]> {
  const list = [];
  for await (const item of items) list.push(item);
  return list;
}

async function results(client: Client, run: Run) {
  const completed = (await all(client.events(run))).filter(({ type }) => type === "tool.completed");
  return completed.map(({ status, output }) => [status, output]);
}

/** A relay that cuts each connection once the server has sent 3,000 bytes on it. */
async function cutter(t: TestContext, url: string) {
  const state = { url: "", cuts: 0 };
  const relay = createServer((client) => {
    const server = connect(Number(new URL(url).port), "127.0.0.1");
    let left = 3000;
    client.on("error", () => {}).on("close", () => server.destroy());
    client.pipe(server).on("error", () => {});
    server.on("data", (data) => {
      client.write(data.subarray(0, left));
      left -= data.length;
      if (left > 0) return;
      state.cuts += 1;
      server.destroy();
    });
    server.on("close", () => client.end());
  });
  await once(relay.listen(0, "127.0.0.1"), "listening");
  t.after(() => relay.close());
  state.url = `http://127.0.0.1:${(relay.address() as AddressInfo).port}`;
  return state;
}

const ping = tool({ name: "ping", description: "Pings.", input: { type: "object" }, run: () => {} });

test("a schema gives the types of a tool's input and of the output", async (t) => {
  t.mock.method(console, "warn", () => {});
  const Item = z.object({ name: z.string(), due: z.iso.date().transform((day) => new Date(day)) });
  const seen: unknown[] = [];
  const add = tool({
    name: "add",
    description: "Adds an item.",
    input: z.object({ item: Item, count: z.int().positive().default(1) }),
    run({ item, count }, call) {
      seen.push([item.due.getUTCFullYear(), count, call.labels, call.run]);
      return { total: 2n };
    },
  });
  const fail = { ...ping, name: "fail", run: () => Promise.reject(new RangeError("no \ud800 stock")) };
  const flood = { ...ping, name: "flood", run: () => "é".repeat(600_000) };
  const item = { name: "a\u2028b", due: "2027-01-02" };
  const step = calls(["add", { item }], ["add", { item, count: 0 }], ["fail", {}], ["flood", {}]);
  await using client = await Client.local(options(step, { text: "Here." }, { text: JSON.stringify([item]) }));

  const result = await client.run("Add.", {
    tools: [add, fail, flood],
    output: z.array(Item),
    labels: { team: "a" },
  });
  assert.equal(result.output?.[0]?.due.getUTCFullYear(), 2027);
  assert.deepEqual(seen, [[2027, 1, { team: "a" }, result.run]]);
  const [invalid, added, failed, flooded] = await results(client, result);
  assert.deepEqual(
    [invalid?.[0], added, failed],
    ["invalid", ["ok", '{"total":"2"}'], ["error", "RangeError: no \ufffd stock"]],
  );
  assert.match(String(flooded?.[1]), /a result may have 1 MiB\.\]$/);
  assert.match(await client.export(result, "atif"), /Adds an item/);
});

test("a result that is not plain JSON is no error", async () => {
  const cycle: unknown[] = [];
  cycle.push(cycle);
  const values = [new Map([["a", new Set([1])]]), cycle];
  await using client = await Client.local(options(calls(["ping", {}], ["ping", {}]), DONE));
  const run = await client.run("Ping.", { tools: [{ ...ping, run: () => values.shift() }] });
  const [map, cyclic] = await results(client, run);
  assert.deepEqual(map, ["ok", '{"a":[1]}']);
  assert.match(String(cyclic), /^ok,\[The tool ran/);
});

test("a key gives one run to programs that race, and outlasts its sandbox", async (t) => {
  await using client = await Client.local(options(DONE));
  const turn = { files: { a: "b" }, key: "k" };
  let winner: Run | undefined;
  const upload = t.mock.method(client, "upload");
  upload.mock.mockImplementationOnce(async () => {
    winner = await client.run("Go.", turn);
  });
  const { run, sandbox } = await client.run("Go.", turn);
  assert.equal(run, winner?.run);
  assert.deepEqual(await all(client.sandboxes()), [await client.sandbox(sandbox)]);
  await client.stopSandbox(sandbox);
  assert.equal((await client.run("Go.", turn)).run, run);
  for (const key of ["", "k ", "k\n", "ü"]) {
    await assert.rejects(client.run("Go.", { key }), { code: "invalid_input", message: /ASCII/ });
  }
});

test("a private server's broken connection is tried again", async (t) => {
  await using client = await Client.local(options(DONE));
  const run = await client.run("Go.");
  t.mock.method(globalThis, "fetch", () => Promise.reject(new TypeError("fetch failed")), { times: 1 });
  assert.equal((await client.show(run)).reply, "Done.");
});

test("output that does not fit is a failed run or an error", async () => {
  await using client = await Client.local(options({ text: "1", repeat: 4 }));
  assert.equal((await client.run("Count.", { output: { type: "integer" } })).output, 1);
  const failed = await client.run("Count.", { output: z.string() });
  assert.deepEqual(
    [failed.status, failed.error?.code, failed.output],
    ["failed", "invalid_output", undefined],
  );
  const even = z.int().refine((number) => number % 2 === 0, "it is odd");
  await assert.rejects(client.run("Count.", { output: even }), {
    code: "invalid_output",
    message: /it is odd/,
  });
});

test("a thread keeps its rules, files and handlers", async () => {
  await using client = await Client.local(options(calls(["write", { path: "b", content: "new\n" }]), DONE));
  const answers = ["Not yet.", true];
  const thread = client.thread({
    approve: ({ diff }) => Boolean(diff?.includes("+new")) && (answers.shift() ?? false),
  });
  const labels = { team: "a=b" };
  const first = await thread.run("Write the letter.", { ask: ["write"], files: { "in/a b": "one" }, labels });
  const second = await thread.run("Write again.", { files: { "in/c": new Uint8Array([255]) } });
  assert.deepEqual([first.thread, second.thread, answers], [thread.id, thread.id, []]);
  assert.match(String((await results(client, first))[0]), /Not yet/);
  assert.deepEqual(
    (await client.listFiles(second.sandbox, "in")).map(({ name }) => name),
    ["a b", "c"],
  );
  const { files, patch } = await client.diff(second);
  assert.deepEqual([files.map(({ path }) => path), patch.includes("+new")], [["b"], true]);

  const found = async (filters: Parameters<Client["runs"]>[0]) =>
    (await all(client.runs(filters))).map(({ run }) => run);
  assert.deepEqual(await found({ labels, thread: thread.id }), [second.run, first.run]);
  assert.deepEqual(await found({ q: "LETTER" }), [first.run]);
  assert.deepEqual(await found({ limit: 1 }), [second.run]);
});

test("a parked run is a result that anyone can take further", async () => {
  await using client = await Client.local(options(calls(["ping", {}], ["ping", {}]), DONE));
  const run = await client.run("Ping.", { tools: [ping], ask: ["ping"], max_steps: 1 });
  assert.deepEqual([run.status, run.reason], ["parked", "approval"]);
  const [first = "", second = ""] = (await client.approvals(run)).map(({ call }) => call);
  await assert.rejects(client.approve(run, first, { kind: "unknown_outcome" }), { code: "conflict" });
  await client.approve(run, first, { by: "ann" });
  await client.deny(run, second, { reason: "Once." });
  assert.equal((await client.attach(run)).reason, "tool_result");
  await client.claim(run, first, { claim: (await client.claim(run, first)).claim, timeout: "1h" });
  await assert.rejects(client.claim(run, first), { code: "conflict", status: 409 });
  await client.complete(run, first, { ms: 1 });
  assert.equal((await client.attach(run)).reason, "budget");
  await assert.rejects(client.attach(run, { wait: true, signal: AbortSignal.timeout(50) }), {
    name: "TimeoutError",
  });
  await client.steer(run, "Go on.");
  const waiting = client.attach(run, { wait: true });
  await client.resume(run, { max_steps: 5 });
  assert.equal((await waiting).reply, "Done.");
  assert.deepEqual((await results(client, run))[1], ["ok", '{"ms":1}']);
  const parked = await client.run("Ping.", { tools: [ping], ask: ["ping"] });
  assert.equal((await client.cancel(parked)).status, "cancelled");
});

test("files and sandboxes", async () => {
  const settings = options(DONE);
  await using client = await Client.local(settings);
  const { sandbox } = await client.createSandbox({ env: { A: "b" } });
  const content = randomBytes(1_500_000);
  writeFileSync(`${settings.home}/big`, content);
  await client.upload(sandbox, "a/ü #?%$&.bin", await openAsBlob(`${settings.home}/big`));
  await client.upload(sandbox, "empty", "");
  await writeFile(`${settings.home}/copy`, client.downloadStream(sandbox, "a/ü #?%$&.bin"));
  assert.deepEqual(readFileSync(`${settings.home}/copy`), content);
  assert.equal(
    (await client.exec(sandbox, { command: ["sh", "-c", "echo $A; ls"] })).stdout,
    "b\na\nempty\n",
  );
  assert.deepEqual(
    (await client.listFiles(sandbox, ".")).map(({ kind }) => kind),
    ["folder", "file"],
  );
  for (const [path, code] of Object.entries({ a: "invalid_input", b: "not_found", "../b": "forbidden" })) {
    await assert.rejects(client.download(sandbox, path), { code });
  }
  await assert.rejects(client.listFiles(sandbox, "empty"), /is a file/);

  // A start that fails leaves no sandbox behind.
  await assert.rejects(client.run("Go.", { files: { a: "b" }, ask: ["nonesuch"] }), {
    code: "invalid_input",
  });
  assert.deepEqual(await all(client.sandboxes()), [await client.sandbox(sandbox)]);
  await client.stopSandbox(sandbox);
  assert.deepEqual(await all(client.sandboxes()), []);

  const first = await client.run("Go.", { files: { a: "first" }, key: "k" });
  assert.equal((await client.run("Go.", { files: { a: "second" }, key: "k" })).run, first.run);
  assert.equal(await (await client.download(first.sandbox, "a")).text(), "first");
  await assert.rejects(client.run("Stop.", { files: { a: "first" }, key: "k" }), { code: "conflict" });
});

test("broken connections lose and repeat nothing", async (t) => {
  const server = await startServer(options({ ...calls(["count", { number: "{step}" }]), repeat: 4 }, DONE));
  t.after(server.stop);
  const relay = await cutter(t, server.url);
  const client = new Client(relay.url, server.token);
  const [ran, events]: [number[], Event[]] = [[], []];
  const count = tool({
    ...ping,
    name: "count",
    input: z.object({ number: z.int() }),
    run: (it) => ran.push(it.number),
  });
  const result = await client.run("Count.", {
    tools: [count],
    onEvent: (event) => event.seq && events.push(event),
  });
  assert.deepEqual([result.reply, ran], ["Done.", [0, 1, 2, 3]]);
  const stored = await all(new Client(server.url, server.token).events(result));
  assert.deepEqual(events, stored);
  assert.deepEqual(await all(client.events(result, { after: 2 })), stored.slice(2));
  assert.deepEqual(await all(client.events(result, { after: stored.length })), []);
  assert.ok(relay.cuts > 4);
});

test("a claim is renewed, and keeps a second client out", async (t) => {
  const server = await startServer(options(calls(["ping", {}]), DONE));
  t.after(server.stop);
  const client = new Client(server.url, server.token, { claimTimeout: 4.5 });
  const slow = t.mock.fn(() => sleep(6000));
  const tools = [{ ...ping, run: slow }];
  const run = await client.start("Wait.", { tools });
  const both = await Promise.all([client.attach(run, { tools }), client.attach(run, { tools })]);
  assert.deepEqual(
    both.map(({ reply }) => reply),
    ["Done.", "Done."],
  );
  assert.deepEqual([slow.mock.callCount(), await results(client, run)], [1, [["ok", "null"]]]);
});

test("what is wrong with a server is said", async () => {
  const settings = options(DONE);
  await assert.rejects(Client.local({ binary: `${settings.home}/missing` }), /TURNHOST_BINARY/);
  await assert.rejects(Client.local({ ...settings, profile: "nonesuch" }), {
    code: "invalid_settings",
    message: /nonesuch/,
  });
  assert.throws(() => new Client("http://127.0.0.1"), /TURNHOST_TOKEN/);
  await using client = await Client.local(settings);
  await assert.rejects(new Client(client.url, "wrong").show("a"), { code: "unauthorized" });
  await using rude = createServer((socket) => socket.destroy());
  await once(rude.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${(rude.address() as AddressInfo).port}`;
  await assert.rejects(new Client(url, "token").show("a"), {
    code: "unreachable",
    message: /turnhost serve/,
  });
  for (const [answer, message] of [
    ["200 OK\r\n\r\n<html>", /not as turnhost does/],
    [`301 Moved\r\nlocation: ${client.url}/v1/runs/a\r\n\r\n`, /redirect/],
  ] as const) {
    await using site = createServer((socket) => socket.once("data", () => socket.end(`HTTP/1.0 ${answer}`)));
    await once(site.listen(0, "127.0.0.1"), "listening");
    const url = `http://127.0.0.1:${(site.address() as AddressInfo).port}`;
    await assert.rejects(new Client(url, "token").show("a"), { code: "unreachable", message });
  }
});

test("a program that never closes its client ends with its server, and the next one goes on", async () => {
  const settings = options(calls(["ping", {}]), DONE);
  const program = `
    const { Client } = await import(process.env.TEST_PACKAGE);
    const client = await Client.local(${JSON.stringify(settings)});
    await client.attach(await client.start("Ping.", { tools: [${JSON.stringify(ping)}], labels: { app: "pinger" } }));
    console.log(client.url);`;
  const url = execFileSync(process.execPath, ["--input-type=module", "--eval", program]).toString().trim();
  while (await fetch(`${url}/healthz`).catch(() => false)) await sleep(10);
  await using client = await Client.local(settings);
  const [waiting] = await all(client.runs({ status: "parked", labels: { app: "pinger" } }));
  assert.ok(waiting);
  assert.equal((await client.attach(waiting, { tools: [ping] })).reply, "Done.");
});
