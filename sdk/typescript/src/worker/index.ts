// The kit for agent loops that run as JavaScript workers. `docs/frameworks.md` describes it.

import { Connection } from "./connection.ts";
import { Host } from "./host.ts";
import type { Message } from "./messages.ts";
import type { Pipe } from "./wire.ts";

export { ContextOverflow, Refused } from "./connection.ts";
export type { Host, ModelRequest, Reply, Settings } from "./host.ts";
export type { AssistantMessage, Message, ToolResult, UserMessage } from "./messages.ts";
export type { Call, Image, Stop, ToolDefinition, Usage } from "./wire.ts";

declare const turnhost: Pipe | undefined;

const FEATURES = ["describe", "prompts", "tools", "calls"];
const NO_ANSWER = "(The loop finished with no text.)";

/**
 * Works on `input`, and gives the answer. The first input is the thread so far, up to the user's prompt. If more
 * has arrived when the loop answers, the loop is called again with only that.
 */
export type Loop = (host: Host, input: Message[]) => Promise<string>;

/** Makes this script a worker that runs `loop`. An exception from the loop fails the run, with its message. */
export function serve(loop: Loop, { name = "typescript", version = "1" } = {}): void {
  if (typeof turnhost === "undefined") {
    throw new Error(
      "this script is a turnhost worker; bundle it, and name the bundle in a manifest's `javascript`",
    );
  }
  const connection = new Connection(turnhost, { name, version, features: FEATURES });
  drive(connection, loop).then(
    () => connection.finish("completed"),
    (error: unknown) => connection.finish("failed", String(error)),
  );
}

async function drive(connection: Connection, loop: Loop): Promise<void> {
  const start = await connection.started;
  if (!start.features.includes("prompts") && !start.features.includes("tools")) {
    throw new Error('this loop needs grants; put grants = ["prompts", "tools"] in its manifest');
  }
  const [host, opening] = await Host.join(connection, start);
  let input = [...opening, ...(await host.receive())];
  // A worker that takes a run over may find that the model has answered already.
  const last = input.at(-1);
  let answer = last?.role === "assistant" ? last.text : undefined;
  while (answer === undefined) {
    const text = await loop(host, input);
    input = await host.receive();
    if (input.length === 0) answer = String(text);
  }
  if (!answer.trim() && !start.features.includes("tools")) throw new Error("the loop finished with no text");
  await connection.ask("conclude", { text: answer.trim() ? answer.toWellFormed() : NO_ANSWER });
}
