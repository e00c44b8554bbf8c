"""Requests to one server: its routes, its problems, and trying again while it is away."""

import json
import os
import time
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar
from urllib.parse import quote

import httpx
from pydantic import BaseModel, ValidationError

from ._error import TurnhostError
from ._runtime import Runtime
from .api import ROUTES, Operation, Problem

M = TypeVar("M", bound=BaseModel)

URL_DEFAULT = "http://127.0.0.1:7717"
CONNECT_SECONDS = 10
PAUSE_SECONDS_FIRST = 0.05
PAUSE_SECONDS_MAX = 1.0
# The server, or a proxy before it, is restarting.
AWAY = (502, 503, 504)
QUEUE_FULL = 429


@dataclass
class Request:
    operation: Operation
    # Those that the path does not name go in the query.
    parameters: dict[str, Any] = field(default_factory=dict)
    json: Any = None
    # Gives the body anew for each attempt.
    content: Callable[[], Iterator[bytes]] | None = None
    headers: dict[str, str] = field(default_factory=dict)
    # Whether it does no harm if the server gets it twice.
    is_repeatable: bool = True
    # How long the server may be silent.
    timeout: float | None = 120


class Connection:
    def __init__(
        self, url: str | None, token: str | None, retry_for: float, runtime: Callable[[bool], Runtime]
    ) -> None:
        self.url = (url or os.environ.get("TURNHOST_URL") or URL_DEFAULT).strip().rstrip("/")
        self._token = (token or os.environ.get("TURNHOST_TOKEN") or "").strip()
        if not (host := _host_of(self.url)):
            raise TurnhostError(
                "invalid_settings", f"{self.url!r} is not a URL; give one such as {URL_DEFAULT}"
            )
        if not (self._token and self._token.isascii() and self._token.isprintable()):
            message = "there is no usable token; give the server's, set TURNHOST_TOKEN, or use Client.local()"
            raise TurnhostError("invalid_settings", message)
        self._retry_for = retry_for
        # Until the server has answered once, a failure more likely means a wrong address than a restart.
        self._has_answered = False
        # No proxy can reach this machine's loopback, and none should see the token.
        self.runtime = runtime(host not in ("127.0.0.1", "::1", "localhost"))

    async def fetch(self, kind: type[M], request: Request) -> M:
        try:
            return kind.model_validate_json(await self.read(request))
        except ValidationError as error:
            raise TurnhostError("unreachable", f"{self.url} answered, and not as turnhost does") from error

    async def read(self, request: Request) -> bytes:
        retries = self.retries()
        while True:
            try:
                return await self.read_once(request)
            except TurnhostError as error:
                await retries.wait(error, request)

    async def read_once(self, request: Request) -> bytes:
        async with self.open(request) as response:
            return await self.read_body(response)

    @asynccontextmanager
    async def open(self, request: Request) -> AsyncIterator[httpx.Response]:
        """Makes one attempt, and gives a successful response whose body has yet to be read."""
        try:
            response = await self.runtime.send(self._build(request))
            try:
                self._has_answered = True
                if not response.is_success:
                    raise self._problem(response.status_code, await self.read_body(response))
                yield response
            finally:
                await self.runtime.release(response)
        except httpx.TransportError as error:
            message = f"cannot reach {self.url} ({error!r}); is `turnhost serve` running there?"
            raise TurnhostError("unreachable", message) from error

    async def read_body(self, response: httpx.Response) -> bytes:
        return b"".join([chunk async for chunk in self.runtime.chunks(response)])

    def retries(self) -> "Retries":
        return Retries(self.runtime, lambda: self._retry_for if self._has_answered else 0)

    def _build(self, request: Request) -> httpx.Request:
        method, path = ROUTES[request.operation]
        given = {name: value for name, value in request.parameters.items() if value is not None}
        in_path = {name: quote(given.pop(name), safe="") for name in list(given) if f"{{{name}}}" in path}
        headers = {"Authorization": f"Bearer {self._token}", **request.headers}
        content: Any = None
        if request.content:
            content = self.runtime.body(request.content())
        elif request.json is not None:
            headers["Content-Type"] = "application/json"
            content = json.dumps(request.json).encode()
        timeout = httpx.Timeout(request.timeout, connect=CONNECT_SECONDS).as_dict()
        url = self.url + path.format(**in_path)
        return httpx.Request(
            method, url, params=given, headers=headers, content=content, extensions={"timeout": timeout}
        )

    def _problem(self, status: int, body: bytes) -> TurnhostError:
        with suppress(ValidationError):
            problem = Problem.model_validate_json(body)
            return TurnhostError(problem.code, problem.detail, status, problem.remedies or ())
        return TurnhostError("unreachable", f"{self.url} answered {status}, and not as turnhost does", status)


class Retries:
    """Paces the attempts at one request, from its first failure."""

    def __init__(self, runtime: Runtime, seconds: Callable[[], float]) -> None:
        self._runtime = runtime
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = PAUSE_SECONDS_FIRST

    async def wait(self, error: TurnhostError, request: Request) -> None:
        """Waits for the next attempt, or raises `error` if there is to be none."""
        self._deadline = self._deadline or time.monotonic() + self._seconds()
        had_no_effect = error.status == QUEUE_FULL or isinstance(error.__cause__, httpx.ConnectError)
        may_pass = error.status in AWAY or isinstance(error.__cause__, httpx.TransportError)
        if not (had_no_effect or may_pass and request.is_repeatable) or time.monotonic() >= self._deadline:
            raise error
        await self._runtime.sleep(self._pause)
        self._pause = min(self._pause * 2, PAUSE_SECONDS_MAX)


def _host_of(url: str) -> str | None:
    with suppress(httpx.InvalidURL):
        if url.startswith(("http://", "https://")):
            return httpx.URL(url).host
    return None
