"""What a loop and the host exchange: messages, tools and settings."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, NotRequired, TypeAlias, TypedDict

Json: TypeAlias = dict[str, Any]


@dataclass(frozen=True)
class Image:
    media_type: str
    base64: str


@dataclass(frozen=True)
class Call:
    """A call to a tool. The host makes its id."""

    id: str
    tool: str
    arguments: Json


@dataclass(frozen=True)
class User:
    """The user's words, or a note or summary that stands beside them."""

    text: str
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Assistant:
    text: str
    calls: tuple[Call, ...] = ()


@dataclass(frozen=True)
class ToolResult:
    call: str
    """The id of the call that it answers."""
    text: str
    images: tuple[Image, ...] = ()
    failed: bool = False


Message: TypeAlias = User | Assistant | ToolResult


@dataclass(frozen=True)
class Usage:
    """What a reply cost. Each part is None if the host does not know it."""

    input_tokens: int | None = None
    cached_tokens: int | None = None
    output_tokens: int | None = None
    cost_microusd: int | None = None


@dataclass(frozen=True)
class Reply(Assistant):
    """The model's message. Send it back unchanged, and the host keeps its signed reasoning."""

    usage: Usage = Usage()
    stop: Literal["end", "calls", "length", "filter"] = "end"


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    schema: Json = field(default_factory=lambda: {"type": "object", "properties": {}})


class OutputSchema(TypedDict):
    schema: Json
    name: NotRequired[str]
    strict: NotRequired[bool]


class Settings(TypedDict, total=False):
    """What a loop may ask of one request. None is the same as leaving a key out."""

    tool_choice: Literal["auto", "none", "required"] | dict[Literal["tool"], str] | None
    parallel_tool_calls: bool | None
    output_schema: OutputSchema | None
    temperature: float | None
    top_p: float | None
    stop: list[str] | None
    max_output_tokens: int | None
