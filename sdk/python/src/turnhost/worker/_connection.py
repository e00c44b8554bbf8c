"""The pipe to the host: wire v2 in JSON, on stdin and stdout."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import struct
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from typing import Any, Literal, NoReturn

from ._messages import Json

_HEADER = struct.Struct(">IBB")  # The payload's length, the wire's version, the codec.
_WIRE_VERSION = 2
_JSON_CODEC = 0


class Refused(Exception):
    """The host refused a request, which changed nothing. `code` is the wire's."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(f"{message} ({code})")
        self.code = code


class ContextOverflow(Refused):
    """The messages do not fit the model's window. Send fewer."""

    def __init__(self) -> None:
        super().__init__("context_overflow", "the loop's messages do not fit the model's window")


class Connection:
    """Sends any request of the wire, from any thread.

    It takes stdin and stdout for itself, and what the program prints from then on goes to stderr. When the
    run is parked, cancelled or failed, it ends the process: no framework can catch that and try again.
    """

    def __init__(
        self, name: str, version: str, features: Sequence[str] = (), checkpoint_schema: str = ""
    ) -> None:
        if os.isatty(0) or os.isatty(1):
            sys.exit(
                "this program is a turnhost worker; start it with `turnhost run --worker MANIFEST PROMPT`"
            )
        self._input = open(os.dup(0), "rb")  # noqa: SIM115
        self._output = open(os.dup(1), "wb")  # noqa: SIM115
        os.dup2(2, 1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        self._writing = threading.RLock()
        self._checkpoint_schema = checkpoint_schema
        self._ids = itertools.count()
        self._open: dict[int, Future[dict[str, Json]]] = {}

        hello = {
            "name": name,
            "version": version,
            "checkpoint_schema": checkpoint_schema,
            "features": list(features),
        }
        self._write(_encode("hello", hello))
        self.start: Json = self._read().get("start") or self.finish("cancelled")
        """The fields of the host's `start` frame."""
        self._room = threading.Semaphore(self.start["limits"]["open_requests"])
        threading.Thread(target=self._listen, name="turnhost", daemon=True).start()

    def request(self, kind: str, /, **fields: object) -> Json:
        """Sends a request, and waits for the fields of its answer."""
        number = next(self._ids)
        payload = _encode(kind, {"id": number, **fields})
        if len(payload) > (limit := self.start["limits"]["frame_bytes"]):
            if kind == "generate":
                raise ContextOverflow
            raise Refused("too_large", f"the request is over the limit of {limit} bytes")
        with self._room:
            pending = self._open[number] = Future[dict[str, Json]]()
            self._write(payload)
            ((outcome, answer),) = pending.result().items()
        if outcome != "refused":
            return answer
        match answer["code"]:
            case "parked" | "failed" as claim:
                self.finish(claim)
            case "context_overflow":
                raise ContextOverflow
        raise Refused(**answer)

    def checkpoint(self, payload: bytes) -> None:
        """Has the host keep private state, which comes back as hexadecimal text in `start`."""
        self._write(_encode("checkpoint", {"schema": self._checkpoint_schema, "payload": payload.hex()}))

    def finish(
        self, claim: Literal["completed", "parked", "cancelled", "failed"], reason: str | None = None
    ) -> NoReturn:
        """Tells the host how the run stands, and ends the process."""
        # The lock is never released, so no other thread's frame follows.
        self._writing.acquire()
        self._write(_encode("finish", {"claim": claim, "reason": reason}))
        os._exit(0)

    def _listen(self) -> NoReturn:
        while "cancel" not in (frame := self._read()):
            if reply := frame.get("reply"):
                self._open.pop(reply["id"]).set_result(reply["answer"])
        self.finish("cancelled")

    def _read(self) -> Any:
        try:
            length, _, _ = _HEADER.unpack(self._input.read(_HEADER.size))
            return json.loads(self._input.read(length))
        except (struct.error, ValueError):
            print(
                "no turnhost host is on stdin; use `turnhost run --worker MANIFEST`",
                file=sys.stderr,
                flush=True,
            )
            os._exit(1)

    def _write(self, payload: bytes) -> None:
        # If the host has gone, the listener ends the process.
        with self._writing, contextlib.suppress(BrokenPipeError):
            self._output.write(_HEADER.pack(len(payload), _WIRE_VERSION, _JSON_CODEC) + payload)
            self._output.flush()


def _encode(kind: str, fields: Json) -> bytes:
    # Python's text may hold half of a surrogate pair, which the host would take for a fault.
    return json.dumps({kind: fields}, ensure_ascii=False, separators=(",", ":")).encode(errors="replace")
