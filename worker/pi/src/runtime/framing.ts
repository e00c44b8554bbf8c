// Frames in the JSON codec, to and from a stream of bytes.

import type { HostFrame } from "../wire.ts";

const HEADER_BYTES = 6;
const VERSION = 2;

export function encode(frame: object): Buffer {
  const json = JSON.stringify(frame);
  const bytes = Buffer.alloc(HEADER_BYTES + Buffer.byteLength(json));
  bytes.writeUInt32BE(bytes.write(json, HEADER_BYTES));
  bytes[4] = VERSION;
  return bytes;
}

/** Reads one frame with `read`, which blocks, and gives 0 at the end of the stream. */
export function decode(read: (into: Buffer) => number): HostFrame | undefined {
  const exactly = (count: number) => {
    const bytes = Buffer.allocUnsafe(count);
    for (let filled = 0; filled < count; ) {
      const got = read(bytes.subarray(filled));
      if (got === 0) return undefined;
      filled += got;
    }
    return bytes;
  };
  const header = exactly(HEADER_BYTES);
  const payload = header && exactly(header.readUInt32BE());
  return payload && JSON.parse(payload.toString());
}
