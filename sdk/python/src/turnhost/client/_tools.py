"""Python functions as tools, and Python types as output schemas."""

import functools
import inspect
import json
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, TypeVar, get_args, overload

from pydantic import ConfigDict, Field, PydanticUserError, TypeAdapter, ValidationError, create_model
from pydantic_core import PydanticSerializationError, to_json

from . import api
from ._error import TurnhostError

F = TypeVar("F", bound=Callable[..., Any])

RESULT_BYTES_MAX = 1024 * 1024
CUT = b"\n[The rest is left out: a result may have 1 MiB.]"
# Where `tool` keeps its options on a function.
OPTIONS = "__turnhost_tool__"


@dataclass(frozen=True)
class Call:
    """The call that a tool is running. A parameter of this type gets it, and is hidden from the model."""

    # It is the same if the call runs again, so use it as an idempotency key.
    id: str
    run: str
    thread: str
    sandbox: str
    labels: Mapping[str, str]


@overload
def tool(function: F, /) -> F: ...
@overload
def tool(
    *, name: str | None = None, description: str | None = None, replay_safe: bool = False
) -> Callable[[F], F]: ...
def tool(function: Any = None, /, **options: Any) -> Any:
    """Gives a tool another name or description than its function's, or says that it is safe to run twice.

    A function needs no decorator otherwise.
    """
    if unknown := options.keys() - {"name", "description", "replay_safe"}:
        raise TypeError(f"tool() takes name, description and replay_safe, and not {unknown.pop()}")
    if function is None:
        return functools.partial(tool, **options)
    # A wrapper, so that the function itself is unchanged, and may be a bound method.
    if inspect.iscoroutinefunction(function):

        async def wrapper(*args: Any, **kwargs: Any) -> Any:
            return await function(*args, **kwargs)
    else:

        def wrapper(*args: Any, **kwargs: Any) -> Any:  # type: ignore[misc]
            return function(*args, **kwargs)

    setattr(functools.update_wrapper(wrapper, function), OPTIONS, options)
    return wrapper


class Tool:
    """A function, with the definition that its signature and its docstring give."""

    def __init__(self, function: Callable[..., Any]) -> None:
        options = getattr(function, OPTIONS, {})
        self.name: str = options.get("name") or getattr(function, "__name__", "")
        if self.name in ("", "<lambda>"):
            raise TypeError(f"the tool {function!r} has no name; give it one with tool(name=...)")
        self._function = function
        signature = inspect.signature(function, eval_str=True)
        original, fixed = function, {}
        if isinstance(partial := inspect.unwrap(function), functools.partial):
            original, fixed = partial.func, partial.keywords
        # A partial's keywords are the program's choice, which the model must not override.
        parameters = [parameter for name, parameter in signature.parameters.items() if name not in fixed]
        self._signature = signature.replace(parameters=parameters)
        fields: dict[str, Any] = {}
        for name, parameter in self._signature.parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise TypeError(f"the tool {self.name} takes {parameter}; name each of its parameters")
            if not _takes_the_call(parameter):
                kind = Any if parameter.annotation is parameter.empty else parameter.annotation
                default = ... if parameter.default is parameter.empty else parameter.default
                # By an alias, since a parameter may have a name that pydantic keeps for itself.
                fields[f"given_{name}"] = (Annotated[kind, Field(alias=name)], default)
        try:
            self._arguments = create_model(self.name, __config__=ConfigDict(extra="forbid"), **fields)
            schema = self._arguments.model_json_schema()
        except PydanticUserError as error:
            raise TypeError(f"the tool {self.name} has a parameter that JSON cannot give: {error}") from error
        self.definition = api.Tool(
            name=self.name,
            description=options.get("description") or inspect.getdoc(original) or "",
            schema=schema,
            replay_safe=options.get("replay_safe", False),
        )

    def bind(self, arguments: Mapping[str, Any], call: Call) -> Callable[[], Any]:
        """The function with its arguments, in their own types."""
        parsed = self._arguments.model_validate_json(json.dumps(arguments))
        bound = self._signature.bind_partial()
        for name, parameter in self._signature.parameters.items():
            bound.arguments[name] = call if _takes_the_call(parameter) else getattr(parsed, f"given_{name}")
        return functools.partial(self._function, *bound.args, **bound.kwargs)


def _takes_the_call(parameter: inspect.Parameter) -> bool:
    """Also as `Call | None`, or the model could make one up."""
    return parameter.annotation is Call or Call in get_args(parameter.annotation)


def tools_of(functions: Iterable[Callable[..., Any]]) -> list[Tool]:
    return [Tool(function) for function in functions]


def result_text(value: Any) -> str:
    """What the model is shown of a function's result. It is cut to what the server takes."""
    if isinstance(value, str):
        data = value.encode(errors="replace")
    else:
        try:
            data = to_json(value, inf_nan_mode="null", fallback=str)
        except PydanticSerializationError:
            # The function has had its effect. An error would have the model call it again.
            data = repr(value).encode(errors="replace")
    if len(data) > RESULT_BYTES_MAX:
        data = data[: RESULT_BYTES_MAX - len(CUT)] + CUT
    return data.decode(errors="ignore")


def output_schema(output: Any) -> dict[str, Any]:
    """The JSON Schema of a type. A mapping is one already."""
    return dict(output) if isinstance(output, Mapping) else TypeAdapter(output).json_schema()


def parse_output(output: Any, run: api.Run) -> Any:
    """A run's output as an instance of the type `output`, if that is a type and the run has an output."""
    if output is None or isinstance(output, Mapping) or "output" not in run.model_fields_set:
        return run.output
    try:
        return TypeAdapter(output).validate_json(json.dumps(run.output))
    except ValidationError as error:
        message = f"the output of run {run.run} fits its schema, and not its type: {error}"
        raise TurnhostError("invalid_output", message) from error
