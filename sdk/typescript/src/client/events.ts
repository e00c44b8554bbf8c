// A run's events, read from its cursor across broken connections.

import type { Connection } from "./connection.ts";

/** The server sends a comment after 15 s of silence. */
const SILENCE_MS_MAX = 45_000;

/** Something that happened in a run. The manual's page on events lists the fields of each type. */
export interface Event {
  type: string;
  run: string;
  /** Only stored events have this and `at_ms`. */
  seq?: number;
  at_ms?: number;
  text?: string;
  call?: string;
  tool?: string;
  [field: string]: unknown;
}

/** The events whose `seq` is above `after`, until the run is parked or over. */
export async function* follow(
  connection: Connection,
  run: string,
  after: number,
  signal: AbortSignal | undefined,
): AsyncGenerator<Event> {
  let retries = connection.retries();
  let hasStopped = false;
  for (;;) {
    let last: Event | undefined;
    try {
      const request = { parameters: { run, after }, silenceMs: SILENCE_MS_MAX, signal };
      for await (const line of lines((await connection.open("stream_events", request)).chunks)) {
        retries = connection.retries();
        if (!line.startsWith("data:")) continue;
        last = JSON.parse(line.slice("data:".length)) as Event;
        after = last.seq ?? after;
        yield last;
      }
    } catch (error) {
      await retries.wait(error, {});
      continue;
    }
    if (hasStopped || last?.type === "run.stopped") return;
    // Nothing was new, or the server is closing. A run that has stopped since then needs one more read.
    const { status } = await connection.json("show_run", { parameters: { run }, signal });
    hasStopped = status !== "queued" && status !== "running";
  }
}

async function* lines(chunks: AsyncIterable<Uint8Array>): AsyncGenerator<string> {
  const decoder = new TextDecoder();
  let unfinished = "";
  for await (const chunk of chunks) {
    const parts = decoder.decode(chunk, { stream: true }).split("\n");
    parts[0] = unfinished + parts[0];
    unfinished = parts.pop() ?? "";
    yield* parts;
  }
}
