"""Runs an agent of the OpenAI Agents SDK as a turnhost worker."""

from __future__ import annotations

import asyncio
import dataclasses
import json
from collections.abc import AsyncIterator
from typing import Any, NoReturn, cast

import agents
from agents import Agent, FunctionTool, Handoff, ModelResponse, RunConfig, TResponseInputItem
from agents.items import TResponseOutputItem, TResponseStreamEvent
from agents.models.chatcmpl_converter import Converter
from agents.models.fake_id import FAKE_RESPONSES_ID
from agents.run import AgentRunner, set_default_agent_runner
from agents.tool_context import ToolContext
from openai.types import responses
from pydantic_core import to_jsonable_python

from . import Assistant, Call, Message, Settings, ToolResult, _chat, connect

__all__ = ["run", "tools"]


def run(agent: Agent[Any], **options: Any) -> NoReturn:
    """Takes the place of `Runner.run_sync(agent, prompt, **options)`, and ends the process.

    The agent, and each that it hands off to, gains the host's tools. Every agent that runs in the process
    asks the host's model, also in a guardrail or as a tool. The run's budget takes the place of `max_turns`.
    """
    host = connect()
    agents.set_tracing_disabled(True)
    set_default_agent_runner(_Runner())
    _adopt(agent, tools())
    options.setdefault("max_turns", None)
    history: list[TResponseInputItem] = []

    def loop(messages: list[Message]) -> object:
        nonlocal agent, history
        items = history + [item for message in messages for item in _input_items(message)]
        result = runner.run(agents.Runner.run(agent, items, **options))
        if result.interruptions:
            raise RuntimeError("nobody can answer a tool's `needs_approval`; use the host's approvals")
        agent, history = result.last_agent, result.to_input_list()
        return to_jsonable_python(result.final_output, fallback=str)

    with asyncio.Runner() as runner:
        host.serve(loop)


def tools() -> list[agents.Tool]:
    """The host's tools, for an agent that `run` does not give them to, such as one that is a tool."""
    host = connect()

    async def invoke(context: ToolContext[Any], arguments: str) -> str:
        call = Call(context.tool_call_id, context.tool_name, json.loads(arguments))
        return (await asyncio.to_thread(host.run, call)).text

    return [
        FunctionTool(tool.name, tool.description, tool.schema, invoke, strict_json_schema=False)
        for tool in host.tools
    ]


def _adopt(agent: Agent[Any], added: list[agents.Tool], seen: set[int] | None = None) -> Agent[Any]:
    """Gives an agent and its handoffs the host's model, and the `added` tools whose names are free."""
    seen = set() if seen is None else seen
    if id(agent) in seen:
        return agent
    seen.add(id(agent))
    if isinstance(agent.model, agents.Model):
        agent.model = _host_model(agent.model)
    agent.input_guardrails = _before_the_agent(agent.input_guardrails)
    names = {tool.name for tool in agent.tools}
    agent.tools = agent.tools + [tool for tool in added if tool.name not in names]
    agent.handoffs = [
        _adopt(target, added, seen) if isinstance(target, Agent) else _adopt_target(target, added)
        for target in agent.handoffs
    ]
    return agent


def _before_the_agent(guardrails: list[agents.InputGuardrail[Any]]) -> list[agents.InputGuardrail[Any]]:
    """The host takes one request at a time, so a guardrail beside the agent would lose to its first call."""
    return [dataclasses.replace(it, run_in_parallel=False) for it in guardrails]


def _adopt_target(handoff: Handoff[Any, Any], added: list[agents.Tool]) -> Handoff[Any, Any]:
    """A `Handoff` names its agent only when it is invoked."""
    if isinstance(handoff.on_invoke_handoff, _Adopting):
        handoff.on_invoke_handoff.added = handoff.on_invoke_handoff.added or added
    else:
        handoff.on_invoke_handoff = _Adopting(handoff.on_invoke_handoff, added)
    return handoff


@dataclasses.dataclass
class _Adopting:
    invoke: Any
    added: list[agents.Tool]

    async def __call__(self, context: agents.RunContextWrapper[Any], arguments: str) -> Agent[Any]:
        return _adopt(await self.invoke(context, arguments), self.added)


class _Runner(AgentRunner):
    """Guardrails and tools start runs of their own, which no `RunConfig` of the outer run reaches."""

    async def run(self, starting_agent: Agent[Any], input: Any, **options: Any) -> agents.RunResult:
        return await super().run(_adopt(starting_agent, []), input, **_with_host(options))

    def run_streamed(
        self, starting_agent: Agent[Any], input: Any, **options: Any
    ) -> agents.RunResultStreaming:
        return super().run_streamed(_adopt(starting_agent, []), input, **_with_host(options))


def _with_host(options: dict[str, Any]) -> dict[str, Any]:
    given = options.get("run_config") or RunConfig(tool_not_found_behavior="return_error_to_model")
    config = RunConfig(**given) if isinstance(given, dict) else given
    model = _host_model(config.model) if isinstance(config.model, agents.Model) else config.model
    guardrails = _before_the_agent(config.input_guardrails or [])
    config = dataclasses.replace(config, model=model, model_provider=_Provider(), input_guardrails=guardrails)
    return {**options, "run_config": config}


def _host_model(model: agents.Model) -> _Model:
    return model if isinstance(model, _Model) else _Model(getattr(model, "model", None))


class _Provider(agents.ModelProvider):
    def get_model(self, model_name: str | None) -> agents.Model:
        return _Model(model_name)


class _Model(agents.Model):
    def __init__(self, name: object) -> None:
        self._name = name if isinstance(name, str) else None

    async def get_response(
        self,
        system_instructions: str | None,
        input: str | list[TResponseInputItem],
        model_settings: agents.ModelSettings,
        tools: list[agents.Tool],
        output_schema: agents.AgentOutputSchemaBase | None,
        handoffs: list[Handoff[Any, Any]],
        *_: object,
        **__: object,
    ) -> ModelResponse:
        converted = Converter.items_to_messages(input, preserve_tool_output_all_content=True)
        system, messages = _chat.read_messages(converted)
        offered = [*map(Converter.tool_to_openai, tools), *map(Converter.convert_handoff_tool, handoffs)]
        reply = await asyncio.to_thread(
            connect().generate,
            messages,
            system="\n\n".join(filter(None, [system_instructions, system])) or None,
            tools=[_chat.read_tool(tool) for tool in offered],
            settings=_settings(model_settings, output_schema),
            model=self._name,
        )
        used = reply.usage.input_tokens or 0, reply.usage.output_tokens or 0
        usage = agents.Usage(requests=1, input_tokens=used[0], output_tokens=used[1], total_tokens=sum(used))
        return ModelResponse(_output_items(reply), usage, response_id=None)

    async def stream_response(self, *arguments: Any, **named: Any) -> AsyncIterator[TResponseStreamEvent]:
        """The host streams the reply to the user. The agent gets it whole."""
        whole = await self.get_response(*arguments, **named)
        usage = responses.ResponseUsage.model_construct(
            input_tokens=whole.usage.input_tokens,
            input_tokens_details=whole.usage.input_tokens_details,
            output_tokens=whole.usage.output_tokens,
            output_tokens_details=whole.usage.output_tokens_details,
            total_tokens=whole.usage.total_tokens,
        )
        response = responses.Response.model_construct(id=FAKE_RESPONSES_ID, output=whole.output, usage=usage)
        yield responses.ResponseCompletedEvent(
            type="response.completed", response=response, sequence_number=0
        )


def _settings(given: agents.ModelSettings, output: agents.AgentOutputSchemaBase | None) -> Settings:
    choice: Any = given.tool_choice
    settings = Settings(
        tool_choice=choice if choice in (None, "auto", "none", "required") else {"tool": choice},
        parallel_tool_calls=given.parallel_tool_calls,
        temperature=given.temperature,
        top_p=given.top_p,
        max_output_tokens=given.max_tokens,
    )
    if output and not output.is_plain_text():
        settings["output_schema"] = {"schema": output.json_schema(), "strict": output.is_strict_json_schema()}
    return settings


def _output_items(message: Assistant) -> list[TResponseOutputItem]:
    text = responses.ResponseOutputText(type="output_text", text=message.text, annotations=[])
    said = responses.ResponseOutputMessage(
        type="message", id=FAKE_RESPONSES_ID, role="assistant", status="completed", content=[text]
    )
    calls = (
        responses.ResponseFunctionToolCall(
            type="function_call", call_id=call.id, name=call.tool, arguments=json.dumps(call.arguments)
        )
        for call in message.calls
    )
    return [said, *calls] if message.text or not message.calls else [*calls]


def _input_items(message: Message) -> list[TResponseInputItem]:
    if isinstance(message, Assistant):
        return [
            cast(TResponseInputItem, item.model_dump(exclude_unset=True)) for item in _output_items(message)
        ]
    if isinstance(message, ToolResult):
        return [{"type": "function_call_output", "call_id": message.call, "output": message.text}]
    if not message.images:
        return [{"role": "user", "content": message.text}]
    parts: responses.ResponseInputMessageContentListParam = [{"type": "input_text", "text": message.text}]
    for image in message.images:
        parts.append({"type": "input_image", "image_url": _chat.data_url(image), "detail": "auto"})
    return [{"role": "user", "content": parts}]
