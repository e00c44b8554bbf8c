"""Sandboxes of Islo, on the SDK `islo`."""

import argparse
import contextlib
import functools
import itertools
import os
import queue
import threading
import uuid
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import httpx
from islo.base_client import BaseIslo
from islo.core.api_error import ApiError
from islo.core.http_sse import EventSource
from islo.core.parse_error import ParsingError
from islo.custom.auth import exchange_access_key
from islo.environment import IsloEnvironment
from islo.types import LifecyclePolicy, SandboxResponse

from . import _text_pipe
from ._hosted import NO_EXIT, TransientError, add_hosted_options, retry
from ._verbs import PREFIX, DriverError, Write, polls, positive, serve, write_stderr

T = TypeVar("T")

REQUEST_SECONDS_MAX = 60
# A session has a heartbeat, but sending the executor is silent.
SILENCE_SECONDS_MAX = 600
EXIT_SECONDS_MAX = 5
PAGE_SIZE = 100
GONE = "deleted"
ASLEEP = ("paused", "stopped")


class Refused(DriverError):
    """Islo has answered with this status."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message)
        self.status = status


class Islo:
    def __init__(self) -> None:
        self._key = os.environ.get("ISLO_API_KEY", "").strip()
        if not self._key:
            raise DriverError("Islo needs a key; set ISLO_API_KEY")
        self._environment = IsloEnvironment(
            control=(os.environ.get("ISLO_BASE_URL") or IsloEnvironment.PRODUCTION.control).rstrip("/"),
            compute=(os.environ.get("ISLO_COMPUTE_URL") or IsloEnvironment.PRODUCTION.compute).rstrip("/"),
        )
        self._token: str | None = None
        # The SDK would neither replace a token that is refused, nor spare a command a second start.
        self._client = BaseIslo(
            environment=self._environment,
            api_key=self._current_token,
            timeout=REQUEST_SECONDS_MAX,
            max_retries=0,
        )
        self._sandboxes = self._client.sandboxes

    def names(self) -> list[str]:
        found: dict[str, SandboxResponse] = {}
        position: dict[str, Any] = {}
        while True:
            request = functools.partial(
                self._sandboxes.list_sandboxes, name_prefix=PREFIX, limit=PAGE_SIZE, **position
            )
            page, known = self._call(request), len(found)
            found.update((sandbox.id, sandbox) for sandbox in page.items)
            end = page.offset + len(page.items)
            if not page.next_cursor and ("cursor" in position or end >= page.total or not page.items):
                return [sandbox.name for sandbox in found.values() if sandbox.status != GONE]
            if len(found) == known:
                raise DriverError("Islo's list of sandboxes does not advance")
            position = {"cursor": page.next_cursor} if page.next_cursor else {"offset": end}

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add_hosted_options(parser)
        parser.add_argument("--disk-gb", type=positive)

    def create(self, name: str, image: str | None, options: argparse.Namespace) -> None:
        given = {
            "image": image,
            "vcpus": options.cpus,
            "memory_mb": options.memory_mib,
            "disk_gb": options.disk_gb,
        }
        request = functools.partial(
            self._sandboxes.create_sandbox,
            name=name,
            request_id=str(uuid.uuid4()),
            internet_enabled=options.network,
            lifecycle=LifecyclePolicy(delete_after=options.max_life_seconds),
            **{key: value for key, value in given.items() if value},
        )
        try:
            self._call(request)
        except Refused as error:
            # The answer to an earlier attempt may have been lost.
            if error.status != 409 or self._find(name) is None:
                raise

    def run(self, name: str, script: str, stdin: Iterator[bytes], stdout: Write) -> int:
        self._wake(name)
        folder, decoder = f"/tmp/.turnhost-pipe-{uuid.uuid4()}", _text_pipe.Decoder(stdout)
        # Whichever direction ends first with a result decides.
        results: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()
        is_ready = threading.Event()
        is_over = threading.Event()

        def spawn(work: Callable[[], int | None]) -> None:
            def report() -> None:
                try:
                    if (result := work()) is not None:
                        results.put(result)
                except Exception as error:  # noqa: BLE001
                    results.put(error)

            threading.Thread(target=report, daemon=True).start()

        def send() -> None:
            is_ready.wait()
            for number, chunk in enumerate(itertools.chain(stdin, [b""])):
                path = _text_pipe.upload_path(folder, number, chunk)
                try:
                    if decoder.code is None:
                        self._call(
                            functools.partial(
                                self._sandboxes.upload_file, name, path=path, file=("input", chunk)
                            )
                        )
                except DriverError:
                    # The script has ended, and taken its folder along. Its exit is on the way.
                    if not is_over.wait(EXIT_SECONDS_MAX):
                        raise
                    return

        def receive() -> int:
            has_exited = False
            try:
                for event, data in self._events(name, _text_pipe.wrap(script, folder)):
                    if event == "stdout":
                        decoder.push(data)
                    elif event == "stderr":
                        write_stderr(data.encode(errors="replace"))
                    elif event == "error":
                        raise DriverError(f"Islo has ended the stream: {data:.500}")
                    has_exited |= event == "exit"
                    if decoder.is_ready:
                        is_ready.set()
                    # Output may still follow the exit.
                    if has_exited and decoder.code is not None:
                        return decoder.code
            finally:
                is_over.set()
            if not has_exited:
                raise DriverError(NO_EXIT)
            if not decoder.is_ready:
                raise DriverError("the pipe cannot start; the image needs `sh`, `base64` and a writable /tmp")
            raise DriverError("the end of the output was lost on its way from the sandbox")

        spawn(send)
        spawn(receive)
        if isinstance(result := results.get(), Exception):
            raise result
        return result

    def destroy(self, name: str) -> None:
        try:
            self._call(lambda: self._sandboxes.delete_sandbox(name))
        except Refused as error:
            if error.status not in (404, 409):
                raise
        for _ in polls(lambda: f"Islo has not confirmed the end of {name}; stop it again"):
            if self._find(name) is None:
                return

    def _find(self, name: str) -> SandboxResponse | None:
        try:
            sandbox = self._call(lambda: self._sandboxes.get_sandbox(name))
        except Refused as error:
            if error.status == 404:
                return None
            raise
        return None if sandbox.status == GONE else sandbox

    def _wake(self, name: str) -> None:
        """Waits until the sandbox runs."""
        status, has_resumed = "", False

        def failure() -> str:
            return f"{name} does not start: it is {status}"

        for _ in polls(failure):
            sandbox = self._find(name)
            status = sandbox.status if sandbox else GONE
            if status == "running":
                return
            if status == "failed":
                self.destroy(name)
            if status in ("failed", GONE):
                raise DriverError(f"{name} has the status {status}; its next use makes a new one")
            if status in ASLEEP and not has_resumed:
                self._call(lambda: self._sandboxes.resume_sandbox(name))
                has_resumed = True

    def _events(self, name: str, command: list[str]) -> Iterator[tuple[str, str]]:
        """The SDK's own method for this waits for the end of the stream, and gives nothing."""
        with contextlib.ExitStack() as stack:

            def start() -> httpx.Response:
                response = stack.enter_context(
                    self._client._client_wrapper.httpx_client.stream(
                        f"sandboxes/{name}/exec/stream",
                        base_url=self._environment.compute,
                        method="POST",
                        json={"command": command},
                        headers={"accept": "text/event-stream"},
                        request_options={"timeout_in_seconds": SILENCE_SECONDS_MAX},
                    )
                )
                if not response.is_success:
                    response.read()
                    raise ApiError(
                        status_code=response.status_code, headers=dict(response.headers), body=response.text
                    )
                return response

            # A second start finds its folder taken, so it runs nothing.
            source = EventSource(self._call(start))
            try:
                yield from ((event.event, event.data) for event in source.iter_sse())
            except httpx.HTTPError as error:
                raise DriverError(f"{NO_EXIT}: {error}") from None

    def _current_token(self) -> str:
        token = self._token
        if token is None:
            try:
                token = self._token = exchange_access_key(self._environment.control, self._key)[
                    "session_token"
                ]
            except httpx.HTTPStatusError as error:
                response = error.response
                if response.status_code in (400, 401, 403):
                    raise DriverError("Islo has refused the key; set ISLO_API_KEY to a valid one") from None
                raise ApiError(
                    status_code=response.status_code, headers=dict(response.headers), body=response.text
                ) from None
        return token

    def _call(self, request: Callable[[], T]) -> T:
        may_renew = True

        def attempt() -> T:
            nonlocal may_renew
            try:
                return request()
            except ApiError as error:
                status = error.status_code or 0
                message = f"Islo has answered {status}: {getattr(error.body, 'message', error.body)!s:.500}"
                if status == 401 and may_renew:
                    self._token, may_renew = None, False
                    raise TransientError(message) from None
                if status in (408, 429) or status >= 500:
                    may_renew = True
                    pause = (error.headers or {}).get("retry-after", "")
                    raise TransientError(message, int(pause) if pause.isdecimal() else None) from None
                raise Refused(message, status) from None
            except (httpx.InvalidURL, httpx.UnsupportedProtocol) as error:
                raise DriverError(f"ISLO_BASE_URL or ISLO_COMPUTE_URL is no address: {error}") from None
            except httpx.HTTPError as error:
                raise TransientError(f"Islo cannot be reached: {error}") from None
            except (ParsingError, KeyError, ValueError) as error:
                raise DriverError(f"Islo's answer cannot be read: {type(error).__name__}") from None

        return retry(attempt)


def main() -> None:
    serve(Islo)
