import { BACKGROUND_CONTEXT as context } from "@earendil-works/chord/context";
import { createRegistry, defineExtension, defineTool, Harness } from "@earendil-works/pi-durable";
import { openNodeSqliteStorage } from "@earendil-works/pi-durable/storage/sqlite/node";
import { openAICompletionsApi } from "pi-ai-of-durable/api/openai-completions.lazy";
import * as ai from "pi-ai-of-durable/models";
import { modelsOf, tools } from "./pi-shared.mjs";

const own = tools.map(({ run, ...tool }) =>
  defineTool({ ...tool, execute: async (values) => ({ output: [{ type: "text", text: run(values) }] }) }),
);
const registry = createRegistry();
registry.install(defineExtension({ name: "files", tools: own }));
const storage = await openNodeSqliteStorage(`${process.env.STORE_DIR}/store.db`);
const harness = await Harness.open(
  storage,
  { models: modelsOf(ai, openAICompletionsApi()), registry },
  context,
);
const root = await harness.root(context, { agent: { model: { provider: "mock", modelId: "mock" } } });
await (await root.submit({ type: "input", content: "Go" }, context)).wait(context);
await harness.close(context);
