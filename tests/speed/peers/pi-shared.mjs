// The workload's model and tools, in the terms that both Pi runtimes use.

import { readFileSync, writeFileSync } from "node:fs";

const strings = (...names) => ({
  type: "object",
  properties: Object.fromEntries(names.map((name) => [name, { type: "string" }])),
  required: names,
});

export const tools = [
  {
    name: "write",
    description: "Write a file",
    parameters: strings("path", "content"),
    run: ({ path, content }) => writeFileSync(path, content) ?? "Written.",
  },
  {
    name: "read",
    description: "Read a file",
    parameters: strings("path"),
    run: ({ path }) => readFileSync(path, "utf8"),
  },
];

export const model = {
  id: "mock",
  name: "mock",
  api: "openai-completions",
  provider: "mock",
  baseUrl: process.env.MODEL_URL,
  reasoning: false,
  input: ["text"],
  cost: { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 },
  contextWindow: 10_000_000,
  maxTokens: 4096,
};

export function modelsOf({ createModels, createProvider }, api) {
  const auth = { apiKey: { name: "mock", resolve: async () => ({ auth: { apiKey: "none" } }) } };
  const models = createModels();
  models.setProvider(createProvider({ id: "mock", auth, models: [model], api }));
  return models;
}
