// For tests/suites/ai_sdk.rs: an agent whose tool calls the model too, and that ends on a call.

import "turnhost/worker/globals";
import { Output, streamText, ToolLoopAgent, tool } from "ai";
import { run } from "turnhost/worker/ai";
import { z } from "zod";

// The host has a tool of this name too.
const search = tool({
  inputSchema: z.object({ question: z.string() }),
  async execute({ question }) {
    const { output } = streamText({
      model: "any/model",
      instructions: "Answer briefly.",
      prompt: question,
      output: Output.object({ schema: z.object({ answer: z.string() }) }),
    });
    return (await output).answer;
  },
});

const report = tool({ inputSchema: z.object({ ok: z.boolean() }), outputSchema: z.string() });

run(
  new ToolLoopAgent({
    model: "any/model",
    instructions: "Ask, and then report.",
    tools: { report, search },
    toolChoice: "required",
    temperature: 0.5,
  }),
);
