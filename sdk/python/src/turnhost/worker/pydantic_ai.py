"""Runs a Pydantic AI agent as a turnhost worker."""

from __future__ import annotations

import asyncio
import base64
import contextlib
import gc
import json
from collections.abc import AsyncIterator, Sequence
from typing import Any, NoReturn

import pydantic_ai
from pydantic_ai import Agent, RunContext, UsageLimits
from pydantic_ai import messages as parts
from pydantic_ai.capabilities import ReinjectSystemPrompt
from pydantic_ai.models.function import AgentInfo, DeltaToolCall, DeltaToolCalls, FunctionModel
from pydantic_ai.tools import ToolDefinition
from pydantic_ai.toolsets import FunctionToolset
from pydantic_ai.usage import RequestUsage
from pydantic_core import to_jsonable_python

from . import Assistant, Call, Image, Message, Reply, Settings, Tool, ToolResult, User, connect

__all__ = ["model", "run", "toolset"]

_FINISH_REASONS: dict[str, parts.FinishReason] = {
    "end": "stop",
    "calls": "tool_call",
    "length": "length",
    "filter": "content_filter",
}


def run(agent: Agent[Any, Any], **options: Any) -> NoReturn:
    """Takes the place of `agent.run_sync(prompt, **options)`, and ends the process.

    The agent gains the host's tools. Every agent that exists by now asks the host's model, also one that a
    tool delegates to. The run's budget takes the place of the limit on requests.
    """
    host = connect()
    pydantic_ai.BANNER_ENABLED = False
    Agent.instrument_all(False)
    leaves: list[object] = []
    for held in [*agent.toolsets, *options.get("toolsets", ())]:
        held.apply(leaves.append)
    own = {name for leaf in leaves if isinstance(leaf, FunctionToolset) for name in leaf.tools}
    options = {
        "usage_limits": UsageLimits(request_limit=None),
        **options,
        "toolsets": [*options.get("toolsets", ()), toolset().filtered(lambda _, tool: tool.name not in own)],
        # The agent leaves its system prompt out when it is given a history.
        "capabilities": [*options.get("capabilities", ()), ReinjectSystemPrompt()],
    }
    history: list[parts.ModelMessage] = []

    def loop(messages: list[Message]) -> object:
        nonlocal history
        last = messages[-1]
        prompt = _user_content(last) if isinstance(last, User) else None
        history += _write_messages(messages if prompt is None else messages[:-1])
        result = agent.run_sync(prompt, message_history=history, **options)
        if isinstance(result.output, pydantic_ai.DeferredToolRequests):
            raise NotImplementedError(
                "nobody can answer the agent's deferred calls; use the host's approvals"
            )
        history = result.all_messages()
        return to_jsonable_python(result.output, fallback=str)

    with contextlib.ExitStack() as overrides:
        # Pydantic AI keeps no list of its agents, and has no default model that would reach them all.
        for other in [found for found in gc.get_objects() if issubclass(type(found), Agent)]:
            overrides.enter_context(
                other.override(model=model(getattr(other.model, "model_name", other.model)))
            )
        host.serve(loop)


def model(name: str | None = None) -> FunctionModel:
    """The host's model, for an agent that is made while the run goes on."""

    async def generate(given: list[parts.ModelMessage], info: AgentInfo) -> Reply:
        system, messages = _read_messages(given)
        return await asyncio.to_thread(
            connect().generate,
            messages,
            system="\n\n".join(filter(None, [*system, info.instructions])) or None,
            tools=[Tool(it.name, it.description or "", it.parameters_json_schema) for it in _offered(info)],
            settings=_settings(info),
            model=name,
        )

    async def respond(given: list[parts.ModelMessage], info: AgentInfo) -> parts.ModelResponse:
        reply = await generate(given, info)
        response = _response(reply)
        response.usage = RequestUsage(
            input_tokens=reply.usage.input_tokens or 0,
            cache_read_tokens=reply.usage.cached_tokens or 0,
            output_tokens=reply.usage.output_tokens or 0,
        )
        response.finish_reason = _FINISH_REASONS[reply.stop]
        return response

    async def stream(given: list[parts.ModelMessage], info: AgentInfo) -> AsyncIterator[str | DeltaToolCalls]:
        """The host streams the reply to the user. The agent gets it whole."""
        reply = await generate(given, info)
        if reply.text or not reply.calls:
            yield reply.text
        for index, call in enumerate(reply.calls):
            yield {index: DeltaToolCall(call.tool, json.dumps(call.arguments), tool_call_id=call.id)}

    return _Model(respond, stream_function=stream, model_name=name or connect().model)


class _Model(FunctionModel):
    @classmethod
    def supported_native_tools(cls) -> frozenset[Any]:
        """None, so that the framework takes a tool's local fallback, or else refuses it."""
        return frozenset()


def toolset() -> FunctionToolset[Any]:
    """The host's tools, for an agent that `run` does not give them to, such as a delegate."""
    host = connect()

    async def invoke(context: RunContext[Any], /, **arguments: Any) -> str:
        call = Call(context.tool_call_id or "", context.tool_name or "", arguments)
        return (await asyncio.to_thread(host.run, call)).text

    return FunctionToolset(
        [
            pydantic_ai.Tool.from_schema(invoke, it.name, it.description, it.schema, takes_ctx=True)
            for it in host.tools
        ]
    )


def _offered(info: AgentInfo) -> list[ToolDefinition]:
    choice = (info.model_settings or {}).get("tool_choice")
    chosen = [] if choice == "none" else getattr(choice, "function_tools", choice)
    functions = [it for it in info.function_tools if not isinstance(chosen, list) or it.name in chosen]
    return functions if isinstance(choice, list) else [*functions, *info.output_tools]


def _settings(info: AgentInfo) -> Settings:
    given = info.model_settings or {}
    choice = given.get("tool_choice")
    must_call = choice == "required" or isinstance(choice, list) or not info.allow_text_output
    settings = Settings(
        tool_choice="required" if must_call else None,
        parallel_tool_calls=given.get("parallel_tool_calls"),
        temperature=given.get("temperature"),
        top_p=given.get("top_p"),
        stop=given.get("stop_sequences"),
        max_output_tokens=given.get("max_tokens"),
    )
    parameters = info.model_request_parameters
    if parameters.output_mode == "native" and (output := parameters.output_object):
        settings["output_schema"] = {"schema": output.json_schema, "strict": bool(output.strict)}
    return settings


def _read_messages(given: Sequence[parts.ModelMessage]) -> tuple[list[str], list[Message]]:
    system: list[str] = []
    messages: list[Message] = []
    for message in given:
        if isinstance(message, parts.ModelResponse):
            calls = (Call(it.tool_call_id, it.tool_name, it.args_as_dict()) for it in message.tool_calls)
            messages.append(Assistant(message.text or "", tuple(calls)))
            continue
        for part in message.parts:
            if isinstance(part, parts.SystemPromptPart):
                system.append(part.content)
            elif isinstance(part, parts.UserPromptPart):
                messages.append(_read_content(part.content))
            elif isinstance(part, parts.ToolReturnPart):
                text, files = part.model_response_str_and_user_content()
                failed = part.outcome != "success"
                messages.append(ToolResult(part.tool_call_id, text, _read_content(files).images, failed))
            else:
                raise TypeError(f"the host cannot send a `{part.part_kind}` to the model")
    return system, messages


def _read_content(content: str | Sequence[parts.UserContent]) -> User:
    texts, images = [], []
    for item in [content] if isinstance(content, str) else content:
        if isinstance(item, str | parts.TextContent):
            texts.append(item if isinstance(item, str) else item.content)
        elif isinstance(item, parts.BinaryContent) and item.is_image:
            images.append(Image(item.media_type, item.base64))
        elif not isinstance(item, parts.CachePoint):
            raise TypeError(f"the host takes text and images as data, and not a {type(item).__name__}")
    return User("\n".join(texts), tuple(images))


def _write_messages(messages: Sequence[Message]) -> list[parts.ModelMessage]:
    written: list[parts.ModelMessage] = []
    tool_names: dict[str, str] = {}
    for message in messages:
        if isinstance(message, Assistant):
            tool_names = {call.id: call.tool for call in message.calls}
            written.append(_response(message))
        elif isinstance(message, ToolResult):
            returned = parts.ToolReturnPart(tool_names[message.call], message.text, tool_call_id=message.call)
            written.append(parts.ModelRequest([returned]))
        else:
            written.append(parts.ModelRequest([parts.UserPromptPart(_user_content(message))]))
    return written


def _user_content(message: User) -> str | list[parts.UserContent]:
    images = [
        parts.BinaryContent(base64.b64decode(it.base64), media_type=it.media_type) for it in message.images
    ]
    return [message.text, *images] if images else message.text


def _response(message: Assistant) -> parts.ModelResponse:
    calls = [parts.ToolCallPart(call.tool, call.arguments, tool_call_id=call.id) for call in message.calls]
    return parts.ModelResponse([parts.TextPart(message.text), *calls] if message.text else calls)
