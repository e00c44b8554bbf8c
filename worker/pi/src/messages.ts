// The host's messages in Pi's form.

import type {
  AssistantMessage,
  ImageContent,
  Message,
  Model,
  TextContent,
  Usage,
} from "@earendil-works/pi-ai";
import type { Content, Meta } from "./wire.ts";

const ZEROS = { input: 0, output: 0, cacheRead: 0, cacheWrite: 0 };

/** Pi's name for "whatever the host calls". The host keeps the real model, its address and its prices. */
export const HOST_MODEL: Model<"turnhost"> = {
  id: "host",
  name: "host",
  api: "turnhost",
  provider: "turnhost",
  baseUrl: "",
  input: ["text", "image"],
  cost: ZEROS,
  reasoning: false,
  contextWindow: 0,
  maxTokens: 0,
};

/** Usage is the host's to count. */
const NO_USAGE: Usage = { ...ZEROS, totalTokens: 0, cost: { ...ZEROS, total: 0 } };

export const NO_CONTENT: Content = { text: "", reasoning: "", images: [], calls: [] };

/** Notes and summaries are user messages to Pi, which has no other role for them. */
export function toMessage(meta: Meta, content: Content, toolOf: (call: string) => string): Message {
  if (meta.role === "assistant") return toReply(content);
  if (!meta.result) return { role: "user", content: toBlocks(content), timestamp: 0 };
  const { call, status } = meta.result;
  return {
    role: "toolResult",
    toolCallId: call,
    toolName: toolOf(call),
    content: toBlocks(content),
    isError: status !== "ok",
    timestamp: 0,
  };
}

export function toReply({ text, reasoning, calls }: Content): AssistantMessage {
  const content: AssistantMessage["content"] = [];
  if (reasoning) content.push({ type: "thinking", thinking: reasoning });
  if (text) content.push({ type: "text", text });
  for (const call of calls) {
    content.push({ type: "toolCall", id: call.call, name: call.tool, arguments: JSON.parse(call.arguments) });
  }
  return {
    role: "assistant",
    content,
    api: HOST_MODEL.api,
    provider: HOST_MODEL.provider,
    model: HOST_MODEL.id,
    usage: NO_USAGE,
    // Never "length": Pi would answer cut-off calls by itself, and the host must settle them.
    stopReason: calls.length > 0 ? "toolUse" : "stop",
    timestamp: 0,
  };
}

export function toBlocks({ text, images }: Content): (TextContent | ImageContent)[] {
  const blocks: (TextContent | ImageContent)[] = [{ type: "text", text }];
  for (const image of images) blocks.push({ type: "image", data: image.base64, mimeType: image.media_type });
  return blocks;
}
