"""The host, as a loop with grants sees it."""

from __future__ import annotations

import copy
import dataclasses
import functools
import json
import os
import sysconfig
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from typing import NoReturn

from ._connection import Connection, ContextOverflow, Refused
from ._keys import Keys
from ._messages import Assistant, Call, Image, Json, Message, Reply, Settings, Tool, ToolResult, Usage, User
from ._order import CallOrder
from ._steering import Steering, landmark

_FEATURES = ("describe", "prompts", "tools", "calls")
_CHECKPOINT_SCHEMA = "turnhost-python/1"
_RENAMED_PREFIX = "own_"
_BUILT_IN_TOOLS = {"edit", "http", "read", "search", "shell", "write"}
"""These names stay the host's even if a rule takes the tool away."""
_CUT_OFF = "The call did not run: your reply was cut off. Send it again, in smaller pieces."
_MALFORMED = (
    "The call did not run: the arguments of a call in your reply were no JSON object. Send them again."
)
_NO_ANSWER = "(The loop finished with no text.)"


class Host:
    """The run's model and tools. Its methods block, and any thread may call them.

    After a park or a crash the program starts again from the top. The host then answers each request that it
    has answered before from its journal, so no model is asked and no tool runs twice.
    """

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        """For the wire's other frames."""
        if not {"prompts", "tools"} & set(connection.start["features"]):
            reason = 'its manifest needs `visibility = "resolved"` and `grants = ["prompts", "tools"]`'
            connection.finish("failed", reason)
        self._order = CallOrder()
        self._proposals = 0
        self._generating = threading.Lock()
        self._calls: dict[str, Call] = {}
        self._results: dict[str, ToolResult] = {}
        if connection.start["open_calls"]:
            self._settle(connection.start["open_calls"])

        described = self._request("describe")
        self.tools = [
            Tool(it["name"], it["description"], json.loads(it["schema"])) for it in described["tools"]
        ]
        """The host's tools, which run under the run's rules and approvals."""
        self.model: str = described["model"]
        self.models: list[str] = described["models"]
        """The other models that the manifest lists."""
        self.context_tokens: int = connection.start["limits"]["context_tokens"]
        overflowed = json.loads(bytes.fromhex(connection.start["checkpoint"] or "") or "{}")
        self._keys = Keys(described["keys"], overflowed)
        self._steering = Steering(described["keys"], self._receive)
        self._opening: int = described["opening"]

    def generate(
        self,
        messages: Sequence[Message],
        *,
        system: str | None = None,
        tools: Sequence[Tool] = (),
        settings: Settings | None = None,
        model: str | None = None,
        main: bool | None = None,
    ) -> Reply:
        """Asks the model. It raises `ContextOverflow` if the messages do not fit.

        `tools` may mix the host's with the loop's own, whose calls the loop answers in its next request.
        `model` counts if the manifest lists it, with or without its provider. Otherwise the run's model
        answers.

        A `main` request, which by default is one that offers a tool of the host's, also carries the project's
        instructions and what the user has said during the run. With no `system`, it has the host's.

        If a call to one of the loop's tools is cut off or malformed, the model is told so and asked again.
        """
        hosts = [tool.name for tool in tools if self.is_hosts(tool)]
        main = bool(hosts) if main is None else main
        # The host refuses another tool under the name of one of its own.
        taken = _BUILT_IN_TOOLS | {tool.name for tool in self.tools}
        own = {
            _RENAMED_PREFIX + tool.name if tool.name in taken else tool.name: tool
            for tool in tools
            if tool.name not in hosts
        }
        given: Json = {name: value for name, value in (settings or {}).items() if value is not None}
        if not tools:
            given = {name: value for name, value in given.items() if "tool" not in name}
        for name, tool in own.items():
            if given.get("tool_choice") == {"tool": tool.name}:
                given["tool_choice"] = {"tool": name}

        kind = [main, sorted(own), given.get("output_schema", {}).get("schema")]
        model = self._listed_model(model)
        while True:
            images = [it.base64 for last in messages[-1:] if isinstance(last, User) for it in last.images]
            key, is_stored = self._keys.take(kind, landmark(messages, len(messages)), [system, model, images])
            with self._generating:
                sent = (
                    self._steering.add_to(messages, self._calls, is_new=not is_stored) if main else messages
                )
                answer = self._generate(
                    key,
                    model=model,
                    system=system if main else system or "",
                    briefing=main,
                    # The host does not read them again, and a long run would send the square of its length.
                    messages=[] if is_stored else [self._to_wire(message) for message in sent],
                    host_tools=None if len(hosts) == len(self.tools) else hosts,
                    own_tools=[
                        {"name": name, "description": tool.description, "schema": json.dumps(tool.schema)}
                        for name, tool in own.items()
                    ],
                    settings=json.dumps(given) if given else None,
                )
            (message,) = self._resolve([answer["message"]])
            assert isinstance(message, Assistant)
            # Such a call has `{}`, which a framework would run. The host guards its own tools.
            if not any(call.tool in own and call.id in answer["malformed"] for call in message.calls):
                break
            cause = _MALFORMED if answer["stop"] == "calls" else _CUT_OFF
            messages = [*messages, message, *(ToolResult(it.id, cause, failed=True) for it in message.calls)]
        self._order.expect([call.id for call in message.calls if call.tool in hosts])
        calls = (
            dataclasses.replace(it, tool=own[it.tool].name) if it.tool in own else it for it in message.calls
        )
        return Reply(message.text, tuple(calls), Usage(**answer["usage"]), answer["stop"])

    def is_hosts(self, tool: Tool) -> bool:
        """Whether this is one of `tools`, also after a framework has reworked its schema."""
        return any(
            (it.name, it.description.strip()) == (tool.name, tool.description.strip()) for it in self.tools
        )

    def run(self, call: Call) -> ToolResult:
        """Has the host run the model's call to one of its tools. The run parks if that needs approval.

        A call that the loop has changed is no longer the model's, and needs the grant `calls`.
        """
        if self._calls.get(call.id) != call:
            return dataclasses.replace(self._propose(call.tool, call.arguments, call.id), call=call.id)
        with self._order.turn(call.id):
            return self._settle([call.id])[0]

    def call(self, tool: str, arguments: Json) -> ToolResult:
        """As `run`, for a call that no model made. It needs the grant `calls`."""
        return self._propose(tool, arguments, None)

    def serve(self, loop: Callable[[list[Message]], object]) -> NoReturn:
        """Runs the loop to the run's end, and then ends the process.

        `loop` gets the thread so far, which usually ends with the user's prompt, and returns the answer:
        text, or anything that JSON can hold. If the user has said more by then, it is called again with only
        that.
        """
        try:
            messages = self._read_opening()
            answer: object = None
            if isinstance(messages[-1], Assistant):
                # Another worker has answered already.
                answer = messages[-1].text
                more = self._steering.take(is_new=True)
                messages = [*messages, *more] if more else []
            while messages:
                answer = loop(messages)
                messages = self._steering.take(is_new=True)
            text = answer if isinstance(answer, str) else json.dumps(answer, ensure_ascii=False)
            if not text.strip() and "tools" not in self.connection.start["features"]:
                self.connection.finish("failed", "the loop finished with no text")
            self._request("conclude", text=text if text.strip() else _NO_ANSWER)
        except Exception as error:  # noqa: BLE001
            self.connection.finish("failed", _describe(error))
        self.connection.finish("completed")

    def _request(self, kind: str, /, **fields: object) -> Json:
        try:
            return self.connection.request(kind, **fields)
        except Refused as refusal:
            # A framework would hand this to the model as a tool's error, and only the operator can mend it.
            if refusal.code == "not_permitted":
                self.connection.finish("failed", f"the host refused `{kind}`: {refusal}")
            raise

    def _generate(self, key: str, **fields: object) -> Json:
        if key in self._keys.overflowed:
            raise ContextOverflow
        try:
            return self._request("generate", key=key, **fields)
        except ContextOverflow:
            self._keys.note_overflow(key)
            self.connection.checkpoint(json.dumps(self._keys.overflowed).encode())
            raise

    def _listed_model(self, name: str | None) -> str | None:
        spellings = {name, (name or "").replace(":", "/", 1)}
        return next((it for it in self.models if spellings & {it, it.partition("/")[2]}), None)

    def _propose(self, tool: str, arguments: Json, in_place_of: str | None) -> ToolResult:
        """Calls are numbered, so the host refuses one that has changed on running again."""
        while True:
            with self._order.turn(in_place_of):
                number = self._proposals
                try:
                    answer = self._request(
                        "call", key=f"call.{number}", tool=tool, arguments=json.dumps(arguments)
                    )
                except Refused as refusal:
                    cause = refusal
                else:
                    self._proposals += 1
                    return self._settle([answer["message"]["calls"][0]["call"]])[0]
            # Last time, another thread's call may have had this number.
            if not self._order.wait_until(lambda: self._proposals > number):  # noqa: B023
                self.connection.finish("failed", f"the host refused a call to `{tool}`: {cause}")

    def _settle(self, calls: Sequence[str]) -> list[ToolResult]:
        settled = self._request("tools", calls=calls)
        if settled["waiting"]:
            self.connection.finish("parked")
        return [result for result in self._resolve(settled["results"]) if isinstance(result, ToolResult)]

    def _receive(self, key: str) -> list[Message]:
        return self._resolve(self._request("receive", key=key)["messages"])

    def _read_opening(self) -> list[Message]:
        context: list[Json] = []
        while len(context) < self._opening:
            context += self._request("history", scope="context", **{"from": len(context)})["messages"]
        return self._resolve(context[: self._opening])

    def _resolve(self, metas: list[Json]) -> list[Message]:
        messages = []
        for page in _pages(metas, self.connection.start["limits"]):
            handles = [{"reference": meta["reference"], "role": meta["role"]} for meta in page]
            contents = self._request("resolve", messages=handles)["messages"]
            messages += [self._from_wire(meta, content) for meta, content in zip(page, contents, strict=True)]
        return messages

    def _from_wire(self, meta: Json, content: Json) -> Message:
        text, images = content["text"], tuple(Image(**image) for image in content["images"])
        if meta["role"] == "assistant":
            calls = [Call(it["call"], it["tool"], json.loads(it["arguments"])) for it in content["calls"]]
            self._calls.update((call.id, call) for call in calls)
            # The loop gets copies, so that a change to the arguments shows.
            return Assistant(text, tuple(map(copy.deepcopy, calls)))
        if meta["role"] == "tool":
            result = ToolResult(meta["result"]["call"], text, images, meta["result"]["status"] != "ok")
            self._results[result.call] = result
            return result
        return User(text, images)

    def _to_wire(self, message: Message) -> Json:
        """Puts back what a framework has no place for, so that the host knows its own messages."""
        if isinstance(message, Assistant):
            return {
                "assistant": {"text": message.text, "calls": [self._call_to_wire(it) for it in message.calls]}
            }
        if isinstance(message, User):
            return {"user": dataclasses.asdict(message)}
        stored = self._results.get(message.call)
        return {"tool": dataclasses.asdict(stored if stored and stored.text == message.text else message)}

    def _call_to_wire(self, call: Call) -> Json:
        stored = self._calls.get(call.id, call)
        name = stored.tool if stored.tool == _RENAMED_PREFIX + call.tool else call.tool
        return {"call": call.id, "tool": name, "arguments": json.dumps(call.arguments)}


@functools.cache
def connect() -> Host:
    """The process's one connection. From the first call on, the wire's limit on silence applies."""
    return Host(Connection("turnhost-python", "1", _FEATURES, _CHECKPOINT_SCHEMA))


def _pages(metas: list[Json], limits: Json) -> Iterator[list[Json]]:
    page: list[Json] = []
    size = 0
    for meta in metas:
        if page and (
            len(page) == limits["resolve_references"] or size + meta["bytes"] > limits["resolve_bytes"]
        ):
            yield page
            page, size = [], 0
        page.append(meta)
        size += meta["bytes"]
    if page:
        yield page


def _describe(error: Exception) -> str:
    """The error, and where it came from: the program's own last line if it has one."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    frames = traceback.extract_tb(error.__traceback__)
    libraries = (os.path.dirname(__file__), *map(sysconfig.get_path, ("stdlib", "purelib")))
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    place = "".join(f" at {last.filename}:{last.lineno}" for last in (own or frames)[-1:])
    return f"{type(error).__name__}{place}: {error}"
