"""The two ways to wait.

The client is written once, as coroutines that wait only through a `Runtime`. Those of `Blocking` never
suspend, so `finish` can run them to their end with no event loop, in the caller's own thread.
"""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, Protocol, TypeVar

import httpx

T = TypeVar("T")
Task = Callable[[], Coroutine[Any, Any, None]]

# Each run that is followed holds a connection, so a bound on those could starve the renewal of a claim.
LIMITS = httpx.Limits(max_connections=None, max_keepalive_connections=20)


class Runtime(Protocol):
    async def send(self, request: httpx.Request) -> httpx.Response:
        """Gives the response once its head is there."""

    def body(self, chunks: Iterator[bytes]) -> Iterator[bytes] | AsyncIterator[bytes]:
        """A request's body, in the form that `send` takes."""

    def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]: ...

    async def release(self, response: httpx.Response) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    async def call(self, function: Callable[[], Any]) -> Any:
        """Calls a function of the user's, which may block or be asynchronous."""

    async def resolve(self, result: Any) -> Any:
        """What a function returned, awaited if the function was asynchronous."""

    def repeating(self, task: Task, seconds: float) -> AbstractContextManager[None]:
        """Runs `task` in the background at this interval, until the block ends."""

    async def close(self) -> None: ...


def finish(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that waits only through `Blocking`."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        result: T = stop.value
        return result
    raise RuntimeError("the blocking client waited for an event loop")


class Blocking:
    def __init__(self, trust_env: bool) -> None:
        self._http = httpx.Client(trust_env=trust_env, limits=LIMITS)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return self._http.send(request, stream=True)

    def body(self, chunks: Iterator[bytes]) -> Iterator[bytes]:
        return chunks

    async def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        for chunk in response.iter_bytes():
            yield chunk

    async def release(self, response: httpx.Response) -> None:
        response.close()

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251 (there is no loop to block)

    async def call(self, function: Callable[[], Any]) -> Any:
        return await self.resolve(function())

    async def resolve(self, result: Any) -> Any:
        if not inspect.iscoroutine(result):
            return result
        # This thread may have a loop of its own already, as a notebook's does.
        with ThreadPoolExecutor(1) as other:
            return other.submit(asyncio.run, result).result()

    @contextmanager
    def repeating(self, task: Task, seconds: float) -> Iterator[None]:
        ended = threading.Event()

        def repeat() -> None:
            while not ended.wait(seconds):
                finish(task())

        thread = threading.Thread(target=repeat, daemon=True)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()

    async def close(self) -> None:
        self._http.close()


class Asyncio:
    def __init__(self, trust_env: bool) -> None:
        self._http = httpx.AsyncClient(trust_env=trust_env, limits=LIMITS)

    async def send(self, request: httpx.Request) -> httpx.Response:
        return await self._http.send(request, stream=True)

    async def body(self, chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
        while chunk := await asyncio.to_thread(next, chunks, b""):
            yield chunk

    def chunks(self, response: httpx.Response) -> AsyncIterator[bytes]:
        return response.aiter_bytes()

    async def release(self, response: httpx.Response) -> None:
        await response.aclose()

    async def sleep(self, seconds: float) -> None:
        await asyncio.sleep(seconds)

    async def call(self, function: Callable[[], Any]) -> Any:
        # As a coroutine, which turns StopIteration into an error that a future can carry.
        async def contained() -> Any:
            return function()

        if inspect.iscoroutinefunction(function):
            return await function()
        # The loop's own pool resolves host names too. Slow functions would fill it, and stop renewals.
        thread = ThreadPoolExecutor(1)
        returned = thread.submit(contextvars.copy_context().run, finish, contained())
        thread.shutdown(wait=False)
        return await self.resolve(await asyncio.wrap_future(returned))

    async def resolve(self, result: Any) -> Any:
        return await result if inspect.isawaitable(result) else result

    @contextmanager
    def repeating(self, task: Task, seconds: float) -> Iterator[None]:
        async def repeat() -> None:
            while True:
                await asyncio.sleep(seconds)
                await task()

        repeats = asyncio.create_task(repeat())
        try:
            yield
        finally:
            repeats.cancel()

    async def close(self) -> None:
        await self._http.aclose()
