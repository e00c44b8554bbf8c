// Runs an agent of Vercel's AI SDK as a worker.

import {
  customProvider,
  isLoopFinished,
  type ModelMessage,
  type Output,
  type StepResult,
  ToolLoopAgent,
  type ToolLoopAgentSettings,
  type ToolSet,
} from "ai";
import { type Host, serve } from "../index.ts";
import { toModelMessages } from "./messages.ts";
import { hostModel, hostTools } from "./model.ts";

type Context = Record<string, unknown>;
type Settings = ToolLoopAgentSettings<unknown, ToolSet>;

let joined: Host | undefined;

/** The host, for one of the agent's tools that needs an effect: `host().call("http", ...)`. */
export function host(): Host {
  if (!joined) throw new Error("the host is there only once the agent runs; ask for it inside a tool");
  return joined;
}

/** The host's tools, for an agent that one of the agent's tools runs. */
export function tools(): ToolSet {
  return hostTools(host());
}

/**
 * Makes this script a worker that runs `agent`, with the host's model in place of its own and the host's tools
 * beside its own. A model that is named by a string anywhere else, as in a tool, is the host's too.
 * `call` has the agent's call options, as `generate` takes them.
 */
export function run<Options, Tools extends ToolSet, Runtime extends Context, Result extends Output.Output>(
  agent: ToolLoopAgent<Options, Tools, Runtime, Result>,
  call: { options?: Options } = {},
): void {
  const own = agent.settings as unknown as Settings;
  let history: ModelMessage[] = [];
  serve(
    async (host, input) => {
      globalThis.AI_SDK_DEFAULT_PROVIDER = {
        ...customProvider({}),
        languageModel: (name: string) => hostModel(host, name),
      };
      joined = host;
      // The SDK's default gives up after 20 steps. The run's budget parks it instead, so that it can go on.
      let settings: Settings = { ...own, stopWhen: own.stopWhen ?? isLoopFinished() };
      const running = new ToolLoopAgent<unknown, ToolSet>({
        ...settings,
        // What the agent's own returns takes the place of all its settings.
        async prepareCall(given) {
          const prepared = (await own.prepareCall?.(given)) ?? given;
          settings = withHost(prepared as Settings, host, (sent) => {
            history = sent;
          });
          return settings as typeof prepared;
        },
      });
      const messages = [...history, ...toModelMessages(input)];
      const { finalStep } = await running.generate({ messages, options: call.options });
      // Should the user say more, the conversation can go on only if every call has a result.
      const results = outputCalls(finalStep, settings).map(({ toolCallId }) => ({
        role: "tool" as const,
        call: toolCallId,
        text: "The user has been given this.",
      }));
      history = [...history, ...finalStep.response.messages, ...toModelMessages(results)];
      return answerOf(finalStep, settings);
    },
    { name: agent.id ?? "ai-sdk" },
  );
}

/** `onStep` is given the messages that each step sends. */
function withHost(own: Settings, host: Host, onStep: (messages: ModelMessage[]) => void): Settings {
  // A worker has no timers. The host has its own time limits.
  const { timeout: _, ...settings } = own;
  const added = host.tools.map(({ name }) => name).filter((name) => !own.tools?.[name]);
  return {
    ...settings,
    model: hostModel(host, own.model),
    tools: { ...hostTools(host), ...own.tools },
    ...(own.activeTools && { activeTools: [...own.activeTools, ...added] }),
    stopWhen: own.stopWhen ?? isLoopFinished(),
    async prepareStep(step) {
      const received = [...step.messages, ...toModelMessages(await host.receive())];
      const prepared = await own.prepareStep?.({ ...step, messages: received });
      const messages = prepared?.messages ?? received;
      onStep(messages);
      return { ...prepared, messages, ...(prepared?.model && { model: hostModel(host, prepared.model) }) };
    },
  };
}

/** The last reply's text, or the arguments of the call that the agent is meant to stop at. */
async function answerOf(step: StepResult<ToolSet>, settings: Settings): Promise<string> {
  if (step.toolCalls.length === 0) return step.text;
  if (step.content.some((part) => part.type === "tool-approval-request" && !part.isAutomatic)) {
    throw new Error(
      "a tool of the agent's own needs approval, which the host can ask only for the host's tools",
    );
  }
  const [output] = outputCalls(step, settings);
  if (output) return JSON.stringify(output.input);
  // A condition that one call meets alone is about that call. Any other, such as a count of steps, is a limit.
  const meets = async (toolCalls: typeof step.toolCalls) => {
    const steps = [Object.create(step, { toolCalls: { value: toolCalls } })];
    const conditions = [settings.stopWhen ?? []].flat();
    return (await Promise.all(conditions.map((condition) => condition({ steps })))).includes(true);
  };
  for (const call of step.toolCalls) {
    if (!call.dynamic && (await meets([call]))) return JSON.stringify(call.input);
  }
  throw new Error("the agent's `stopWhen` ended it before it had an answer");
}

/** The calls to tools that have no `execute`, at which an agent stops. */
function outputCalls({ toolCalls }: StepResult<ToolSet>, { tools }: Settings) {
  return toolCalls.filter(({ toolName, invalid }) => !invalid && !tools?.[toolName]?.execute);
}
