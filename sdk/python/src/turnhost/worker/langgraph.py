"""Runs a LangGraph graph, such as one from LangChain's `create_agent`, as a turnhost worker.

A compiled graph keeps its models out of reach. So the host answers in their place as LangChain's cache, which
every chat model asks before its provider. A cache is not told the request, so a callback notes that just
before.
"""

from __future__ import annotations

import asyncio
import contextlib
import json
import uuid
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NoReturn

import langsmith
from langchain_core.caches import BaseCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.exceptions import ContextOverflowError
from langchain_core.globals import set_llm_cache
from langchain_core.language_models import BaseChatModel, LanguageModelInput
from langchain_core.messages import (
    AIMessage,
    BaseMessage,
    ToolMessage,
    convert_to_messages,
    convert_to_openai_messages,
    messages_from_dict,
)
from langchain_core.outputs import ChatGeneration, ChatResult, Generation
from langchain_core.runnables import Runnable, RunnableConfig
from langchain_core.tools import BaseTool
from langchain_core.tracers.context import register_configure_hook
from langchain_core.utils.function_calling import convert_to_openai_tool
from langgraph.prebuilt import ToolNode
from langgraph.pregel import Pregel
from pydantic_core import to_jsonable_python

from . import Call, ContextOverflow, Message, OutputSchema, Settings, Tool, _chat, connect
from ._messages import Json

__all__ = ["model", "run", "tools"]

_STEPS_MAX = 1_000_000

_parameters: ContextVar[Json] = ContextVar("turnhost_parameters")


def run(
    graph: Pregel[Any, Any, Any, Any],
    config: RunnableConfig | None = None,
    *,
    asynchronous: bool = False,
    **options: Any,
) -> NoReturn:
    """Takes the place of `graph.invoke({"messages": [...]}, config, **options)`, and ends the process.

    With `asynchronous`, it takes the place of `ainvoke`.

    The host answers for every chat model in the process. Its tools are added to the graph's `ToolNode`, and
    to each request that offers one of that node's. The answer is the state's `structured_response`, or else
    its last message.
    """
    host = connect()
    langsmith.configure(enabled=False)
    # As a default, it is in every thread's context.
    observer = ContextVar[Any]("turnhost_observer", default=_Observer())  # noqa: B039
    register_configure_hook(observer, inheritable=True)
    set_llm_cache(_HostCache(_add_tools(graph)))
    config = {"recursion_limit": _STEPS_MAX, **(config or {})}
    config["configurable"] = {"thread_id": str(uuid.uuid4()), **config.get("configurable", {})}
    state: Json = {}

    def loop(messages: list[Message]) -> object:
        nonlocal state
        new = convert_to_messages(map(_chat.write_message, messages))
        kept = (
            {} if graph.checkpointer else {key: state[key] for key in state.keys() - {"structured_response"}}
        )
        given = {**kept, "messages": [*kept.get("messages", []), *new]}
        if asynchronous:
            state = asyncio.run(graph.ainvoke(given, config, **options))
        else:
            state = graph.invoke(given, config, **options)
        if interrupts := state.get("__interrupt__"):
            raise RuntimeError(
                f"nobody can answer the graph's interrupt; use the host's approvals: {interrupts}"
            )
        if state.get("structured_response") is not None:
            return to_jsonable_python(state["structured_response"], fallback=str)
        return str(convert_to_messages(state["messages"][-1:])[0].text)

    host.serve(loop)


def model(name: str | None = None) -> BaseChatModel:
    """The host's model, for a program that has no provider's package, or that calls a model's `stream`."""
    return _ChatModel(model_name=name, profile={"max_input_tokens": connect().context_tokens})


def tools() -> list[BaseTool]:
    """The host's tools, for a graph that has no `ToolNode` of its own, or has it in a subgraph."""
    return [
        _HostTool(name=it.name, description=it.description, args_schema=it.schema) for it in connect().tools
    ]


def _add_tools(graph: Pregel[Any, Any, Any, Any]) -> dict[str, list[Tool]]:
    """Returns, for each tool that a node had, the host's tools that the node has gained."""
    gained: dict[str, list[Tool]] = {}
    for node in graph.nodes.values():
        if isinstance(node.bound, ToolNode):
            held = node.bound.tools_by_name
            added = [tool for tool in connect().tools if tool.name not in held]
            gained |= {name: added for name in held}
            held.update({tool.name: tool for tool in tools() if tool.name not in held})
    return gained


class _HostTool(BaseTool):
    """`run` has the call's id, which `_run` can only be given through a schema of Python's."""

    def run(self, tool_input: Any, *arguments: Any, tool_call_id: str | None = None, **named: Any) -> Any:
        if tool_call_id is None:
            return self._run(**tool_input)
        result = connect().run(Call(tool_call_id, self.name, tool_input))
        status = "error" if result.failed else "success"
        return ToolMessage(result.text, name=self.name, tool_call_id=tool_call_id, status=status)

    async def arun(self, *arguments: Any, **named: Any) -> Any:
        return await asyncio.to_thread(self.run, *arguments, **named)

    def _run(self, **arguments: Any) -> str:
        return connect().call(self.name, arguments).text


class _ChatModel(BaseChatModel):
    model_name: str | None = None

    @property
    def _llm_type(self) -> str:
        return "turnhost"

    @property
    def _identifying_params(self) -> Json:
        return {"model_name": self.model_name}

    def bind_tools(
        self, tools: Sequence[Json | type | Callable[..., Any] | BaseTool], **named: Any
    ) -> Runnable[LanguageModelInput, AIMessage]:
        return self.bind(tools=[convert_to_openai_tool(tool) for tool in tools], **named)

    def _generate(
        self,
        messages: list[BaseMessage],
        stop: list[str] | None = None,
        run_manager: Any = None,
        **named: Any,
    ) -> ChatResult:
        parameters = {"model_name": self.model_name, "stop": stop, **named}
        return ChatResult(generations=[_generate(messages, parameters, {})])


class _Observer(BaseCallbackHandler):
    run_inline = True

    def on_chat_model_start(self, serialized: Json, messages: list[list[BaseMessage]], **named: Any) -> None:
        _parameters.set(named["invocation_params"])


class _HostCache(BaseCache):
    def __init__(self, gained: dict[str, list[Tool]]) -> None:
        self._gained = gained

    def lookup(self, prompt: str, llm_string: str) -> Sequence[Generation]:
        messages = messages_from_dict(
            [{"type": it["kwargs"]["type"], "data": it["kwargs"]} for it in json.loads(prompt)]
        )
        return [_generate(messages, _parameters.get(), self._gained)]

    def update(self, prompt: str, llm_string: str, return_val: Sequence[Generation]) -> None:
        """The host's journal has it."""

    def clear(self, **named: Any) -> None:
        """The host's journal cannot be cleared."""


def _generate(given: list[BaseMessage], parameters: Json, gained: dict[str, list[Tool]]) -> ChatGeneration:
    system, messages = _chat.read_messages(convert_to_openai_messages(given))
    own = [_chat.read_tool(convert_to_openai_tool(tool)) for tool in parameters.get("tools") or ()]
    offered = {added.name: added for tool in own for added in gained.get(tool.name, ())}
    offered |= {tool.name: tool for tool in own}
    settings = _settings(parameters)
    name = parameters.get("model_name") or parameters.get("model")
    try:
        reply = connect().generate(
            messages, system=system, tools=[*offered.values()], settings=settings, model=name
        )
    except ContextOverflow as error:
        raise ContextOverflowError(str(error)) from error

    used = reply.usage.input_tokens or 0, reply.usage.output_tokens or 0
    message = AIMessage(
        reply.text,
        tool_calls=[{"id": call.id, "name": call.tool, "args": call.arguments} for call in reply.calls],
        usage_metadata={"input_tokens": used[0], "output_tokens": used[1], "total_tokens": sum(used)},
        response_metadata={"finish_reason": _chat.finish_reason(reply)},
    )
    if settings.get("output_schema") and not reply.calls:
        # That is where ChatOpenAI's `with_structured_output` looks.
        with contextlib.suppress(ValueError):
            message.additional_kwargs["parsed"] = json.loads(reply.text)
    return ChatGeneration(message=message)


def _settings(parameters: Json) -> Settings:
    """Reads what the chat models of OpenAI and Anthropic would send."""
    return Settings(
        tool_choice=_tool_choice(parameters.get("tool_choice")),
        parallel_tool_calls=parameters.get("parallel_tool_calls"),
        output_schema=_output_schema(parameters),
        temperature=parameters.get("temperature"),
        top_p=parameters.get("top_p"),
        stop=[stop] if isinstance(stop := parameters.get("stop"), str) else stop,
        max_output_tokens=parameters.get("max_completion_tokens") or parameters.get("max_tokens"),
    )


def _tool_choice(choice: Any) -> Any:
    if isinstance(choice, dict):
        choice = choice.get("function", choice).get("name") or choice.get("type")
    if choice in (True, "any", "required"):
        return "required"
    return choice if choice in (None, "auto", "none") else {"tool": choice}


def _output_schema(parameters: Json) -> OutputSchema | None:
    form = parameters.get("response_format") or (parameters.get("output_config") or {}).get("format")
    if isinstance(form, type):
        return {"schema": convert_to_openai_tool(form, strict=True)["function"]["parameters"], "strict": True}
    described = form and form.get("json_schema", form)
    if not described or "schema" not in described:
        return None
    return {"schema": described["schema"], "strict": bool(described.get("strict"))}
