"""A private `turnhost serve`, which ends with the program that started it."""

import importlib.metadata
import json
import logging
import os
import secrets
import shutil
import subprocess
import threading
from collections.abc import Mapping
from typing import TypedDict

from ._error import TurnhostError

# How long the server has to let running tools finish. A run that it is killed over can be resumed.
STOP_SECONDS = 10
# Nothing restarts a private server, but it may close a connection or be busy like any other.
RETRY_SECONDS = 5

log = logging.getLogger("turnhost")


class LocalOptions(TypedDict, total=False):
    """What is not given comes from the variables and the settings file, as for the command line."""

    # PROVIDER/MODEL, or script/demo.
    model: str
    # A loop, such as rust.
    worker: str
    profile: str
    # The folder of the settings and the store.
    home: str | os.PathLike[str]
    # Variables for the server, on top of this program's.
    env: Mapping[str, str]
    # The program. By default it is TURNHOST_BINARY, or else this package's own, or else turnhost on PATH.
    binary: str | os.PathLike[str]


def packaged_binary() -> str | None:
    """The program that the wheel installed. A package that was built from the source has none."""
    for package in importlib.metadata.distributions(name="turnhost"):
        for file in package.files or []:
            if file.match("bin/turnhost"):
                return shutil.which(str(file.locate()))
    return None


def find_binary(given: str | os.PathLike[str] | None) -> str:
    name = os.fspath(given or os.environ.get("TURNHOST_BINARY") or packaged_binary() or "turnhost")
    if found := shutil.which(name):
        return found
    message = f"cannot find the program {name}; put turnhost on PATH, or name it with TURNHOST_BINARY"
    raise TurnhostError("invalid_settings", message)


class LocalServer:
    def __init__(self, options: LocalOptions) -> None:
        if unknown := options.keys() - LocalOptions.__optional_keys__:
            raise TypeError(f"local() has no option {unknown.pop()!r}")
        self.token = secrets.token_hex()
        env = {**os.environ, **options.get("env", {}), "TURNHOST_TOKEN": self.token}
        for name, value in options.items():
            if name in ("model", "worker", "profile", "home") and value is not None:
                env[f"TURNHOST_{name.upper()}"] = str(value)
        binary = find_binary(options.get("binary"))
        self._process = subprocess.Popen(
            [binary, "serve", "--json", "--listen", "127.0.0.1:0", "--until-stdin-ends"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=env,
            encoding="utf-8",
            errors="replace",
            # So that the program can still use its client after Ctrl-C, as to cancel a run.
            start_new_session=True,
        )
        self._refusal = TurnhostError("unreachable", f"{binary} serve ended before it was ready; see the log")
        self._reader = threading.Thread(target=self._read_log, daemon=True)
        self._reader.start()

    def wait_for_url(self) -> str:
        try:
            assert self._process.stdout
            return str(json.loads(self._process.stdout.readline())["url"])
        except BaseException as error:
            self.stop()
            if isinstance(error, ValueError):
                self._reader.join()
                raise self._refusal from None
            raise

    def _read_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                if line.startswith('{"error":'):
                    error = json.loads(line)["error"]
                    self._refusal = TurnhostError(error["code"], error["message"])
                else:
                    log.warning("%s", line.rstrip())

    def stop(self) -> None:
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        for pipe in (self._process.stdin, self._process.stdout):
            assert pipe
            pipe.close()
