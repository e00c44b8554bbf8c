import assert from "node:assert/strict";
import { test } from "node:test";
import { decode, encode } from "../src/runtime/framing.ts";

test("frames survive any split of their bytes, and a cut one is the end", () => {
  const frame = { reply: { id: 1, answer: { refused: { code: "failed", message: "語 🦀" } } } };
  const stream = Buffer.concat([encode(frame), encode({ cancel: {} }), encode(frame).subarray(0, 9)]);
  assert.deepEqual([...encode({})], [0, 0, 0, 2, 2, 0, 123, 125]);
  for (let size = 1; size <= stream.length; size++) {
    let at = 0;
    const read = (into: Buffer) => {
      const count = stream.copy(into, 0, at, Math.min(at + size, stream.length));
      at += count;
      return count;
    };
    assert.deepEqual([decode(read), decode(read), decode(read)], [frame, { cancel: {} }, undefined]);
  }
});
