// For tests/suites/ai_sdk.rs: an agent that prepares its call, has a tool with an effect, and stops at `hasToolCall`.

import "turnhost/worker/globals";
import { hasToolCall, ToolLoopAgent, tool } from "ai";
import { host, run, tools } from "turnhost/worker/ai";
import { z } from "zod";

const search = tool({
  inputSchema: z.object({ word: z.string().default("nothing") }),
  async execute({ word }) {
    await host().call("shell", { command: `echo ${word} >> log` });
    return Object.keys(tools()).join();
  },
});

const done = tool({ inputSchema: z.object({ answer: z.number() }), execute: async () => "Noted." });

run(
  new ToolLoopAgent({
    model: "any/model",
    tools: { search, done },
    callOptionsSchema: z.object({ name: z.string() }),
    prepareCall: ({ options, ...settings }) => ({
      ...settings,
      instructions: `You are ${options.name}.`,
      tools: { search, done },
      activeTools: ["search", "done"] as const,
    }),
    stopWhen: hasToolCall("done"),
  }),
  { options: { name: "Ada" } },
);
