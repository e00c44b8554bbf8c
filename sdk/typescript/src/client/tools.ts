// Functions as tools, and the schemas of their arguments and of a run's output.

import type * as api from "./api.ts";

const RESULT_BYTES_MAX = 1024 * 1024;
const CUT = "\n[The rest is left out: a result may have 1 MiB.]";

type JsonSchema = Record<string, unknown>;
type Validated<T> = { value: T; issues?: undefined } | { issues: ReadonlyArray<{ message: string }> };

/** The part that we use of Standard Schema and Standard JSON Schema, which Zod and ArkType implement. */
interface StandardSchema<T> {
  readonly "~standard": {
    readonly validate: (value: unknown) => Validated<T> | Promise<Validated<T>>;
    readonly jsonSchema: { readonly input: (options: { target: "draft-2020-12" }) => JsonSchema };
    readonly types?: { readonly output: T } | undefined;
  };
}

/** A schema that gives the type `T`, such as Zod's, or a plain JSON Schema. */
export type Schema<T> = StandardSchema<T> | (JsonSchema & { "~standard"?: undefined });

/** The call that a tool is running. */
export interface Call {
  /** It is the same if the call runs again, so use it as an idempotency key. */
  id: string;
  run: string;
  thread: string;
  sandbox: string;
  labels: Record<string, string>;
}

export interface Tool<Input = unknown> {
  name: string;
  /** What it does, for the model. */
  description: string;
  /** The schema of its arguments, which are an object. */
  input: Schema<Input>;
  /** Whether running a call twice does no harm. */
  replay_safe?: boolean;
  /** The model is shown text as it is, any other value as JSON, and the message of what is thrown. */
  run(input: Input, call: Call): unknown;
}

/** Gives `run` the type of `input`. */
export function tool<Input>(definition: Tool<Input>): Tool<Input> {
  return definition;
}

export function definitionOf({ name, description, input, replay_safe }: Tool): api.Tool {
  return { name, description, schema: jsonSchemaOf(input), replay_safe };
}

export function jsonSchemaOf(schema: Schema<unknown>): JsonSchema {
  const standard = schema["~standard"];
  if (!standard) return schema as JsonSchema;
  if (!standard.jsonSchema)
    throw new TypeError("this schema gives no JSON Schema; use Zod 4.2 or later, or give one");
  return standard.jsonSchema.input({ target: "draft-2020-12" });
}

/** The host has checked `value` against the JSON Schema. This adds the schema's own checks and conversions. */
export async function parse<T>(schema: Schema<T>, value: unknown): Promise<T> {
  const result = (await schema["~standard"]?.validate(value)) ?? { value: value as T };
  if (result.issues) throw new TypeError(result.issues.map(({ message }) => message).join("; "));
  return result.value;
}

/** What the model is shown of a function's result. Too much is cut here, or the server would refuse it all. */
export function resultText(value: unknown): string {
  // Encoding also replaces half of a surrogate pair, which JSON for the server cannot hold.
  const bytes = new TextEncoder().encode(typeof value === "string" ? value : jsonOf(value));
  const decoder = new TextDecoder("utf-8", { ignoreBOM: true });
  if (bytes.length <= RESULT_BYTES_MAX) return decoder.decode(bytes);
  return decoder.decode(bytes.subarray(0, RESULT_BYTES_MAX - CUT.length), { stream: true }) + CUT;
}

/** It never throws: the function has had its effect, and an error would have the model call it again. */
function jsonOf(value: unknown): string {
  const plain = (_: string, part: unknown) => {
    if (part instanceof Map) return Object.fromEntries(part);
    if (part instanceof Set) return [...part];
    return typeof part === "bigint" ? String(part) : part;
  };
  try {
    return JSON.stringify(value, plain) ?? "null";
  } catch (error) {
    return `[The tool ran, and its result cannot be shown as JSON: ${error}]`;
  }
}
