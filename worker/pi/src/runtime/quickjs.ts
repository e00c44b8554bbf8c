// The global `turnhost` under QuickJS. It runs before a worker's bundle, and the host adds the framing.

import type { HostFrame } from "../wire.ts";

/** Lines for the host: a frame's JSON, or `#` and a line for stderr. */
let output = "";
let listener: ((frame: HostFrame) => void) | undefined;

function log(...values: unknown[]): void {
  for (const line of values.join(" ").split("\n")) output += `#${line}\n`;
}

globalThis.turnhost = {
  send(frame) {
    output += `${JSON.stringify(frame)}\n`;
  },
  listen(next) {
    listener = next;
  },
};

Object.assign(globalThis, {
  console: { log, info: log, warn: log, error: log, debug: log },
  __turnhostDeliver: (json: string) => listener?.(JSON.parse(json)),
  __turnhostDescribe(error: unknown) {
    const stack = error instanceof Error ? `\n${error.stack}` : "";
    log(`${error}${stack}`);
    return `${error}${stack}`.split(/\n */, 2).join(" ");
  },
  __turnhostCollect() {
    const lines = output;
    output = "";
    return lines;
  },
});
