// The frames that the kit uses, in their JSON form. `docs/wire.md` and `docs/grants.md` are normative.

export type Claim = "completed" | "parked" | "cancelled" | "failed";
/** Why a reply ended: the model had said all, it wants its calls made, or a cap or a filter cut it off. */
export type Stop = "end" | "calls" | "length" | "filter";

interface Handle {
  reference: string;
  role: "user" | "assistant" | "tool" | "note" | "summary";
}

export interface Meta extends Handle {
  bytes: number;
  calls: { call: string }[];
  result: { call: string; status: string } | null;
}

export interface Image {
  media_type: string;
  base64: string;
}

export interface Call {
  /** The call's id. */
  call: string;
  tool: string;
  /** A JSON object, as text. */
  arguments: string;
}

export interface Content {
  text: string;
  reasoning: string;
  images: Image[];
  calls: Call[];
}

export interface ToolDefinition {
  name: string;
  description: string;
  /** A JSON Schema, as text. */
  schema: string;
}

/** Each count is null if it is not known. */
export interface Usage {
  input_tokens: number | null;
  cached_tokens: number | null;
  output_tokens: number | null;
  cost_microusd: number | null;
}

export interface Description {
  tools: ToolDefinition[];
  model: string;
  models: string[];
  opening: number;
  keys: string[];
}

export interface Start {
  run: string;
  features: string[];
  limits: { frame_bytes: number; resolve_references: number; resolve_bytes: number; context_tokens: number };
  context: Meta[];
  context_total: number;
  open_calls: string[];
  unread: number;
}

export interface Requests {
  history: { scope: "context"; from: number };
  resolve: { messages: Handle[] };
  tools: { calls: string[] };
  describe: object;
  usage: object;
  generate: {
    key: string;
    model: string | null;
    system: string | null;
    briefing: boolean;
    messages: object[];
    host_tools: string[] | null;
    own_tools: ToolDefinition[];
    settings: string | null;
  };
  call: { key: string; tool: string; arguments: string };
  receive: { key: string };
  conclude: { text: string };
}

export interface Answers {
  history: { messages: Meta[] };
  resolve: { messages: Content[] };
  tools: { results: Meta[]; waiting: string[] };
  describe: Description;
  usage: { total: Usage };
  generate: { message: Meta; usage: Usage; stop: Stop; malformed: string[] };
  call: { message: Meta };
  receive: { messages: Meta[] };
  conclude: { message: Meta };
}

export type Answer = Partial<Answers> & { refused?: { code: string; message: string } };

/** Exactly one field is present. */
export interface HostFrame {
  start?: Start;
  reply?: { id: number; answer: Answer };
  input?: { unread: number };
  cancel?: object;
}

/** The global `turnhost`, which the host gives to a JavaScript worker. */
export interface Pipe {
  send(frame: object): void;
  listen(listener: (frame: HostFrame) => void): void;
}
