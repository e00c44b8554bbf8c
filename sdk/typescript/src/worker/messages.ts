// Messages as a loop holds them, to and from the wire's forms.

import type { Call, Content, Image, Meta } from "./wire.ts";

/** The user's words, or a note or a summary from the host. */
export interface UserMessage {
  role: "user";
  text: string;
  images?: Image[];
}

export interface AssistantMessage {
  role: "assistant";
  text: string;
  calls?: Call[];
}

export interface ToolResult {
  role: "tool";
  /** The id of the call that it answers. */
  call: string;
  text: string;
  images?: Image[];
  failed?: boolean;
}

export type Message = UserMessage | AssistantMessage | ToolResult;

export function fromWire({ role, result }: Meta, { text, images, calls }: Content): Message {
  if (result) return { role: "tool", call: result.call, text, images, failed: result.status !== "ok" };
  return role === "assistant" ? { role, text, calls } : { role: "user", text, images };
}

/** `originals` has calls, by their ids, that the host knows in another form than the loop does. */
export function toWire(message: Message, originals: Map<string, Call>): object {
  // A string that was cut in the middle of a character has no UTF-8 form, and would spoil the frame.
  const text = message.text.toWellFormed();
  switch (message.role) {
    case "user":
      return { user: { text, images: message.images ?? [] } };
    case "assistant":
      return {
        assistant: { text, calls: (message.calls ?? []).map((call) => originals.get(call.call) ?? call) },
      };
    case "tool": {
      const { call, images = [], failed = false } = message;
      return { tool: { call, text, images, failed } };
    }
  }
}
