// The host's models and tools, as the AI SDK's.

import {
  dynamicTool,
  jsonSchema,
  type LanguageModel,
  simulateStreamingMiddleware,
  type ToolSet,
  wrapLanguageModel,
} from "ai";
import type { Host, ModelRequest, Reply, ToolResult } from "../index.ts";
import { type CallOptions, fromPrompt, type Model, originalArguments, toOutput } from "./messages.ts";

type GenerateResult = Awaited<ReturnType<Model["doGenerate"]>>;

const FINISH_REASONS = {
  end: "stop",
  calls: "tool-calls",
  length: "length",
  filter: "content-filter",
} as const;

/** The host's model in place of `wanted`: the one of that name if the manifest lists it, and otherwise the run's. */
export function hostModel(host: Host, wanted: LanguageModel): Model {
  const name = typeof wanted === "string" ? wanted : wanted.modelId;
  const listed = host.models.find((model) => model === name || model.endsWith(`/${name}`));
  const model: Model = {
    specificationVersion: "v4",
    provider: "turnhost",
    modelId: listed ?? host.model,
    supportedUrls: {},
    doGenerate: async (options) => toResult(await host.generate({ model: listed, ...toRequest(options) })),
    doStream: () => Promise.reject(new Error("the middleware streams in place of this")),
  };
  return wrapLanguageModel({ model, middleware: simulateStreamingMiddleware() });
}

export function hostTools(host: Host): ToolSet {
  let batch: { calls: string[]; results: Promise<ToolResult[]> } | undefined;
  // The SDK starts a reply's calls together. In one request, the host can overlap reads and ask for all approvals.
  const settle = async (call: string) => {
    if (!batch) {
      const calls: string[] = [];
      const results = Promise.resolve().then(() => {
        batch = undefined;
        return host.settle(calls);
      });
      batch = { calls, results };
    }
    batch.calls.push(call);
    return (await batch.results).find((result) => result.call === call);
  };
  const tools = host.tools.map(({ name, description, schema }) => [
    name,
    dynamicTool({
      description,
      inputSchema: jsonSchema(JSON.parse(schema)),
      providerOptions: { turnhost: { isHosts: true } },
      execute: (_, { toolCallId }) => settle(toolCallId),
      toModelOutput: ({ output }) => toOutput(output as ToolResult),
    }),
  ]);
  return Object.fromEntries(tools);
}

function toRequest(options: CallOptions): ModelRequest {
  const { prompt, tools = [], toolChoice, responseFormat } = options;
  const system = prompt.flatMap((message) => (message.role === "system" ? [message.content] : []));
  const hostTools: string[] = [];
  const ownTools = [];
  for (const tool of tools) {
    const { name } = tool;
    if (tool.type !== "function") throw new Error(`the tool ${name} would run at the provider; remove it`);
    if (tool.providerOptions?.turnhost?.isHosts) hostTools.push(name);
    else
      ownTools.push({ name, description: tool.description ?? "", schema: JSON.stringify(tool.inputSchema) });
  }
  const choice = toolChoice?.type === "tool" ? { tool: toolChoice.toolName } : toolChoice?.type;
  const format = responseFormat?.type === "json" ? responseFormat : undefined;
  return {
    messages: fromPrompt(prompt),
    // A side conversation has no use for the host's system text, or for notes on a sandbox that it cannot reach.
    system: system.length === 0 && hostTools.length > 0 ? undefined : system.join("\n\n"),
    briefing: hostTools.length > 0,
    hostTools,
    ownTools,
    settings: {
      tool_choice: choice === "auto" ? undefined : choice,
      output_schema: format && {
        name: format.name ?? "response",
        schema: format.schema ?? { type: "object" },
        strict: false,
      },
      temperature: options.temperature,
      top_p: options.topP,
      stop: options.stopSequences,
      max_output_tokens: options.maxOutputTokens,
    },
  };
}

function toResult({ reasoning, text, calls, usage, stop }: Reply): GenerateResult {
  const content: GenerateResult["content"] = [];
  if (reasoning) content.push({ type: "reasoning", text: reasoning });
  if (text) content.push({ type: "text", text });
  for (const call of calls) {
    content.push({
      type: "tool-call",
      toolCallId: call.call,
      toolName: call.tool,
      input: call.arguments,
      providerMetadata: originalArguments(call),
    });
  }
  const { input_tokens, cached_tokens, output_tokens } = usage;
  return {
    content,
    // The SDK would stop at a call that was cut off. The host answers one, and the model can try again.
    finishReason: { unified: calls.length > 0 ? "tool-calls" : FINISH_REASONS[stop], raw: stop },
    usage: {
      inputTokens: {
        total: input_tokens ?? undefined,
        noCache: input_tokens === null ? undefined : input_tokens - (cached_tokens ?? 0),
        cacheRead: cached_tokens ?? undefined,
        cacheWrite: undefined,
      },
      outputTokens: { total: output_tokens ?? undefined, text: undefined, reasoning: undefined },
    },
    warnings: [],
  };
}
