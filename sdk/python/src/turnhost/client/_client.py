"""The blocking client: the asynchronous one's methods, each run to its end in the caller's thread."""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Iterator
from typing import Any, Concatenate, ParamSpec, Self, TypeVar, Unpack

from ._async_client import AsyncClient, AsyncThread, Functions
from ._local import RETRY_SECONDS, LocalOptions, LocalServer
from ._runtime import Blocking, finish
from ._session import Approver, Listener

P = ParamSpec("P")
R = TypeVar("R")


def blocking(
    method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[Any, P], R]:
    @functools.wraps(method)
    def call(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return finish(method(self._inner, *args, **kwargs))

    return call


def iterating(
    method: Callable[Concatenate[Any, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[Any, P], Iterator[R]]:
    @functools.wraps(method)
    def iterate(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Iterator[R]:
        items = method(self._inner, *args, **kwargs)
        try:
            while True:
                yield finish(items.__anext__())
        except StopAsyncIteration:
            return
        finally:
            finish(items.aclose())

    return iterate


class Client:
    """A client of `turnhost serve`. Several threads can share one.

    `url` and `token` are TURNHOST_URL and TURNHOST_TOKEN by default. A request is tried again for
    `retry_for` seconds while the server is away. A claim on a call lasts `claim_timeout` seconds, and is
    renewed while its function runs.
    """

    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        retry_for: float = 60,
        claim_timeout: float = 30,
    ) -> None:
        self._inner = AsyncClient(
            url, token, retry_for=retry_for, claim_timeout=claim_timeout, _runtime=Blocking
        )
        self._server: LocalServer | None = None
        self.url = self._inner.url

    @classmethod
    def local(cls, **options: Unpack[LocalOptions]) -> Self:
        """Starts a private server, which stops when the client is closed or this program ends."""
        server = LocalServer(options)
        client = cls(server.wait_for_url(), server.token, retry_for=RETRY_SECONDS)
        client._server = server
        return client

    def close(self) -> None:
        """Closes the connections, and stops a private server. Its runs stay in the store."""
        finish(self._inner.close())
        if self._server:
            self._server.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def thread(
        self,
        id: str | None = None,
        *,
        tools: Functions = (),
        approve: Approver | None = None,
        on_event: Listener | None = None,
        wait: bool = False,
    ) -> "Thread":
        """A conversation, new unless `id` names one, whose turns all have these tools and handlers."""
        return Thread(self._inner.thread(id, tools=tools, approve=approve, on_event=on_event, wait=wait))

    run = blocking(AsyncClient.run)
    start = blocking(AsyncClient.start)
    attach = blocking(AsyncClient.attach)
    show = blocking(AsyncClient.show)
    runs = iterating(AsyncClient.runs)
    events = iterating(AsyncClient.events)
    approvals = blocking(AsyncClient.approvals)
    approve = blocking(AsyncClient.approve)
    deny = blocking(AsyncClient.deny)
    claim = blocking(AsyncClient.claim)
    complete = blocking(AsyncClient.complete)
    steer = blocking(AsyncClient.steer)
    resume = blocking(AsyncClient.resume)
    cancel = blocking(AsyncClient.cancel)
    diff = blocking(AsyncClient.diff)
    export = blocking(AsyncClient.export)
    create_sandbox = blocking(AsyncClient.create_sandbox)
    sandbox = blocking(AsyncClient.sandbox)
    sandboxes = iterating(AsyncClient.sandboxes)
    stop_sandbox = blocking(AsyncClient.stop_sandbox)
    exec = blocking(AsyncClient.exec)
    upload = blocking(AsyncClient.upload)
    download = blocking(AsyncClient.download)
    download_to = blocking(AsyncClient.download_to)
    list_files = blocking(AsyncClient.list_files)


class Thread:
    """A conversation. Each turn has the history and the sandbox of the last, and inherits its rules."""

    def __init__(self, inner: AsyncThread) -> None:
        self._inner = inner

    @property
    def id(self) -> str | None:
        """There is none until a new thread's first turn has started."""
        return self._inner.id

    run = blocking(AsyncThread.run)
