// A private `turnhost serve`, which ends with the program that started it. Only this file needs Node.js.

import { spawn } from "node:child_process";
import { randomBytes } from "node:crypto";
import { existsSync } from "node:fs";
import type { Socket } from "node:net";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";
import { TurnhostError } from "./error.ts";

/** How long the server has to let running tools finish. A run that it is killed over can be resumed. */
const STOP_MS = 10_000;

/** What is not given comes from the variables and the settings file, as for the command line. */
export interface LocalOptions {
  /** `PROVIDER/MODEL`, or `script/demo`. */
  model?: string | undefined;
  /** A loop, such as `rust`. */
  worker?: string | undefined;
  profile?: string | undefined;
  /** The folder of the settings and the store. */
  home?: string | undefined;
  /** Variables for the server, on top of this program's. */
  env?: Record<string, string> | undefined;
  /** The program. By default it is `TURNHOST_BINARY`, or else this package's own, or else `turnhost` on `PATH`. */
  binary?: string | undefined;
}

export interface LocalServer {
  url: string;
  token: string;
  stop(): Promise<void>;
}

function findBinary(given: string | undefined): string {
  // A package that was built from the source has no program, and a CommonJS bundle has no URL.
  const packaged = import.meta.url && fileURLToPath(new URL("../../bin/turnhost", import.meta.url));
  return given || process.env.TURNHOST_BINARY || (packaged && existsSync(packaged) ? packaged : "turnhost");
}

export async function startServer(options: LocalOptions): Promise<LocalServer> {
  const token = randomBytes(32).toString("hex");
  const env: NodeJS.ProcessEnv = { ...process.env, ...options.env, TURNHOST_TOKEN: token };
  for (const name of ["model", "worker", "profile", "home"] as const) {
    if (options[name]) env[`TURNHOST_${name.toUpperCase()}`] = options[name];
  }
  const binary = findBinary(options.binary);
  const flags = ["serve", "--json", "--listen", "127.0.0.1:0", "--until-stdin-ends"];
  // Detached, so that the program can still use its client after Ctrl-C, as to cancel a run.
  const server = spawn(binary, flags, { env, detached: true });
  const exited = new Promise((resolve) => server.once("exit", resolve));

  const url = await new Promise<string>((resolve, reject) => {
    let refusal = new TurnhostError("unreachable", `${binary} serve ended before it was ready; see stderr`);
    createInterface(server.stderr).on("line", (line) => {
      if (!line.startsWith('{"error":')) return console.warn(line);
      const { code, message } = JSON.parse(line).error;
      refusal = new TurnhostError(code, message);
    });
    createInterface(server.stdout).once("line", (line) => {
      const address = /^\{"url":"(.*)"\}$/.exec(line)?.[1];
      if (address) resolve(address);
      else server.kill();
    });
    server.once("close", () => reject(refusal));
    server.once("error", (cause) => {
      const message = `cannot start the program ${binary}; put turnhost on PATH, or name it with TURNHOST_BINARY`;
      reject(new TurnhostError("invalid_settings", message, { cause }));
    });
  });
  // A program that never closes its client can still end, and the server then ends with its stdin.
  for (const handle of [server, ...(server.stdio as unknown as Socket[])]) handle.unref();

  async function stop(): Promise<void> {
    server.kill();
    const overdue = setTimeout(() => server.kill("SIGKILL"), STOP_MS);
    server.ref();
    await exited;
    clearTimeout(overdue);
  }
  return { url, token, stop };
}
