import assert from "node:assert/strict";
import { test } from "node:test";
import { handle } from "../src/wire.ts";
import { Play, payload } from "./play.ts";

test("a batch with an unknown call goes to the host whole, and each message is resolved once", async () => {
  const play = new Play();
  play.start([play.message("user")]);
  await play.expectModel(1);
  const reply = play.reply("a", "unknown", "b");
  play.answer({ model: { delivered: [], message: reply } });
  await play.expect({ tools: { calls: ["a", "unknown", "b"] } });
  const results = [play.result("a"), play.result("unknown", "invalid"), play.result("b", "denied")];
  play.answer({ tools: { results, waiting: [] } });
  await play.expectModel(1, reply, ...results);
  play.answer({ model: { delivered: [], message: play.reply() } });
  await play.expectFinish("completed");
  assert.deepEqual(play.resolves, [["r0"], ["r1"], ["r2", "r3", "r4"], ["r5"]]);
});

test("it parks in the middle of a batch, and resumes there without calling the model", async () => {
  const play = new Play();
  const context = [play.message("summary"), play.message("note"), play.reply("a", "b")];
  const results = [play.result("a"), play.result("b")];
  play.start(context, { open_calls: ["a", "b"], unread: 1 });
  await play.expect({ tools: { calls: ["a", "b"] } });
  play.answer({ tools: { results: results.slice(0, 1), waiting: ["b"] } });
  await play.expectCheckpoint(false);
  await play.expectFinish("parked");

  play.start(context, { open_calls: ["a", "b"], checkpoint: payload(false) });
  await play.expect({ tools: { calls: ["a", "b"] } });
  play.answer({ tools: { results, waiting: [] } });
  await play.expectModel(3, ...results);
});

test("a long context is paged, and resolved within both limits", async () => {
  const play = new Play();
  const context = [10, 10, 10, 10, 95, 200, 10].map((bytes) => play.message("user", { bytes }));
  play.start(context.slice(0, 2), { context_total: 7 });
  await play.expect({ history: { scope: "context", from: 2 } });
  play.answer({ history: { messages: context.slice(2), total: 7 } });
  await play.expectModel(7);
  assert.deepEqual(play.resolves, [["r0", "r1", "r2"], ["r3"], ["r4"], ["r5"], ["r6"]]);
});

test("an answered run finishes at once, unless input is unread", async () => {
  const play = new Play();
  const context = [play.message("user"), play.reply()];
  play.start(context);
  await play.expectFinish("completed");
  assert.deepEqual(play.resolves, []);
  play.start(context, { unread: 1 });
  await play.expectModel(2);
});

test("input that arrives during the last reply gets another model call", async () => {
  const play = new Play();
  play.start([play.message("user")]);
  await play.expectModel(1);
  play.send({ input: { unread: 1 } });
  const early = play.reply();
  play.answer({ model: { delivered: [], message: early } });
  await play.expectModel(1, early);
  const reply = play.reply("a");
  play.answer({ model: { delivered: [play.message("user")], message: reply } });
  await play.expect({ tools: { calls: ["a"] } });
  const result = play.result("a");
  play.answer({ tools: { results: [result], waiting: [] } });
  await play.expectModel(3, reply, result);
  play.answer({ model: { delivered: [], message: play.reply() } });
  await play.expectFinish("completed");
});

test("compaction keeps a quarter, never a result without its call, and then nothing", async () => {
  const play = new Play();
  const head = [play.message("user", { tokens: 70 }), play.reply("a"), play.result("a")];
  const tail = [play.reply("b"), play.result("b")];
  play.start([...head, ...tail]);
  await play.expectModel(5);
  play.refuse("context_overflow");
  await play.expect({ compact: { messages: head.map(handle) } });
  const summary = play.message("summary", { tokens: 500 });
  play.answer({ compact: { summary } });
  await play.expectCheckpoint(true);
  await play.expectModel(3);
  play.refuse("context_overflow");
  await play.expect({ compact: { messages: [summary, ...tail].map(handle) } });
  play.answer({ compact: { summary: play.message("summary") } });
  await play.expectModel(1);
  play.answer({ model: { delivered: [], message: play.reply() } });
  await play.expectCheckpoint(false);
  await play.expectFinish("completed");
});

test("a checkpoint remembers that keeping a tail did not suffice", async () => {
  const play = new Play();
  const context = [play.message("summary", { tokens: 500 }), play.message("user")];
  play.start(context, { checkpoint: payload(true) });
  await play.expectModel(2);
  play.refuse("context_overflow");
  await play.expect({ compact: { messages: context.map(handle) } });
});

test("a refusal ends the loop with the claim that fits it", async () => {
  const play = new Play();
  const refused = async (code: string) => {
    play.start([play.message("user")]);
    await play.expectModel(1);
    play.refuse(code);
  };
  await refused("parked");
  await play.expectCheckpoint(false);
  await play.expectFinish("parked");
  await refused("failed");
  await play.expectFinish("failed");
  await refused("invalid_context");
  await play.expectFinish("failed", "refused: invalid_context");
});

test("nothing follows a cancel", async () => {
  const play = new Play();
  play.start([play.message("user")]);
  await play.expectModel(1);
  play.answer({ model: { delivered: [], message: play.reply("a") } });
  play.send({ cancel: {} });
  await play.expectFinish("cancelled");
  await play.expect(undefined);
});

test("without content it gives up and says why", async () => {
  const play = new Play();
  play.start([play.message("user")], { visibility: "blind" });
  await play.expectFinish("failed", "Pi reads content, so it needs the visibility `resolved`");
});
