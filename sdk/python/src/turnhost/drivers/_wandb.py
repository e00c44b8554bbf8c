"""Sandboxes of W&B and CoreWeave, on the SDK `cwsandbox`."""

import argparse
import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

import grpc
from cwsandbox import AuthHeaders, AuthStrategy, NetworkOptions, ResourceOptions, Sandbox, SandboxStatus
from cwsandbox import exceptions as errors
from cwsandbox._auth import resolve_auth
from cwsandbox._defaults import DEFAULT_BASE_URL
from cwsandbox._network import parse_grpc_target
from cwsandbox._proto import sandbox_pb2, sandbox_pb2_grpc

from ._hosted import NO_EXIT, TransientError, add_hosted_options, retry
from ._verbs import DriverError, Write, polls, serve, write_stderr

T = TypeVar("T")

TAG = "turnhost"
REQUEST_SECONDS_MAX = 60
STDIN_CHUNK_BYTES = 64 * 1024
ENDED = (SandboxStatus.COMPLETED, SandboxStatus.FAILED, SandboxStatus.TERMINATED)
TRANSIENT = (
    errors.SandboxResourceExhaustedError,
    errors.SandboxUnavailableError,
    errors.SandboxRequestTimeoutError,
)


class Wandb:
    def __init__(self) -> None:
        self._url = (os.environ.get("CWSANDBOX_BASE_URL") or DEFAULT_BASE_URL).rstrip("/")
        is_coreweave = bool(os.environ.get("CWSANDBOX_API_KEY"))
        self._variable = "CWSANDBOX_API_KEY" if is_coreweave else "WANDB_API_KEY"
        os.environ.update(WANDB_ERROR_REPORTING="false", WANDB_SILENT="true")
        strategy = AuthStrategy.COREWEAVE_API_KEY if is_coreweave else AuthStrategy.WANDB
        self._auth: AuthHeaders = self._call(lambda: resolve_auth(strategy, base_url=self._url))

    def names(self) -> list[str]:
        return [sandbox.display_name or "" for sandbox in self._sandboxes(TAG)]

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        add_hosted_options(parser)

    def create(self, name: str, image: str | None, options: argparse.Namespace) -> None:
        sizes = {
            "cpu": options.cpus and str(options.cpus),
            "memory": options.memory_mib and f"{options.memory_mib}Mi",
        }
        sizes = {resource: size for resource, size in sizes.items() if size}
        closed = NetworkOptions(deny_egress=True, deny_ingress=True, dns_egress="deny")
        sandbox = Sandbox(
            auth=self._auth,
            base_url=self._url,
            request_timeout_seconds=REQUEST_SECONDS_MAX,
            display_name=name,
            tags=[TAG, _owner_tag(name)],
            container_image=image,
            resources=ResourceOptions(requests=sizes, limits=sizes) if sizes else None,
            max_lifetime_seconds=options.max_life_seconds,
            network=None if options.network else closed,
        )

        def start() -> None:
            # A repeat has the id of the first request, so it makes no second sandbox.
            with contextlib.suppress(errors.SandboxNameInUseError):
                sandbox.start().result()

        self._call(start)

    def run(self, name: str, script: str, stdin: Iterator[bytes], stdout: Write) -> int:
        # The SDK's own `exec` decodes the output as text, keeps all of it, and ends at a timeout.
        target, is_secure = parse_grpc_target(self._url)
        credentials = grpc.ssl_channel_credentials() if is_secure else None
        start = sandbox_pb2.ExecStreamInit(sandbox_id=self._running(name), command=["sh", "-c", script])
        with (
            grpc.secure_channel(target, credentials)
            if credentials
            else grpc.insecure_channel(target) as channel
        ):
            stub = sandbox_pb2_grpc.SandboxServiceStub(channel)  # type: ignore[no-untyped-call]
            return retry(lambda: self._stream(stub, start, stdin, stdout))

    def destroy(self, name: str) -> None:
        def delete(sandbox: Sandbox) -> None:
            request = Sandbox.delete(
                sandbox.sandbox_id or "",
                base_url=self._url,
                auth=self._auth,
                timeout_seconds=REQUEST_SECONDS_MAX,
                missing_ok=True,
            )
            request.result()

        for sandbox in self._named(name):
            self._call(functools.partial(delete, sandbox))
        for _ in polls(lambda: f"W&B has not confirmed the end of {name}; stop it again"):
            if not self._named(name):
                return

    def _sandboxes(self, tag: str) -> list[Sandbox]:
        def request() -> list[Sandbox]:
            return Sandbox.list(
                tags=[tag], base_url=self._url, auth=self._auth, timeout_seconds=REQUEST_SECONDS_MAX
            ).result()

        return [sandbox for sandbox in self._call(request) if sandbox.status not in ENDED]

    def _named(self, name: str) -> list[Sandbox]:
        return [sandbox for sandbox in self._sandboxes(_owner_tag(name)) if sandbox.display_name == name]

    def _running(self, name: str) -> str:
        """Waits until the sandbox runs, and gives its id."""
        sandbox = None
        for _ in polls(lambda: f"{name} does not start: {_describe(sandbox)}"):
            if sandbox is not None:
                self._call(sandbox.get_status)
            elif (sandbox := next(iter(self._named(name)), None)) is None:
                break
            if sandbox.status == SandboxStatus.RUNNING:
                return sandbox.sandbox_id or ""
            if sandbox.status in ENDED:
                break
        raise DriverError(f"{name} has ended: {_describe(sandbox)}")

    def _stream(
        self, stub: Any, start: sandbox_pb2.ExecStreamInit, stdin: Iterator[bytes], stdout: Write
    ) -> int:
        is_decided = threading.Event()
        is_ready = False

        def requests() -> Iterator[sandbox_pb2.ExecStreamRequest]:
            yield sandbox_pb2.ExecStreamRequest(init=start)
            is_decided.wait()
            if is_ready:
                for chunk in stdin:
                    for offset in range(0, len(chunk), STDIN_CHUNK_BYTES):
                        yield sandbox_pb2.ExecStreamRequest(stdin=chunk[offset : offset + STDIN_CHUNK_BYTES])
                yield sandbox_pb2.ExecStreamRequest(close=sandbox_pb2.ExecStreamClose())

        metadata = [(key.lower(), value) for key, value in self._auth.headers.items()]
        try:
            for response in stub.StreamExec(requests(), metadata=metadata):
                is_ready = True
                is_decided.set()
                if response.HasField("output"):
                    is_error = response.output.stream == sandbox_pb2.ExecStreamOutput.STREAM_STDERR
                    (write_stderr if is_error else stdout)(response.output.data)
                elif response.HasField("error"):
                    raise DriverError(
                        f"W&B has ended the stream: {response.error.message} ({response.error.code})"
                    )
                elif response.HasField("exit"):
                    return int(response.exit.exit_code)
        except grpc.RpcError as error:
            code, message = error.code(), f"W&B has ended the stream: {error.details()}"
            if code == grpc.StatusCode.UNAUTHENTICATED:
                self._refuse_key(message)
            # An executor that has had no input has done nothing.
            if not is_ready and code in (grpc.StatusCode.RESOURCE_EXHAUSTED, grpc.StatusCode.UNAVAILABLE):
                raise TransientError(message) from None
            raise DriverError(message) from None
        finally:
            is_decided.set()
        raise DriverError(NO_EXIT)

    def _call(self, request: Callable[[], T]) -> T:
        def attempt() -> T:
            try:
                return request()
            except errors.CWSandboxAuthenticationError as error:
                self._refuse_key(str(error))
            except TRANSIENT as error:
                pause = error.retry_delay.total_seconds() if error.retry_delay else None
                raise TransientError(str(error), pause) from None
            except (errors.CWSandboxError, ValueError) as error:
                raise DriverError(str(error)) from None

        return retry(attempt)

    def _refuse_key(self, cause: str) -> NoReturn:
        raise DriverError(f"{cause.rstrip('.')}; set {self._variable} to a valid key") from None


def _owner_tag(name: str) -> str:
    """The start of a name, which says whose store it belongs to."""
    return "-".join(name.split("-")[:2])


def _describe(sandbox: Sandbox | None) -> str:
    if sandbox is None:
        return "W&B no longer lists it"
    return f"it is {sandbox.status}" + (f" ({sandbox.status_reason})" if sandbox.status_reason else "")


def main() -> None:
    serve(Wandb)
