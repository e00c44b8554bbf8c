"""The client. `_client.py` derives the blocking one from it."""

import asyncio
import os
import re
import tempfile
import uuid
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Generic, Literal, Self, Unpack

from typing_extensions import TypeVar

from . import api
from ._connection import Connection, Request
from ._error import TurnhostError
from ._events import follow
from ._local import RETRY_SECONDS, LocalOptions, LocalServer
from ._model import Event
from ._runtime import Asyncio, Runtime
from ._session import Approver, Listener, Session
from ._tools import output_schema, parse_output, result_text, tools_of

T = TypeVar("T", default=Any)

# A type, such as a Pydantic model or `list[int]`, or a JSON Schema.
Output = type[T] | Mapping[str, Any] | None
Functions = Sequence[Callable[..., Any]]
# Text, bytes, or the path of a file that holds them.
Content = str | bytes | os.PathLike[str]

CHUNK_BYTES = 256 * 1024
PAGE_ITEMS_MAX = 200
KEY = "[!-~]([ -~]*[!-~])?"


class Result(api.Run, Generic[T]):
    """A run that is over or parked. `output` is set if it completed and was asked for one."""

    output: T | None = None


class AsyncClient:
    """A client of `turnhost serve`, for asyncio.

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
        _runtime: Callable[[bool], Runtime] = Asyncio,
    ) -> None:
        self._connection = Connection(url, token, retry_for, _runtime)
        self.url = self._connection.url
        self.claim_timeout = claim_timeout

    @classmethod
    @asynccontextmanager
    async def local(cls, **options: Unpack[LocalOptions]) -> AsyncIterator[Self]:
        """Starts a private server, and stops it at the end of the `async with` block."""
        server = LocalServer(options)
        try:
            url = await asyncio.to_thread(server.wait_for_url)
            async with cls(url, server.token, retry_for=RETRY_SECONDS) as client:
                yield client
        finally:
            await asyncio.to_thread(server.stop)

    async def close(self) -> None:
        """Closes the connections. Runs go on."""
        await self._connection.runtime.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def run(
        self,
        prompt: str,
        *,
        tools: Functions = (),
        output: Output[T] = None,
        files: Mapping[str, Content] | None = None,
        key: str | None = None,
        approve: Approver | None = None,
        on_event: Listener | None = None,
        wait: bool = False,
        **options: Unpack[api.TurnOptions],
    ) -> Result[T]:
        """Starts a turn as `start` does, and sees it to its end as `attach` does."""
        run = await self.start(prompt, tools=tools, output=output, files=files, key=key, **options)
        return await self.attach(
            run, tools=tools, output=output, approve=approve, on_event=on_event, wait=wait
        )

    async def start(
        self,
        prompt: str,
        *,
        tools: Functions = (),
        output: Output[Any] = None,
        files: Mapping[str, Content] | None = None,
        key: str | None = None,
        **options: Unpack[api.TurnOptions],
    ) -> api.Run:
        """Starts a turn, and returns once it is stored.

        `files` go into its workspace first. The same `key` gives the same run, and uploads nothing again.
        With `thread`, the turn inherits the last one's rules unless `inherit` is False.
        """
        if key is not None and not re.fullmatch(KEY, key):
            message = f"the key {key!r} cannot be a header; use printable ASCII, with no space at either end"
            raise TurnhostError("invalid_input", message)
        body: dict[str, Any] = {"inherit": bool(options.get("thread")), **options, "prompt": prompt}
        body["tools"] = [tool.definition for tool in tools_of(tools)]
        body["output_schema"] = None if output is None else output_schema(output)
        # A key of our own makes the request safe to repeat.
        headers = {"Idempotency-Key": str(uuid.uuid4()) if key is None else key}
        request = Request("start_run", json=body, headers=headers)
        if not files:
            return await self._connection.fetch(api.Run, request)

        earlier = None if key is None else await self._latest(key=key)
        if body.get("sandbox") or (body.get("thread") and not body.get("workspace")):
            if not earlier:
                last = None if body.get("sandbox") else await self._latest(thread=body["thread"])
                await self._upload_all(last.sandbox if last else body["sandbox"], files)
            return await self._connection.fetch(api.Run, request)

        place: dict[str, Any] = {
            name: body.pop(name) for name in ("workspace", "driver", "image") if name in body
        }
        if not earlier:
            try:
                return await self._start_in_new_sandbox(request, place, files)
            except TurnhostError as error:
                # Another program may have used the key meanwhile, with a sandbox of its own.
                if error.code != "conflict" or key is None or not (earlier := await self._latest(key=key)):
                    raise
        body["sandbox"] = earlier.sandbox
        return await self._connection.fetch(api.Run, request)

    async def _start_in_new_sandbox(
        self, request: Request, place: dict[str, Any], files: Mapping[str, Content]
    ) -> api.Run:
        sandbox = request.json["sandbox"] = (await self.create_sandbox(**place)).sandbox
        try:
            await self._upload_all(sandbox, files)
            return await self._connection.fetch(api.Run, request)
        except (TurnhostError, OSError) as error:
            # With no answer, the run may have started in the sandbox all the same.
            if not isinstance(error, TurnhostError) or 400 <= (error.status or 0) < 500:
                with suppress(TurnhostError):
                    await self.stop_sandbox(sandbox)
            raise

    async def attach(
        self,
        run: str | api.Run,
        *,
        tools: Functions = (),
        output: Output[T] = None,
        approve: Approver | None = None,
        on_event: Listener | None = None,
        wait: bool = False,
    ) -> Result[T]:
        """Follows a run from its first event, runs its calls to `tools`, and asks `approve` about approvals.

        It returns once the run is over, or is parked for anything else. With `wait` it goes on waiting then,
        as for a person to approve in the console. A run that failed is a result too.
        """
        session = Session(self._connection, self.claim_timeout, tools_of(tools), approve, on_event, wait)
        last = await session.attend(_id(run))
        fields = {**dict(last), "output": parse_output(output, last)}
        return Result.model_construct(**fields)

    def thread(
        self,
        id: str | None = None,
        *,
        tools: Functions = (),
        approve: Approver | None = None,
        on_event: Listener | None = None,
        wait: bool = False,
    ) -> "AsyncThread":
        """A conversation, new unless `id` names one, whose turns all have these tools and handlers."""
        return AsyncThread(self, id, tools, approve, on_event, wait)

    async def show(self, run: str | api.Run) -> api.Run:
        """Describes a run."""
        return await self._connection.fetch(api.Run, Request("show_run", {"run": _id(run)}))

    async def runs(
        self,
        *,
        q: str | None = None,
        status: str | None = None,
        reason: str | None = None,
        thread: str | None = None,
        key: str | None = None,
        labels: Mapping[str, str] | None = None,
        limit: int | None = None,
    ) -> AsyncGenerator[api.Run, None]:
        """The runs that match every filter, newest first, a page at a time. `q` is words of the prompt."""
        query: dict[str, Any] = {"q": q, "status": status, "reason": reason, "thread": thread, "key": key}
        query["label"] = [f"{name}={value}" for name, value in (labels or {}).items()]
        while limit is None or limit > 0:
            query["limit"] = limit and min(limit, PAGE_ITEMS_MAX)
            page = await self._connection.fetch(api.RunPage, Request("list_runs", query))
            for run in page.runs:
                yield run
            if page.next is None:
                return
            query["before"] = page.next
            limit = limit and limit - len(page.runs)

    def events(self, run: str | api.Run, after: int = 0) -> AsyncGenerator[Event, None]:
        """A run's events behind the `seq` of `after`, until it is parked or over. It reconnects by itself."""
        return follow(self._connection, _id(run), after)

    async def approvals(self, run: str | api.Run) -> list[api.Approval]:
        """The calls that wait for a decision, with the diffs of those that would change a file."""
        request = Request("list_approvals", {"run": _id(run)})
        return (await self._connection.fetch(api.Approvals, request)).approvals

    async def approve(
        self,
        run: str | api.Run,
        call: str,
        *,
        by: str | None = None,
        kind: Literal["approval", "unknown_outcome"] = "approval",
    ) -> api.Run:
        """Lets a pending call run. To run one again whose outcome is unknown, give that `kind`."""
        return await self._post("decide_call", run, api.Verdict(decision="approve", by=by, kind=kind), call)

    async def deny(
        self, run: str | api.Run, call: str, reason: str | None = None, *, by: str | None = None
    ) -> api.Run:
        """Refuses a pending call. The model is told the reason."""
        return await self._post("decide_call", run, api.Verdict(decision="deny", reason=reason, by=by), call)

    async def claim(self, run: str | api.Run, call: str, **options: Unpack[api.NewClaim]) -> api.Claim:
        """Claims a call to a tool, or renews the claim that `claim` names. `attach` does this by itself."""
        body = {**options, "claim": options.get("claim") or str(uuid.uuid4())}
        return await self._connection.fetch(
            api.Claim, Request("claim_call", {"run": _id(run), "call": call}, body)
        )

    async def complete(self, run: str | api.Run, call: str, output: Any, *, error: bool = False) -> api.Run:
        """Gives a call to a tool its result. `attach` does this by itself."""
        return await self._post(
            "complete_call", run, api.CallResult(output=result_text(output), error=error), call
        )

    async def steer(self, run: str | api.Run, text: str) -> api.Run:
        """Adds to what the user has said."""
        request = Request("steer_run", {"run": _id(run)}, api.Input(text=text), is_repeatable=False)
        return await self._connection.fetch(api.Run, request)

    async def resume(self, run: str | api.Run, **options: Unpack[api.Resumption]) -> api.Run:
        """Has a parked run go on, as with a higher limit. `attach` then follows it."""
        return await self._post("resume_run", run, options)

    async def cancel(self, run: str | api.Run) -> api.Run:
        """Ends a run. Its thread stays usable."""
        return await self._post("cancel_run", run)

    async def diff(self, run: str | api.Run, step: int | None = None) -> api.Diff:
        """What a run, or one of its steps, changed in the workspace."""
        return await self._connection.fetch(api.Diff, Request("diff_run", {"run": _id(run), "step": step}))

    async def export(
        self, run: str | api.Run, format: Literal["atif", "pinchbench", "receipt", "receipt-without-content"]
    ) -> str:
        """A run's trajectory, or its signed receipt."""
        return (
            await self._connection.read(Request("export_run", {"run": _id(run), "format": format}))
        ).decode()

    async def create_sandbox(self, **options: Unpack[api.NewSandbox]) -> api.Sandbox:
        """Makes a sandbox, whose files last between runs."""
        return await self._connection.fetch(api.Sandbox, Request("create_sandbox", json=options))

    async def sandbox(self, sandbox: str) -> api.Sandbox:
        """Describes a sandbox."""
        return await self._connection.fetch(api.Sandbox, Request("show_sandbox", {"sandbox": sandbox}))

    async def sandboxes(self) -> AsyncGenerator[api.Sandbox, None]:
        """All sandboxes, newest first."""
        before = None
        while True:
            page = await self._connection.fetch(
                api.SandboxPage, Request("list_sandboxes", {"before": before})
            )
            for sandbox in page.sandboxes:
                yield sandbox
            if (before := page.next) is None:
                return

    async def stop_sandbox(self, sandbox: str) -> None:
        """Ends a sandbox's processes and removes it, with its workspace if turnhost made that."""
        await self._connection.read(Request("stop_sandbox", {"sandbox": sandbox}, is_repeatable=False))

    async def exec(self, sandbox: str, **command: Unpack[api.Command]) -> api.Executed:
        """Runs `command`, a program and its arguments, in a sandbox."""
        request = Request("run_command", {"sandbox": sandbox}, command, is_repeatable=False, timeout=None)
        return await self._connection.fetch(api.Executed, request)

    async def upload(self, sandbox: str, path: str, content: Content) -> None:
        """Writes a file of a workspace. A `str` is the text itself, and a `Path` is streamed from disk."""
        target = {"sandbox": sandbox, "path": path}
        await self._connection.read(Request("write_file", target, content=lambda: _chunks(content)))

    async def download(self, sandbox: str, path: str) -> bytes:
        """Reads a file of a workspace into memory."""
        return b"".join([chunk async for chunk in self._download(sandbox, path)])

    async def download_to(self, sandbox: str, path: str, target: str | os.PathLike[str]) -> None:
        """Streams a file of a workspace to `target`, which is replaced only once all of it has come."""
        with tempfile.TemporaryDirectory(dir=Path(target).parent) as folder:
            partial = Path(folder, "download")
            with partial.open("wb") as file:  # noqa: ASYNC230 (each write is one small chunk)
                async for chunk in self._download(sandbox, path):
                    file.write(chunk)
            partial.replace(target)

    async def list_files(self, sandbox: str, path: str = "") -> list[api.FolderEntry]:
        """Lists a folder of a workspace."""
        request = Request("read_file", {"sandbox": sandbox, "path": path})
        async with self._connection.open(request) as response:
            if not _is_folder(response.headers):
                raise TurnhostError("invalid_input", f"{path} is a file; download it instead")
            body = await self._connection.read_body(response)
        return api.Folder.model_validate_json(body).entries

    async def _download(self, sandbox: str, path: str) -> AsyncIterator[bytes]:
        async with self._connection.open(
            Request("read_file", {"sandbox": sandbox, "path": path})
        ) as response:
            if _is_folder(response.headers):
                raise TurnhostError("invalid_input", f"{path} is a folder; list it, and download its files")
            async for chunk in self._connection.runtime.chunks(response):
                yield chunk

    async def _upload_all(self, sandbox: str, files: Mapping[str, Content]) -> None:
        for path, content in files.items():
            await self.upload(sandbox, path, content)

    async def _latest(self, **filters: Any) -> api.Run | None:
        found = [run async for run in self.runs(limit=1, **filters)]
        return found[0] if found else None

    async def _post(
        self, operation: api.Operation, run: str | api.Run, body: object = None, call: str | None = None
    ) -> api.Run:
        return await self._connection.fetch(
            api.Run, Request(operation, {"run": _id(run), "call": call}, body)
        )


class AsyncThread:
    """A conversation. Each turn has the history and the sandbox of the last, and inherits its rules."""

    def __init__(
        self,
        client: AsyncClient,
        id: str | None,
        tools: Functions,
        approve: Approver | None,
        on_event: Listener | None,
        wait: bool,
    ) -> None:
        # There is none until a new thread's first turn has started.
        self.id = id
        self._client = client
        self._tools = tools
        self._handlers: dict[str, Any] = {"approve": approve, "on_event": on_event, "wait": wait}

    async def run(
        self,
        prompt: str,
        *,
        output: Output[T] = None,
        files: Mapping[str, Content] | None = None,
        key: str | None = None,
        **options: Unpack[api.TurnOptions],
    ) -> Result[T]:
        """Takes the next turn, as the client's `run` does."""
        options["thread"] = self.id
        run = await self._client.start(
            prompt, tools=self._tools, output=output, files=files, key=key, **options
        )
        self.id = run.thread
        return await self._client.attach(run, tools=self._tools, output=output, **self._handlers)


def _id(run: str | api.Run) -> str:
    return run if isinstance(run, str) else run.run


def _is_folder(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").startswith("application/json")


def _chunks(content: Content) -> Iterator[bytes]:
    if isinstance(content, str | bytes):
        yield content.encode() if isinstance(content, str) else content
        return
    with open(content, "rb") as file:
        while chunk := file.read(CHUNK_BYTES):
            yield chunk
