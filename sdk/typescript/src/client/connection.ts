// Requests to one server: its routes, its problems, and trying again while it is away.

import { type Operations, type Problem, ROUTES } from "./api.ts";
import { TurnhostError } from "./error.ts";

const URL_DEFAULT = "http://127.0.0.1:7717";
const SILENCE_MS_MAX = 120_000;
const PAUSE_MS_FIRST = 50;
const PAUSE_MS_MAX = 1000;
/** The server, or a proxy before it, is restarting. */
const AWAY = [502, 503, 504];
const QUEUE_FULL = 429;

export interface Request<Id extends keyof Operations> {
  /** Those that the path does not name go in the query. */
  parameters?: Operations[Id]["parameters"];
  body?: Operations[Id]["body"];
  /** A body that is not JSON. */
  content?: Blob;
  headers?: Record<string, string>;
  /** Set if it would do harm for the server to get it twice. */
  once?: boolean;
  /** How long the server may be silent. With 0 there is no limit. */
  silenceMs?: number;
  signal?: AbortSignal | undefined;
}

export interface Answer {
  headers: Headers;
  chunks: AsyncGenerator<Uint8Array>;
}

export class Connection {
  readonly url: string;
  readonly #token: string;
  readonly #retryForMs: number;
  /** Until the server has answered once, a failure more likely means a wrong address than a restart. */
  #hasAnswered = false;

  constructor(url: string | undefined, token: string | undefined, retryForMs: number) {
    const env = globalThis.process?.env;
    this.url = (url || env?.TURNHOST_URL || URL_DEFAULT).trim().replace(/\/+$/, "");
    this.#token = (token || env?.TURNHOST_TOKEN || "").trim();
    this.#retryForMs = retryForMs;
    if (!/^https?:\/\//.test(this.url) || !URL.canParse(this.url)) {
      throw new TurnhostError(
        "invalid_settings",
        `${this.url} is not a URL; give one such as ${URL_DEFAULT}`,
      );
    }
    if (!/^[!-~]+$/.test(this.#token)) {
      const message =
        "there is no usable token; give the server's, set TURNHOST_TOKEN, or use Client.local()";
      throw new TurnhostError("invalid_settings", message);
    }
  }

  async json<Id extends keyof Operations>(id: Id, request: Request<Id>): Promise<Operations[Id]["response"]> {
    const text = await this.text(id, request);
    try {
      return JSON.parse(text);
    } catch (cause) {
      throw new TurnhostError("unreachable", `${this.url} answered, and not as turnhost does`, { cause });
    }
  }

  async text<Id extends keyof Operations>(id: Id, request: Request<Id>): Promise<string> {
    const retries = this.retries();
    for (;;) {
      try {
        return await decode((await this.open(id, request)).chunks);
      } catch (error) {
        await retries.wait(error, request);
      }
    }
  }

  /** Makes one attempt, and gives a successful answer. Its chunks must be read, or left with `break`. */
  async open<Id extends keyof Operations>(id: Id, request: Request<Id>): Promise<Answer> {
    const { body, content, signal, silenceMs = SILENCE_MS_MAX } = request;
    signal?.throwIfAborted();
    // Made before the attempt, so that a bad header or body is not taken for a broken connection.
    const headers = new Headers({ authorization: `Bearer ${this.#token}`, ...request.headers });
    if (body !== undefined) headers.set("content-type", "application/json");
    const init = { method: ROUTES[id][0], headers, body: content ?? JSON.stringify(body) ?? null };
    const url = this.#address(id, request.parameters ?? {});

    const abort = new AbortController();
    const within = async <T>(step: Promise<T>): Promise<T> => {
      const stop = () => abort.abort();
      const timer = silenceMs ? setTimeout(stop, silenceMs) : undefined;
      signal?.addEventListener("abort", stop);
      if (signal?.aborted) stop();
      try {
        return await step;
      } catch (cause) {
        signal?.throwIfAborted();
        const message = `cannot reach ${this.url} (${causeOf(cause)}); is \`turnhost serve\` running there?`;
        throw new TurnhostError("unreachable", message, { cause });
      } finally {
        clearTimeout(timer);
        signal?.removeEventListener("abort", stop);
      }
    };
    // To be able to follow a redirect, `fetch` would keep all of an upload in memory.
    const response = await within(fetch(url, { ...init, redirect: "error", signal: abort.signal }));
    this.#hasAnswered = true;
    async function* read(): AsyncGenerator<Uint8Array> {
      const reader = response.body?.getReader();
      try {
        while (reader) {
          const { done, value } = await within(reader.read());
          if (done) return;
          yield value;
        }
      } finally {
        await reader?.cancel().catch(() => {});
      }
    }
    if (!response.ok) throw this.#problem(response, await decode(read()));
    return { headers: response.headers, chunks: read() };
  }

  retries(): Retries {
    return new Retries(() => (this.#hasAnswered ? this.#retryForMs : 0));
  }

  #address(id: keyof Operations, parameters: object): string {
    let path: string = ROUTES[id][1];
    const query = new URLSearchParams();
    for (const [name, value] of Object.entries(parameters)) {
      if (path.includes(`{${name}}`)) path = path.replace(`{${name}}`, encodeURIComponent(value));
      else if (value !== undefined) for (const one of [value].flat()) query.append(name, String(one));
    }
    return `${this.url}${path}${query.size > 0 ? `?${query}` : ""}`;
  }

  #problem({ status, headers }: Response, text: string): TurnhostError {
    if (headers.get("content-type") !== "application/problem+json") {
      return new TurnhostError("unreachable", `${this.url} answered ${status}, and not as turnhost does`, {
        status,
      });
    }
    const { code, detail, remedies }: Problem = JSON.parse(text);
    return new TurnhostError(code, detail, { status, remedies });
  }
}

/** Paces the attempts at one request, from its first failure. */
class Retries {
  readonly #durationMs: () => number;
  #deadline: number | undefined;
  #pauseMs = PAUSE_MS_FIRST;

  constructor(durationMs: () => number) {
    this.#durationMs = durationMs;
  }

  /** Waits for the next attempt, or throws `error` if there is to be none. */
  async wait(error: unknown, request: { once?: boolean }): Promise<void> {
    if (!(error instanceof TurnhostError)) throw error;
    this.#deadline ??= performance.now() + this.#durationMs();
    const hadNoEffect = error.status === QUEUE_FULL || causeOf(error.cause) === "ECONNREFUSED";
    const mayPass = error.status === undefined || AWAY.includes(error.status);
    if (!(hadNoEffect || (mayPass && !request.once)) || performance.now() >= this.#deadline) throw error;
    await sleep(this.#pauseMs);
    this.#pauseMs = Math.min(this.#pauseMs * 2, PAUSE_MS_MAX);
  }
}

export function sleep(ms: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, ms));
}

export async function decode(chunks: AsyncIterable<Uint8Array>): Promise<string> {
  const decoder = new TextDecoder();
  let text = "";
  for await (const chunk of chunks) text += decoder.decode(chunk, { stream: true });
  return text + decoder.decode();
}

/** `fetch` says only that it failed, and keeps the system's code further down. */
function causeOf(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  if ("code" in error && typeof error.code === "string") return error.code;
  return error.cause ? causeOf(error.cause) : error.message;
}
