// The parts of the web platform that the AI SDK needs, and QuickJS lacks. Import this before anything else.
//
// Each does what the SDK and Zod use, and no more. A runtime's own are left alone.

class TextEncoder {
  encode(text = ""): Uint8Array {
    return Uint8Array.from(unescape(encodeURIComponent(text.toWellFormed())), (byte) => byte.charCodeAt(0));
  }
}

/** Takes whole, valid UTF-8, and throws on anything else. */
class TextDecoder {
  decode(bytes: Uint8Array | ArrayBuffer = new Uint8Array()): string {
    const escapes = Array.from(new Uint8Array(bytes), (byte) => `%${byte.toString(16).padStart(2, "0")}`);
    return decodeURIComponent(escapes.join(""));
  }
}

class Headers extends Map<string, string> {
  constructor(init: Iterable<[string, string]> | Record<string, string> = {}) {
    super(Symbol.iterator in init ? init : Object.entries(init));
  }

  override get(name: string): string | undefined {
    return super.get(name.toLowerCase());
  }

  override set(name: string, value: string): this {
    return super.set(name.toLowerCase(), value);
  }
}

const ABSOLUTE_URL =
  /^([a-z][a-z\d+.-]*:)(?:\/\/(?:[^/?#]*@)?(\[[^\]]*\]|[^\s/?#:]*)(?::(\d*))?(?=[/?#]|$)|(?!\/\/))([^?#]*)([^#]*)(.*)$/is;

/** Splits an absolute URL, and normalises nothing but the case of its scheme and host. */
class URL {
  readonly href: string;
  readonly protocol: string;
  readonly hostname: string;
  readonly port: string;
  readonly pathname: string;
  readonly search: string;
  readonly hash: string;

  constructor(url: string | URL) {
    this.href = String(url);
    const parts = ABSOLUTE_URL.exec(this.href);
    if (!parts) throw new TypeError("Invalid URL");
    const [, protocol = "", hostname = "", port = "", pathname = "", search = "", hash = ""] = parts;
    this.protocol = protocol.toLowerCase();
    this.hostname = hostname.toLowerCase();
    this.port = port;
    this.pathname = pathname;
    this.search = search;
    this.hash = hash;
  }

  toString(): string {
    return this.href;
  }

  toJSON(): string {
    return this.href;
  }
}

/** The SDK extends the stream classes as it loads, and makes one only to stream. */
class Stream {
  constructor() {
    throw new Error("a worker in wasm has no streams; use generateText, or the isolation `process`");
  }
}

/** Copies arrays, plain objects, bytes and dates. */
function structuredClone(value: unknown): unknown {
  if (typeof value !== "object" || value === null) return value;
  if (Array.isArray(value)) return value.map(structuredClone);
  if (value instanceof Uint8Array) return value.slice();
  if (value instanceof Date) return new Date(value);
  return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, structuredClone(item)]));
}

const globals = {
  TextEncoder,
  TextDecoder,
  Headers,
  URL,
  ReadableStream: Stream,
  TransformStream: Stream,
  structuredClone,
};

for (const [name, value] of Object.entries(globals)) {
  if (!(name in globalThis)) Object.assign(globalThis, { [name]: value });
}

export {};
