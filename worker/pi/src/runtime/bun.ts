// The global `turnhost` under Bun. Its one argument is a worker's bundle.

import { readFileSync, readSync, writeSync } from "node:fs";
import { runInThisContext } from "node:vm";
import type { HostFrame } from "../wire.ts";
import { decode, encode } from "./framing.ts";

let listener: ((frame: HostFrame) => void) | undefined;

globalThis.turnhost = {
  send(frame) {
    const bytes = encode(frame);
    for (let written = 0; written < bytes.length; ) written += writeSync(1, bytes, written);
  },
  listen(next) {
    listener = next;
  },
};

// Stdout is the pipe.
console.log = console.info = console.debug = console.error;

// Bun would otherwise go on to the next read, and block there before it exits.
for (const fault of ["uncaughtException", "unhandledRejection"]) {
  process.on(fault, (error) => {
    console.error(error);
    process.exit(1);
  });
}

/** Blocks for a frame only once every promise has run, as under QuickJS. */
function receive(): void {
  const frame = decode((into) => readSync(0, into));
  if (!frame) process.exit();
  listener?.(frame);
  setImmediate(receive);
}

// Evaluating the text keeps Bun's module loader, which searches folders for settings, out of it.
const bundle = process.argv[2] ?? "";
runInThisContext(readFileSync(bundle, "utf8"), { filename: bundle });
setImmediate(receive);
