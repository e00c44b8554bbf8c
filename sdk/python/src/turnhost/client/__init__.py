"""The client of `turnhost serve`. `turnhost` exports all of these, and `api` has the API's other types."""

from ._async_client import AsyncClient, AsyncThread, Result
from ._client import Client, Thread
from ._error import TurnhostError
from ._model import Event
from ._tools import Call, tool
from .api import Approval, Run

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
