"""The four verbs of a `command` driver, for any provider that can run a script with a stdin."""

import argparse
import contextlib
import fcntl
import os
import re
import shlex
import sys
import tarfile
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import BinaryIO, NoReturn, Protocol

PREFIX = "turnhost-"
CHUNK_BYTES = 1024 * 1024
# The host waits 300 s for a verb, and should hear the reason before that.
WAIT_SECONDS_MAX = 240
EXECUTORS = "/var/tmp/turnhost-executors"
# The exit code of a script that has found no executor, and has read nothing.
NO_EXECUTOR = 97

Write = Callable[[bytes], None]


class DriverError(Exception):
    """A failure, with its cause and its remedy."""


class Provider(Protocol):
    def names(self) -> Iterable[str]:
        """The places that exist."""

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        """Declares what `create` takes."""

    def create(self, name: str, image: str | None, options: argparse.Namespace) -> None: ...

    def run(self, name: str, script: str, stdin: Iterator[bytes], stdout: Write) -> int:
        """Runs a shell script in the place, and passes on its stderr.

        It gives the exit code only if the place has reported one, and all output has been delivered.
        """

    def destroy(self, name: str) -> None:
        """Returns once the place is gone."""


def serve(open_provider: Callable[[], Provider]) -> NoReturn:
    """Performs the verb on the command line, and exits."""
    try:
        code = _perform(open_provider, sys.argv[1:])
        sys.stdout.flush()
    except (DriverError, OSError) as error:
        print(error, file=sys.stderr)
        code = 1
    sys.stderr.flush()
    # A thread may still wait for stdin.
    os._exit(code)


def _perform(open_provider: Callable[[], Provider], words: list[str]) -> int:
    match words:
        case ["list"]:
            sys.stdout.writelines(f"{name}\n" for name in open_provider().names() if _is_name(name))
        case ["create", name, *arguments] if _is_name(name):
            provider, parser = open_provider(), argparse.ArgumentParser(usage=argparse.SUPPRESS)
            provider.add_options(parser)
            provider.create(name, os.environ.get("TURNHOST_IMAGE"), parser.parse_args(arguments))
        case ["attach", name, *command] if _is_name(name) and command:
            return _attach(open_provider(), name, command)
        case ["destroy", name] if _is_name(name):
            open_provider().destroy(name)
        case _:
            raise DriverError("turnhost runs this program; name its driver with `turnhost run --driver`")
    return 0


def _is_name(name: str) -> bool:
    return re.fullmatch(f"{PREFIX}[a-z0-9-]+", name) is not None


def _attach(provider: Provider, name: str, command: list[str]) -> int:
    if "TURNHOST_WORKSPACE" in os.environ:
        raise DriverError('this driver mounts nothing; set `workspace = "copy"` in its table')
    source = Path(os.environ.get("TURNHOST_EXECUTOR", ""))
    folder = shlex.quote(f"{EXECUTORS}/{(source / 'stamp').read_text()}")
    script = f"cd {folder} 2> /dev/null && test -f stamp || exit {NO_EXECUTOR}; exec {shlex.join(command)}"
    # Stdin is read only once an executor has answered, so an attempt that finds none takes nothing from it.
    has_started = False
    # What has piled up during one request goes with the next, so it should have room.
    with contextlib.suppress(AttributeError, OSError):
        fcntl.fcntl(sys.stdin, fcntl.F_SETPIPE_SZ, CHUNK_BYTES)
    pipe = _Input(sys.stdin.fileno())

    def deliver(data: bytes) -> None:
        nonlocal has_started
        has_started = True
        pipe.open()
        _write_all(sys.stdout.fileno(), data)

    code = provider.run(name, script, pipe.chunks(), deliver)
    if code == NO_EXECUTOR and not has_started:
        pipe.abandon()
        _send_executor(provider, name, source, folder)
        pipe = _Input(sys.stdin.fileno())
        code = provider.run(name, script, pipe.chunks(), deliver)
    return code


class _Input:
    """A descriptor that is not read until it is opened."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._is_decided = threading.Event()
        self._is_abandoned = False

    def open(self) -> None:
        self._is_decided.set()

    def abandon(self) -> None:
        self._is_abandoned = True
        self._is_decided.set()

    def chunks(self) -> Iterator[bytes]:
        self._is_decided.wait()
        while not self._is_abandoned and (chunk := os.read(self._descriptor, CHUNK_BYTES)):
            yield chunk


def _send_executor(provider: Provider, name: str, source: Path, folder: str) -> None:
    with tempfile.TemporaryFile() as archive:
        with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT, dereference=True) as tar:
            # The stamp comes last, so a folder that has it is complete.
            for file in sorted(source.iterdir(), key=lambda file: file.name == "stamp"):
                tar.add(file, file.name, filter=_anonymous)
        script = (
            f"set -e; mkdir -p {folder}.$$; cd {folder}.$$; tar -xf -; "
            f"test -s stamp; if test -e {folder}; then rm -rf {folder}.$$; else mv {folder}.$$ {folder}; fi"
        )
        archive.seek(0)
        if provider.run(name, script, _chunks_of(archive), write_stderr) != 0:
            raise DriverError(f"cannot send the executor; the image needs `tar`, and room in {EXECUTORS}")


def _anonymous(entry: tarfile.TarInfo) -> tarfile.TarInfo:
    entry.uid = entry.gid = entry.mtime = 0
    entry.uname = entry.gname = ""
    return entry


def _chunks_of(file: BinaryIO) -> Iterator[bytes]:
    return iter(lambda: file.read(CHUNK_BYTES), b"")


def _write_all(descriptor: int, data: bytes) -> None:
    try:
        while data:
            data = data[os.write(descriptor, data) :]
    except OSError as error:
        raise DriverError(f"the output cannot be delivered: {error}") from None


def write_stderr(data: bytes) -> None:
    _write_all(sys.stderr.fileno(), data)


def polls(failure: Callable[[], str], seconds: float = WAIT_SECONDS_MAX) -> Iterator[None]:
    """Yields at once, and then after pauses that grow. In the end it raises `failure`."""
    deadline, pause = time.monotonic() + seconds, 0.05
    while True:
        yield
        if time.monotonic() > deadline:
            raise DriverError(failure())
        time.sleep(pause)
        pause = min(pause * 2, 2)


def positive(text: str) -> int:
    """The type of an option."""
    if not (text.isascii() and text.isdigit() and 0 < int(text) < 2**31):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
