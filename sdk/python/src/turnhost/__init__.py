"""Python for turnhost.

A worker imports this module at each start, so it may import only the standard library.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .client import (
        Approval,
        AsyncClient,
        AsyncThread,
        Call,
        Client,
        Event,
        Result,
        Run,
        Thread,
        TurnhostError,
        tool,
    )
else:

    def __getattr__(name: str) -> object:
        """Imports the client, with its dependencies, only when one of its names is used."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        try:
            return getattr(import_module(".client", __name__), name)
        except ModuleNotFoundError as error:
            message = f"turnhost.{name} needs {error.name}; install turnhost with its extra `client`"
            raise ImportError(message, name=error.name) from error


__all__ = [
    "Approval",
    "AsyncClient",
    "AsyncThread",
    "Call",
    "Client",
    "Event",
    "Result",
    "Run",
    "Thread",
    "TurnhostError",
    "tool",
]
