// An AI SDK agent with a prompt and a tool of its own. The first import and the last line make it a worker.

import "turnhost/worker/globals";
import { ToolLoopAgent, tool } from "ai";
import { run } from "turnhost/worker/ai";
import { z } from "zod";

const agent = new ToolLoopAgent({
  model: "openai/gpt-5",
  instructions:
    "You prepare releases. Work out the next version with next_version, and change only what you must.",
  tools: {
    next_version: tool({
      description: "Gives the version that follows another.",
      inputSchema: z.object({
        version: z.string().regex(/^\d+\.\d+\.\d+$/),
        change: z.enum(["major", "minor", "patch"]).default("patch"),
      }),
      execute: ({ version, change }) => {
        const [major = 0, minor = 0, patch = 0] = version.split(".").map(Number);
        if (change === "major") return `${major + 1}.0.0`;
        return change === "minor" ? `${major}.${minor + 1}.0` : `${major}.${minor}.${patch + 1}`;
      },
    }),
  },
});

run(agent);
