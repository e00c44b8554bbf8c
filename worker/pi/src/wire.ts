// The part of wire v2 that this worker uses, in its JSON form. `docs/wire.md` is normative.

export type Role = "user" | "assistant" | "tool" | "note" | "summary";
export type Claim = "completed" | "parked" | "cancelled" | "failed";

export interface Handle {
  reference: string;
  role: Role;
}

export interface Meta extends Handle {
  bytes: number;
  tokens: number;
  calls: { call: string; tool: string | null }[];
  result: { call: string; status: string } | null;
}

export interface Content {
  text: string;
  reasoning: string;
  images: { media_type: string; base64: string }[];
  calls: { call: string; tool: string; arguments: string }[];
}

export interface Start {
  visibility: "blind" | "resolved";
  limits: { resolve_references: number; resolve_bytes: number; context_tokens: number };
  context: Meta[];
  context_total: number;
  open_calls: string[];
  unread: number;
  checkpoint: string | null;
}

export interface Requests {
  history: { scope: "context"; from: number };
  resolve: { messages: Handle[] };
  model: { keep: number; append: Handle[] };
  tools: { calls: string[] };
  compact: { messages: Handle[] };
}

export interface Answers {
  history: { messages: Meta[]; total: number };
  resolve: { messages: Content[] };
  model: { delivered: Meta[]; message: Meta };
  tools: { results: Meta[]; waiting: string[] };
  compact: { summary: Meta };
}

export interface Refusal {
  code: string;
  message: string;
}

export type Answer = Partial<Answers> & { refused?: Refusal };

/** Exactly one field is present. */
export interface HostFrame {
  start?: Start;
  reply?: { id: number; answer: Answer };
  input?: { unread: number };
  cancel?: object;
}

/** The global `turnhost`, which is all that a JavaScript worker can count on beyond the language. */
export interface Pipe {
  send(frame: object): void;
  listen(listener: (frame: HostFrame) => void): void;
}

declare global {
  var turnhost: Pipe;
}

export function handle({ reference, role }: Handle): Handle {
  return { reference, role };
}
