"""The form of OpenAI's Chat Completions, which most frameworks can convert their own messages to."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any

from ._messages import Assistant, Call, Image, Json, Message, Reply, Tool, ToolResult, User

_FINISH_REASONS = {"end": "stop", "calls": "tool_calls", "length": "length", "filter": "content_filter"}


def read_messages(given: Iterable[Mapping[str, Any]]) -> tuple[str | None, list[Message]]:
    """The system text, and the conversation. A system message in the middle stays there, as the user's."""
    system: list[str] = []
    messages: list[Message] = []
    for message in given:
        text, images = _read_content(message.get("content"))
        match message["role"]:
            case "system" | "developer" if not messages:
                system.append(text)
            case "assistant":
                calls = (
                    Call(it["id"], it["function"]["name"], json.loads(it["function"]["arguments"] or "{}"))
                    for it in message.get("tool_calls") or ()
                )
                messages.append(Assistant(text, tuple(calls)))
            case "tool":
                messages.append(ToolResult(message["tool_call_id"], text, images))
            case _:
                messages.append(User(text, images))
    return "\n\n".join(system) or None, messages


def _read_content(content: Any) -> tuple[str, tuple[Image, ...]]:
    if content is None or isinstance(content, str):
        return content or "", ()
    texts, images = [], []
    for part in content:
        if part["type"] == "text":
            texts.append(part["text"])
        elif part["type"] == "image_url" and (url := part["image_url"]["url"]).startswith("data:"):
            media_type, _, base64 = url.removeprefix("data:").partition(";base64,")
            images.append(Image(media_type, base64))
        else:
            raise ValueError(f"the host takes text and images as data, and not this `{part['type']}`")
    return "\n".join(texts), tuple(images)


def read_tool(given: Mapping[str, Any]) -> Tool:
    if "function" not in given:
        raise ValueError(f"the host offers no tool that runs at the provider, such as `{given.get('type')}`")
    function = given["function"]
    return Tool(
        function["name"], function.get("description") or "", function.get("parameters") or Tool("").schema
    )


def write_message(message: Message) -> Json:
    """A result's images are left out. The kit puts them back when the result is sent to the model."""
    if isinstance(message, ToolResult):
        return {"role": "tool", "tool_call_id": message.call, "content": message.text}
    if isinstance(message, Assistant):
        calls = [
            {
                "id": it.id,
                "type": "function",
                "function": {"name": it.tool, "arguments": json.dumps(it.arguments)},
            }
            for it in message.calls
        ]
        return {"role": "assistant", "content": message.text, **({"tool_calls": calls} if calls else {})}
    images = [{"type": "image_url", "image_url": {"url": data_url(image)}} for image in message.images]
    return {
        "role": "user",
        "content": [{"type": "text", "text": message.text}, *images] if images else message.text,
    }


def data_url(image: Image) -> str:
    return f"data:{image.media_type};base64,{image.base64}"


def finish_reason(reply: Reply) -> str:
    return _FINISH_REASONS[reply.stop]
