"""A virtual machine for each sandbox, on QEMU."""

import argparse
import contextlib
import os
import secrets
import select
import shutil
import socket
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from . import _machine
from ._verbs import CHUNK_BYTES, DriverError, Write, positive, serve, write_stderr

QEMU = "qemu-system-x86_64"
STDERR_BYTES_KEPT = 4096


class Qemu:
    def __init__(self) -> None:
        data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
        self._root = Path(data, "turnhost-qemu").absolute()

    def names(self) -> list[str]:
        return os.listdir(self._root) if self._root.exists() else []

    def add_options(self, parser: argparse.ArgumentParser) -> None:
        parser.add_argument("--kernel", required=True)
        parser.add_argument("--initrd")
        parser.add_argument("--cpus", type=positive, default=2)
        parser.add_argument("--memory-mib", type=positive, default=2048)
        parser.add_argument("--idle-seconds", type=positive, default=60)
        parser.add_argument("--accel", choices=["kvm", "tcg"])

    def create(self, name: str, image: str | None, options: argparse.Namespace) -> None:
        if image is None:
            raise DriverError("a virtual machine needs a root image; name its file with `image`")
        for file in filter(None, [image, options.kernel, options.initrd]):
            if not (os.path.isabs(file) and os.path.isfile(file) and os.access(file, os.R_OK)):
                raise DriverError(f"{file} is not the absolute path of a file that can be read")
        if (qemu := shutil.which(QEMU)) is None:
            raise DriverError(f"{QEMU} is not on PATH; install QEMU")
        with open(image, "rb") as file:
            disk_format = "qcow2" if file.read(4) == b"QFI\xfb" else "raw"
        self._root.mkdir(0o700, parents=True, exist_ok=True)
        (self._root / name).mkdir(0o700)
        os.chdir(self._root / name)
        copy = ["cp", "--reflink=auto", "--no-preserve=mode", image, str(_machine.DISK)]
        if subprocess.run(copy, check=False).returncode != 0:
            self.destroy(name)
            raise DriverError(f"cannot copy the root image to {self._root}")
        _machine.Settings(
            qemu=qemu,
            kernel=options.kernel,
            initrd=options.initrd,
            disk_format=disk_format,
            accel=options.accel,
            cpus=options.cpus,
            memory_mib=options.memory_mib,
            idle_seconds=options.idle_seconds,
        ).save()

    def run(self, name: str, script: str, stdin: Iterator[bytes], stdout: Write) -> int:
        # Relative paths keep the sockets' names short.
        os.chdir(self._root / name)
        if not _machine.SETTINGS.exists():
            self.destroy(name)
            raise DriverError(f"the making of {name} was cut short; its next use makes it again")
        token = secrets.token_hex(8).encode()
        with contextlib.ExitStack() as stack:
            data, control = (stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in range(2))
            with _machine.console() as console:
                slot = _take_slot(stack)
                console.sendall(b"\nserve %d %s\n" % (slot, token))
                _machine.expect(console, token)
            for line, kind in ((data, "data"), (control, "control")):
                line.settimeout(_machine.BOOT_SECONDS_MAX)
                line.connect(f"{kind}{slot}")
                _machine.expect(line, token)
                line.settimeout(None)
            control.sendall(script.encode() + b"\n")
            threading.Thread(target=_feed, args=(stdin, data), daemon=True).start()
            return _relay(data, control, token, stdout)

    def destroy(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            os.chdir(self._root / name)
            _machine.kill()
            _machine.SETTINGS.unlink(missing_ok=True)
            shutil.rmtree(self._root / name)


def _take_slot(stack: contextlib.ExitStack) -> int:
    for slot in range(_machine.SLOTS):
        if lock := _machine.try_lock(f"slot{slot}"):
            stack.enter_context(lock)
            return slot
    raise DriverError(f"the virtual machine has {_machine.SLOTS} sessions already; let one of them end")


def _feed(stdin: Iterator[bytes], data: socket.socket) -> None:
    with contextlib.suppress(OSError):
        for chunk in stdin:
            data.sendall(chunk)
        # QEMU takes this for the end of both directions, once the guest has been given all before it.
        data.shutdown(socket.SHUT_WR)


def _relay(data: socket.socket, control: socket.socket, token: bytes, stdout: Write) -> int:
    """The control port carries stderr, and then the token with the exit code."""
    received, lines = b"", [data, control]
    while True:
        errors, _, code = received.partition(token + b" ")
        has_exited = len(code) == 3 and code.isdigit()
        ready = select.select(lines, [], [], 0 if has_exited else None)[0]
        if not ready:
            write_stderr(errors)
            return int(code)
        for line in ready:
            try:
                chunk = line.recv(CHUNK_BYTES)
            except ConnectionResetError:
                chunk = b""
            if not chunk and line is control and not has_exited:
                raise DriverError("the virtual machine has ended, so the command's outcome is unknown")
            if not chunk:
                lines.remove(line)
            elif line is data:
                stdout(chunk)
            else:
                received = (received + chunk)[-STDERR_BYTES_KEPT:]


def main() -> None:
    serve(Qemu)
