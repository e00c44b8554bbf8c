// The live context: Pi's messages, each beside the host's name for it.

import type { Message } from "@earendil-works/pi-ai";
import type { Host } from "./host.ts";
import { toMessage } from "./messages.ts";
import { type Content, type Handle, handle, type Meta, type Start } from "./wire.ts";

interface Entry extends Handle {
  tokens: number;
}

export interface Resolved {
  meta: Meta;
  content: Content;
}

export class Transcript {
  readonly messages: Message[] = [];
  readonly #entries: Entry[] = [];
  readonly #host: Host;
  readonly #limits: Start["limits"];
  /** How much of the transcript is the host's last list. */
  #sent = 0;

  constructor(host: Host, limits: Start["limits"]) {
    this.#host = host;
    this.#limits = limits;
  }

  /** Fetches content, in as few requests as the limits allow. */
  async resolve(metas: Meta[]): Promise<Resolved[]> {
    const resolved: Resolved[] = [];
    for (const batch of batches(metas, this.#limits)) {
      const { messages } = await this.#host.ask("resolve", { messages: batch.map(handle) });
      for (let index = 0; index < batch.length; index++) {
        resolved.push({ meta: batch[index] as Meta, content: messages[index] as Content });
      }
    }
    return resolved;
  }

  /** Appends messages that complete the host's last list. */
  extendSent(resolved: Resolved[]): void {
    let calls: Content["calls"] = [];
    const toolOf = (id: string) => calls.find(({ call }) => call === id)?.tool ?? "";
    for (const { meta, content } of resolved) {
      if (meta.role === "assistant") calls = content.calls;
      this.push(meta, toMessage(meta, content, toolOf));
    }
    this.#sent = this.messages.length;
  }

  push({ reference, role, tokens }: Meta, message: Message): void {
    this.#entries.push({ reference, role, tokens });
    this.messages.push(message);
  }

  /** The transcript as a change to the host's last list. */
  change(): { keep: number; append: Handle[] } {
    return { keep: this.#sent, append: this.#entries.slice(this.#sent).map(handle) };
  }

  /** Has the host summarise all but the last quarter, or everything if that was tried and did not suffice. */
  async compact(): Promise<void> {
    const total = this.#entries.reduce((sum, { tokens }) => sum + tokens, 0);
    const replaced = tailStart(this.#entries, this.#host.memory.squeezed ? 0 : Math.floor(total / 4));
    const messages = this.#entries.slice(0, replaced).map(handle);
    const { summary } = await this.#host.ask("compact", { messages });
    this.#host.remember({ squeezed: true });
    const resolved = await this.resolve([summary]);
    const tailEntries = this.#entries.splice(0).slice(replaced);
    const tailMessages = this.messages.splice(0).slice(replaced);
    this.extendSent(resolved);
    for (const entry of tailEntries) this.#entries.push(entry);
    for (const message of tailMessages) this.messages.push(message);
    this.#sent = this.messages.length;
  }
}

/** Where the longest tail starts that fits `allowance`, parts no result from its call, and is not everything. */
function tailStart(entries: Entry[], allowance: number): number {
  let start = entries.length;
  let tail = 0;
  for (let index = entries.length - 1; index > 0; index--) {
    const { tokens, role } = entries[index] as Entry;
    tail += tokens;
    if (tail > allowance) break;
    if (role !== "tool") start = index;
  }
  return start;
}

function batches(metas: Meta[], limits: Start["limits"]): Meta[][] {
  const all: Meta[][] = [];
  let bytes = 0;
  for (const meta of metas) {
    const last = all[all.length - 1];
    bytes += meta.bytes;
    if (last && last.length < limits.resolve_references && bytes <= limits.resolve_bytes) {
      last.push(meta);
    } else {
      all.push([meta]);
      bytes = meta.bytes;
    }
  }
  return all;
}
