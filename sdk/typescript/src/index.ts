// The client of `turnhost serve`.

export type * as api from "./client/api.ts";
export type { Approval, Run } from "./client/api.ts";
export type {
  AttachOptions,
  ClientOptions,
  Content,
  Result,
  RunFilters,
  RunOptions,
  StartOptions,
  Thread,
} from "./client/client.ts";
export { Client } from "./client/client.ts";
export { TurnhostError } from "./client/error.ts";
export type { Event } from "./client/events.ts";
export type { LocalOptions } from "./client/local.ts";
export type { Handlers } from "./client/session.ts";
export { type Call, type Schema, type Tool, tool } from "./client/tools.ts";
