import { Agent } from "@earendil-works/pi-agent-core";
import { openAICompletionsApi } from "@earendil-works/pi-ai/api/openai-completions.lazy";
import * as ai from "@earendil-works/pi-ai/models";
import { model, modelsOf, tools } from "./pi-shared.mjs";

const models = modelsOf(ai, openAICompletionsApi());
const own = tools.map(({ run, ...tool }) => ({
  ...tool,
  label: tool.name,
  execute: async (_, values) => ({ content: [{ type: "text", text: run(values) }], details: {} }),
}));
const initialState = { systemPrompt: "Do the task.", model, tools: own };
await new Agent({ initialState, streamFn: models.streamSimple.bind(models) }).prompt("Go");
