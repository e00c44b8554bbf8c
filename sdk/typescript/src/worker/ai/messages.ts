// The AI SDK's messages, to and from the kit's.

import type { LanguageModel, ModelMessage, ToolResultPart } from "ai";
import type { Call, Image, Message, ToolResult } from "../index.ts";

export type Model = Extract<LanguageModel, { specificationVersion: "v4" }>;
export type CallOptions = Parameters<Model["doGenerate"]>[0];

type PromptMessage = CallOptions["prompt"][number];
type Part = Exclude<PromptMessage["content"], string>[number];
type Output = Extract<Part, { type: "tool-result" }>["output"];
type OutputPart = Extract<Output, { type: "content" }>["value"][number];

/**
 * Goes with a call through the SDK, which parses arguments and may fill in defaults. The host must get them back
 * as the model wrote them, or the reply is no longer the model's, and loses its signed reasoning.
 */
export function originalArguments(call: Call) {
  return { turnhost: { arguments: call.arguments } };
}

export function toModelMessages(messages: Message[]): ModelMessage[] {
  const toolNames = new Map<string, string>();
  return messages.map((message) => {
    if (message.role === "tool") {
      const [toolCallId, output] = [message.call, toOutput(message)];
      const toolName = toolNames.get(toolCallId) ?? "";
      return { role: "tool", content: [{ type: "tool-result", toolCallId, toolName, output }] };
    }
    const text = message.text ? [{ type: "text" as const, text: message.text }] : [];
    if (message.role === "user") return { role: "user", content: [...text, ...toFiles(message.images)] };
    const calls = (message.calls ?? []).map((call) => {
      toolNames.set(call.call, call.tool);
      return {
        type: "tool-call" as const,
        toolCallId: call.call,
        toolName: call.tool,
        input: JSON.parse(call.arguments),
        providerOptions: originalArguments(call),
      };
    });
    return { role: "assistant", content: [...text, ...calls] };
  });
}

export function toOutput({ text, images = [], failed }: ToolResult): ToolResultPart["output"] {
  if (failed) return { type: "error-text", value: text };
  if (images.length === 0) return { type: "text", value: text };
  return { type: "content", value: [{ type: "text", text }, ...toFiles(images)] };
}

function toFiles(images: Image[] = []) {
  return images.map(({ media_type, base64 }) => ({
    type: "file" as const,
    mediaType: media_type,
    data: { type: "data" as const, data: base64 },
  }));
}

/** A prompt's messages, apart from those of the system. */
export function fromPrompt(prompt: PromptMessage[]): Message[] {
  return prompt.flatMap(({ role, content }): Message[] => {
    if (role === "system") return [];
    if (role === "user") return [{ role, ...fromParts(content) }];
    if (role === "assistant")
      return [{ role, text: fromParts(content).text, calls: content.flatMap(fromCall) }];
    return content
      .filter((part) => part.type === "tool-result")
      .map(({ toolCallId, output }) => ({ role, call: toolCallId, ...fromOutput(output) }));
  });
}

function fromCall(part: Part): Call[] {
  if (part.type !== "tool-call") return [];
  const original = part.providerOptions?.turnhost?.arguments;
  const args = typeof original === "string" ? original : JSON.stringify(part.input);
  return [{ call: part.toolCallId, tool: part.toolName, arguments: args }];
}

function fromOutput(output: Output): Omit<ToolResult, "role" | "call"> {
  switch (output.type) {
    case "content":
      return fromParts(output.value);
    case "execution-denied":
      return { text: output.reason ?? "The call was denied.", failed: true };
    case "text":
    case "error-text":
      return { text: output.value, failed: output.type === "error-text" };
    case "json":
    case "error-json":
      return { text: JSON.stringify(output.value), failed: output.type === "error-json" };
  }
}

function fromParts(parts: (Part | OutputPart)[]): { text: string; images: Image[] } {
  const texts: string[] = [];
  const images: Image[] = [];
  for (const part of parts) {
    if (part.type === "text") texts.push(part.text);
    if (part.type !== "file") continue;
    const { data, mediaType } = part;
    if (data.type === "text") {
      texts.push(data.text);
    } else if (data.type === "data" && mediaType.startsWith("image/")) {
      images.push({ media_type: mediaType, base64: toBase64(data.data) });
    } else {
      throw new Error(`a ${mediaType} file cannot go to the model; give it as text, or as an image's bytes`);
    }
  }
  return { text: texts.join("\n"), images };
}

function toBase64(data: string | Uint8Array): string {
  return typeof data === "string"
    ? data
    : btoa(Array.from(data, (byte) => String.fromCharCode(byte)).join(""));
}
