"""Both clients against the real server, with scripted models. TURNHOST_BINARY names the server."""

import asyncio
import datetime
import functools
import http.server
import inspect
import json
import logging
import os
import socket
import socketserver
import subprocess
import sys
import tempfile
import threading
import time
import unittest
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, Any, Literal
from unittest import mock

import httpx
from pydantic import BaseModel, Field, field_validator

from turnhost import AsyncClient, AsyncThread, Call, Client, Run, TurnhostError, tool

logging.getLogger("turnhost").addHandler(logging.NullHandler())

DONE = {"text": "Done."}


class Item(BaseModel):
    name: str
    due: datetime.date


def calls(*named: tuple[str, dict[str, Any]]) -> dict[str, Any]:
    return {"calls": [{"tool": name, "arguments": arguments} for name, arguments in named]}


class Cutter(socketserver.ThreadingTCPServer):
    """A relay that cuts each connection once the server has sent 3,000 bytes on it."""

    daemon_threads = True

    def __init__(self, url: str) -> None:
        super().__init__(("127.0.0.1", 0), socketserver.BaseRequestHandler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.port = int(url.rpartition(":")[2])
        self.cuts = 0
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def finish_request(self, request: Any, client_address: Any) -> None:
        def send(server: socket.socket) -> None:
            with suppress(OSError):
                while data := request.recv(4096):
                    server.sendall(data)
                server.shutdown(socket.SHUT_RDWR)

        with socket.create_connection(("127.0.0.1", self.port)) as server, suppress(OSError):
            threading.Thread(target=send, args=[server], daemon=True).start()
            left = 3000
            while left and (data := server.recv(left)):
                request.sendall(data)
                left -= len(data)
            self.cuts += not left
            request.shutdown(socket.SHUT_RDWR)


class Page(http.server.BaseHTTPRequestHandler):
    def do_GET(self) -> None:
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n<html>")


class Driven:
    """Gives an asynchronous object the blocking one's interface, so that the same tests cover both."""

    def __init__(self, inner: Any, loop: asyncio.AbstractEventLoop) -> None:
        self._inner, self._loop = inner, loop

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._inner, name)
        return (lambda *args, **kwargs: self.drive(found(*args, **kwargs))) if callable(found) else found

    def drive(self, result: Any) -> Any:
        async def collect() -> Any:
            return [item async for item in result] if inspect.isasyncgen(result) else await result

        if isinstance(result, AsyncThread):
            return Driven(result, self._loop)
        return asyncio.run_coroutine_threadsafe(collect(), self._loop).result()


class Blocking(unittest.TestCase):
    def setUp(self) -> None:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))

    def options(self, *replies: dict[str, Any]) -> dict[str, Any]:
        (self.folder / "script").write_text(json.dumps(replies))
        return {"model": f"script/{self.folder}/script", "worker": "rust", "home": self.folder / "home"}

    def local(self, **options: Any) -> Any:
        return self.enterContext(Client.local(**options))

    def connect(self, *args: Any, **options: Any) -> Any:
        return self.enterContext(Client(*args, **options))

    def serve(self, *replies: dict[str, Any]) -> Any:
        with mock.patch("secrets.token_hex", return_value="the-token-of-the-tests"):
            return self.local(**self.options(*replies))

    def results(self, client: Any, run: Run) -> list[tuple[str, str]]:
        return [(it.status, it.output) for it in client.events(run) if it.type == "tool.completed"]

    @contextmanager
    def refused(self, code: str, words: str = "") -> Iterator[None]:
        with self.assertRaises(TurnhostError) as caught:
            yield
        self.assertEqual(caught.exception.code, code)
        self.assertIn(words, caught.exception.message)

    def test_a_signature_gives_the_schema_and_the_types(self) -> None:
        seen = []

        def add(
            item: Item, /, call: Call, json: Annotated[int, Field(gt=0)] = 1, *, to: Literal["a"] = "a"
        ) -> Item:
            """Adds an item."""
            seen.append((item, json, to, call.labels, call.run))
            return item

        @tool(name="fetch", description="Fails.")
        async def other() -> None:
            await asyncio.sleep(0)
            raise ValueError("no \ud800 stock")

        def flood() -> str:
            return "é" * 600_000

        item = {"name": "a\u2028b", "due": "2027-01-02"}
        step = calls(
            ("add", {"item": item}), ("add", {"item": item, "json": 0}), ("fetch", {}), ("flood", {})
        )
        client = self.serve(step, {"text": "Here."}, {"text": json.dumps([item])})
        result = client.run("Add.", tools=[add, other, flood], output=list[Item], labels={"team": "a"})
        parsed = Item(name="a\u2028b", due=datetime.date(2027, 1, 2))
        self.assertEqual((result.status, result.output), ("completed", [parsed]))
        self.assertEqual(seen, [(parsed, 1, "a", {"team": "a"}, result.run)])
        invalid, added, failed, flooded = self.results(client, result)
        self.assertEqual((invalid[0], json.loads(added[1])), ("invalid", item))
        self.assertEqual(failed, ("error", "ValueError: no ? stock"))
        self.assertTrue(flooded[1].endswith("a result may have 1 MiB.]"))
        offered = json.loads(client.export(result, "atif"))["agent"]["tool_definitions"]
        definition = next(it["function"] for it in offered if it["function"]["name"] == "add")
        self.assertEqual(definition["description"], "Adds an item.")
        self.assertEqual(list(definition["parameters"]["properties"]), ["item", "json", "to"])

        def anything(**given: Any) -> None: ...

        def opaque(given: socket.socket) -> None: ...

        for bad in (lambda: None, anything, opaque):
            self.assertRaises(TypeError, client.run, "Add.", tools=[bad])

    def test_a_tool_that_raises_stop_iteration_fails_like_any_other(self) -> None:
        def first() -> None:
            next(iter([]))

        client = self.serve(calls(("first", {})), DONE)
        self.assertEqual(self.results(client, client.run("Find.", tools=[first]))[0][0], "error")

    def test_the_model_cannot_give_what_is_the_programs_to_give(self) -> None:
        def pay(cents: int, account: str, call: Call | None = None) -> list[Any]:
            """Pays."""
            return [cents, account, call and call.labels]

        mine = tool(functools.partial(pay, account="mine"), name="pay")
        forged = {"id": "", "run": "", "thread": "", "sandbox": "", "labels": {}}
        given = ({"cents": 1, "account": "theirs"}, {"cents": 2, "call": forged}, {"cents": 3})
        client = self.serve(calls(*(("pay", arguments) for arguments in given)), DONE)
        run = client.run("Pay.", tools=[mine], labels={"a": "b"})
        *refused, paid = self.results(client, run)
        self.assertEqual([status for status, _ in refused], ["invalid"] * 2)
        self.assertEqual(paid, ("ok", '[3,"mine",{"a":"b"}]'))
        self.assertIn('"Pays."', client.export(run, "atif"))

    def test_a_result_that_is_not_json_is_no_error(self) -> None:
        def pay() -> Any:
            return {"signature": b"\xff"}

        client = self.serve(calls(("pay", {})), DONE)
        self.assertEqual(self.results(client, client.run("Pay.", tools=[pay])), [("ok", repr(pay()))])

    def test_a_key_gives_one_run_to_programs_that_race_and_outlasts_its_sandbox(self) -> None:
        client, winners = self.serve(DONE), []
        other = Client(client.url, "the-token-of-the-tests")

        class Overtaken:
            def __fspath__(_) -> str:
                winners.append(other.run("Go.", files={"a": "first"}, key="k"))
                return __file__

        with other:
            run = client.run("Go.", files={"a": Overtaken()}, key="k")
        self.assertEqual([run.run], [it.run for it in winners])
        self.assertEqual([it.sandbox for it in client.sandboxes()], [run.sandbox])
        client.stop_sandbox(run.sandbox)
        self.assertEqual(client.run("Go.", files={"a": "b"}, key="k").run, run.run)
        with self.refused("not_found"):
            client.run("Go.", sandbox=run.sandbox)
        for key in ("", "k ", "k\n", "ü"):
            with self.refused("invalid_input", "ASCII"):
                client.run("Go.", key=key)

    def test_a_private_servers_broken_connection_is_tried_again(self) -> None:
        client = self.serve(DONE)
        run, runtime = client.run("Go."), client._inner._connection.runtime
        faults = [httpx.ReadError("reset"), mock.DEFAULT]
        with mock.patch.object(runtime, "send", wraps=runtime.send, side_effect=faults):
            self.assertEqual(client.show(run).reply, "Done.")

    def test_output_that_does_not_fit_is_a_failed_run_or_an_error(self) -> None:
        class Even(BaseModel):
            number: int

            @field_validator("number")
            @classmethod
            def is_even(cls, number: int) -> int:
                assert number % 2 == 0
                return number

        client = self.serve({"text": '{"number": 1}', "repeat": 4})
        self.assertEqual(client.run("Count.", output={"type": "object"}).output, {"number": 1})
        failed = client.run("Count.", output=Item)
        self.assertEqual(
            (failed.status, failed.error.code, failed.output), ("failed", "invalid_output", None)
        )
        with self.refused("invalid_output", "number"):
            client.run("Count.", output=Even)

    def test_a_thread_keeps_its_rules_files_and_handlers(self) -> None:
        client = self.serve(calls(("write", {"path": "b", "content": "new\n"})), DONE)
        answers, diffs = ["Not yet.", True], []

        def approve(approval: Any) -> Any:
            diffs.append(approval.diff)
            return answers.pop(0)

        thread = client.thread(approve=approve)
        first = thread.run(
            "Write the letter.", ask=["write"], files={"in/a b": "one"}, labels={"team": "a=b"}
        )
        second = thread.run("Write again.", files={"in/c": b"\xff"})
        self.assertEqual((first.thread, second.thread, answers), (thread.id, thread.id, []))
        self.assertIn("+new", diffs[1])
        self.assertIn("Not yet.", self.results(client, first)[0][1])
        self.assertEqual([entry.name for entry in client.list_files(second.sandbox, "in")], ["a b", "c"])
        changed = client.diff(second)
        self.assertEqual([(it.path, it.change) for it in changed.files], [("b", "added")])
        self.assertIn("+new", changed.patch)

        def found(**filters: Any) -> list[str]:
            return [run.run for run in client.runs(**filters)]

        self.assertEqual(found(labels={"team": "a=b"}, thread=thread.id), [second.run, first.run])
        self.assertEqual(
            (found(q="LETTER"), found(limit=1), found(status="parked")), ([first.run], [second.run], [])
        )
        with mock.patch("turnhost.client._async_client.PAGE_ITEMS_MAX", 1):
            self.assertEqual(found(limit=5), [second.run, first.run])

    def test_a_parked_run_is_a_result_that_anyone_can_take_further(self) -> None:
        def ping() -> None: ...

        client = self.serve(calls(("ping", {}), ("ping", {})), DONE)
        run = client.run("Ping.", tools=[ping], ask=["ping"], max_steps=1)
        self.assertEqual((run.status, run.reason), ("parked", "approval"))
        first, second = (approval.call for approval in client.approvals(run))
        with self.refused("conflict", "kind"):
            client.approve(run, first, kind="unknown_outcome")
        client.approve(run, first, by="ann")
        client.deny(run, second, "Once.")
        self.assertEqual(client.attach(run).reason, "tool_result")
        self.assertEqual([it.run for it in client.runs(reason="tool_result")], [run.run])
        client.claim(run, first, claim=client.claim(run, first).claim, timeout="1h")
        with self.refused("conflict", "another client"):
            client.claim(run, first)
        client.complete(run, first, {"ms": 1})
        self.assertEqual(client.attach(run).reason, "budget")
        client.steer(run, "Go on.")
        with ThreadPoolExecutor() as other:
            events: list[Any] = []
            waiting = other.submit(client.attach, run, wait=True, on_event=events.append)
            while not any(it.type == "run.stopped" and it.reason == "budget" for it in events):
                time.sleep(0.01)
            client.resume(run, max_steps=5)
            self.assertEqual(waiting.result().reply, "Done.")
        self.assertEqual(self.results(client, run)[1], ("ok", '{"ms":1}'))
        self.assertEqual(client.cancel(client.run("Ping.", tools=[ping], ask=["ping"])).status, "cancelled")

    def test_files_and_sandboxes(self) -> None:
        client = self.serve(DONE)
        sandbox = client.create_sandbox(env={"A": "b"}).sandbox
        content = os.urandom(1_500_000)
        (self.folder / "big").write_bytes(content)
        client.upload(sandbox, "a/ü #?%.bin", self.folder / "big")
        client.upload(sandbox, "empty", "")
        client.download_to(sandbox, "a/ü #?%.bin", self.folder / "copy")
        self.assertEqual(
            ((self.folder / "copy").read_bytes(), client.download(sandbox, "empty")), (content, b"")
        )
        self.assertEqual(client.exec(sandbox, command=["sh", "-c", "echo $A; ls"]).stdout, "b\na\nempty\n")
        self.assertEqual([entry.kind for entry in client.list_files(sandbox, ".")], ["folder", "file"])
        for code, path in [("invalid_input", "a"), ("not_found", "b"), ("forbidden", "../b")]:
            with self.refused(code):
                client.download_to(sandbox, path, self.folder / "copy")
        self.assertEqual((self.folder / "copy").read_bytes(), content)
        with self.refused("invalid_input", "is a file"):
            client.list_files(sandbox, "empty")

        # A start that fails leaves no sandbox behind.
        self.assertRaises(FileNotFoundError, client.run, "Go.", files={"a": self.folder / "missing"})
        with self.refused("invalid_input", "max_stepz"):
            client.run("Go.", files={"a": "b"}, max_stepz=1)
        self.assertEqual([it.sandbox for it in client.sandboxes()], [client.sandbox(sandbox).sandbox])
        client.stop_sandbox(sandbox)
        self.assertEqual(list(client.sandboxes()), [])

        first = client.run("Go.", files={"a": "first"}, key="k")
        self.assertEqual(client.run("Go.", files={"a": "second"}, key="k").run, first.run)
        self.assertEqual(client.download(first.sandbox, "a"), b"first")
        with self.refused("conflict"):
            client.run("Stop.", files={"a": "first"}, key="k")

    def test_broken_connections_lose_and_repeat_nothing(self) -> None:
        ran, events = [], []

        def count(number: int) -> None:
            ran.append(number)

        server = self.serve({**calls(("count", {"number": "{step}"})), "repeat": 4}, DONE)
        cutter = self.enterContext(Cutter(server.url))
        self.addCleanup(cutter.shutdown)
        client = self.connect(cutter.url, "the-token-of-the-tests")
        result = client.run("Count.", tools=[count], on_event=events.append)
        self.assertEqual((result.reply, ran), ("Done.", [0, 1, 2, 3]))
        stored = list(server.events(result))
        self.assertEqual([it for it in events if it.seq], stored)
        self.assertEqual(list(client.events(result, after=2)), stored[2:])
        self.assertEqual(list(client.events(result, after=len(stored))), [])
        self.assertGreater(cutter.cuts, 4)

    def test_a_claim_is_renewed_and_keeps_a_second_client_out(self) -> None:
        began, may_end, ran = threading.Event(), threading.Event(), []

        def slow() -> None:
            ran.append(1)
            began.set()
            may_end.wait()

        server = self.serve(calls(("slow", {})), DONE)
        client = self.connect(server.url, "the-token-of-the-tests", claim_timeout=4.5)
        run = client.start("Wait.", tools=[slow])
        with ThreadPoolExecutor() as others:
            both = [others.submit(client.attach, run, tools=[slow]) for _ in range(2)]
            began.wait()
            time.sleep(6)
            may_end.set()
            self.assertEqual([attached.result().reply for attached in both], ["Done."] * 2)
        self.assertEqual((ran, self.results(client, run)), ([1], [("ok", "null")]))

    def test_what_is_wrong_with_a_server_is_said(self) -> None:
        with self.refused("invalid_settings", "TURNHOST_BINARY"):
            self.local(binary=self.folder / "missing")
        with self.refused("invalid_settings", "nonesuch"):
            self.local(**self.options(DONE), profile="nonesuch")
        with self.refused("invalid_settings", "TURNHOST_TOKEN"):
            self.connect("http://127.0.0.1")
        with self.refused("invalid_settings", "not a URL"):
            self.connect("http://127.0.0.1:port", "token")
        with http.server.HTTPServer(("127.0.0.1", 0), Page) as site, self.refused("unreachable", "not as"):
            threading.Thread(target=site.handle_request).start()
            self.connect(f"http://127.0.0.1:{site.server_port}", "token").show("a")
        with self.refused("unauthorized"):
            self.connect(self.serve(DONE).url, "wrong").show("a")
        with socket.socket() as deaf, self.refused("unreachable", "turnhost serve"):
            deaf.bind(("127.0.0.1", 0))
            self.connect(f"http://127.0.0.1:{deaf.getsockname()[1]}", "token").show("a")


class Asynchronous(Blocking):
    def setUp(self) -> None:
        super().setUp()
        self.loop = asyncio.new_event_loop()
        thread = threading.Thread(target=self.loop.run_forever)
        thread.start()
        self.addCleanup(self.loop.close)
        self.addCleanup(thread.join)
        self.addCleanup(self.loop.call_soon_threadsafe, self.loop.stop)

    def enter(self, context: Any) -> Any:
        driven = Driven(context, self.loop)
        client = driven.drive(context.__aenter__())
        self.addCleanup(lambda: driven.drive(context.__aexit__(None, None, None)))
        return Driven(client, self.loop)

    def local(self, **options: Any) -> Any:
        return self.enter(AsyncClient.local(**options))

    def connect(self, *args: Any, **options: Any) -> Any:
        return self.enter(AsyncClient(*args, **options))

    def test_a_blocking_tool_leaves_the_loops_own_threads_free(self) -> None:
        self.loop.set_default_executor(ThreadPoolExecutor(1))

        def look_up() -> None:
            lookup = self.loop.getaddrinfo("127.0.0.1", 0)
            asyncio.run_coroutine_threadsafe(lookup, self.loop).result(timeout=20)

        client = self.serve(calls(("look_up", {})), DONE)
        self.assertEqual(self.results(client, client.run("Look.", tools=[look_up])), [("ok", "null")])

    def test_a_start_that_is_cancelled_leaves_no_server(self) -> None:
        servers, start = [], subprocess.Popen

        async def cancel() -> None:
            starting = asyncio.ensure_future(AsyncClient.local(**self.options(DONE)).__aenter__())
            while not servers:
                await asyncio.sleep(0)
            starting.cancel()
            await asyncio.wait([starting])

        def watch(*args: Any, **options: Any) -> Any:
            servers.append(start(*args, **options))
            return servers[0]

        with mock.patch("subprocess.Popen", watch):
            asyncio.run(cancel())
        self.assertIsNotNone(servers[0].poll())


class Package(unittest.TestCase):
    def test_a_private_server_dies_with_its_program_and_the_next_one_goes_on(self) -> None:
        folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (folder / "script").write_text(json.dumps([calls(("ping", {})), DONE]))
        options = {"model": f"script/{folder}/script", "worker": "rust", "home": str(folder)}
        program = f"""
import os, turnhost
def ping(): ...
client = turnhost.Client.local(**{options})
client.attach(client.start("Ping.", tools=[ping], labels={{"app": "pinger"}}))
print(client._server._process.pid, flush=True)
os.kill(os.getpid(), 9)"""
        pid = int(subprocess.run([sys.executable, "-c", program], stdout=subprocess.PIPE, check=False).stdout)
        with suppress(OSError):
            while Path(f"/proc/{pid}/cmdline").read_bytes():
                time.sleep(0.01)

        def ping() -> None: ...

        with Client.local(**options) as client:
            waiting = client.runs(status="parked", labels={"app": "pinger"})
            self.assertEqual([client.attach(run, tools=[ping]).reply for run in waiting], ["Done."])

    def test_a_worker_imports_none_of_the_clients_dependencies(self) -> None:
        program = "import sys, turnhost.worker; print({'httpx', 'pydantic'} & sys.modules.keys())"
        self.assertEqual(subprocess.check_output([sys.executable, "-c", program]), b"set()\n")

    def test_the_blocking_client_has_every_method(self) -> None:
        public = [{name for name in dir(kind) if not name.startswith("_")} for kind in (Client, AsyncClient)]
        self.assertEqual(*public)

    def test_a_newer_servers_names_and_fields_are_no_error(self) -> None:
        from turnhost.client.api import PendingCall

        call = PendingCall.model_validate(
            {"call": "a", "tool": "b", "arguments": {}, "kind": "riddle", "hint": 1}
        )
        self.assertEqual((call.kind, call.model_extra), ("riddle", {"hint": 1}))


if __name__ == "__main__":
    unittest.main()
