"""One virtual machine, whose files lie in the current folder.

A supervisor process owns QEMU. It shuts the guest down when nobody has used it for a while, and kills it when
asked to. All agree through locks, which end with their processes.
"""

import contextlib
import ctypes
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import IO

from ._verbs import DriverError, polls

SLOTS = 8
BOOT_SECONDS_MAX = 240
HALT_SECONDS_MAX = 30
CONSOLE_BYTES_KEPT = 2000
PR_SET_PDEATHSIG = 1

SETTINGS = Path("settings.json")
DISK = Path("disk")
# While this exists, the supervisor kills QEMU.
DOOMED = Path("doomed")
# It is touched when a session begins.
USED = Path("used")
QEMU_LOG = Path("qemu.log")

# The guest's script is its second disk, so the root image needs nothing of ours.
INIT = "mount -t devtmpfs dev /dev 2>/dev/null; cat /dev/vdb >/dev/turnhost; exec sh /dev/turnhost"


@dataclass
class Settings:
    qemu: str
    kernel: str
    initrd: str | None
    # It is never guessed again, since a guest could write another format's header into a raw disk.
    disk_format: str
    accel: str | None
    cpus: int
    memory_mib: int
    idle_seconds: int

    def save(self) -> None:
        draft = SETTINGS.with_suffix(".draft")
        draft.write_text(json.dumps({"version": 1, **asdict(self)}))
        draft.rename(SETTINGS)

    @staticmethod
    def load() -> "Settings":
        try:
            fields = json.loads(SETTINGS.read_text())
            if fields.pop("version") == 1:
                return Settings(**fields)
        except (ValueError, KeyError, TypeError):
            pass
        raise DriverError(f"{SETTINGS.absolute()} is damaged, or needs a newer turnhost")

    def command(self) -> list[str]:
        accels = (
            [self.accel]
            if self.accel
            else ["kvm", "tcg"]
            if os.access("/dev/kvm", os.R_OK | os.W_OK)
            else ["tcg"]
        )
        words = [
            self.qemu,
            "-nodefaults",
            "-no-user-config",
            "-no-reboot",
            "-nic",
            "none",
            "-display",
            "none",
        ]
        words += ["-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny"]
        words += [word for accel in accels for word in ("-accel", accel)]
        # Emulating newer processors' vector instructions is slow.
        words += [
            "-cpu",
            "Nehalem" if accels == ["tcg"] else "max",
            "-smp",
            str(self.cpus),
            "-m",
            str(self.memory_mib),
        ]
        words += ["-kernel", self.kernel, *(["-initrd", self.initrd] if self.initrd else [])]
        words += ["-append", f'console=ttyS0 quiet panic=-1 root=/dev/vda rw init=/bin/sh -- -c "{INIT}"']
        words += ["-drive", f"if=virtio,file={DISK},format={self.disk_format}"]
        words += ["-drive", "if=virtio,file=init,format=raw,readonly=on"]
        words += ["-serial", "unix:console,server=on,wait=on", "-device", "virtio-serial-pci"]
        for port in (f"{kind}{slot}" for slot in range(SLOTS) for kind in ("data", "control")):
            words += ["-chardev", f"socket,id={port},path={port},server=on,wait=off"]
            words += ["-device", f"virtserialport,chardev={port},name={port}"]
        return words


def try_lock(name: str) -> IO[bytes] | None:
    """Closing the file releases it."""
    file = open(f"{name}.lock", "wb")  # noqa: SIM115
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        file.close()
        return None
    return file


def is_locked(name: str) -> bool:
    if file := try_lock(name):
        file.close()
    return file is None


@contextlib.contextmanager
def console() -> Iterator[socket.socket]:
    """The right to give the guest orders. It boots the guest unless that runs."""
    with open("console.lock", "wb") as lock, socket.socket(socket.AF_UNIX) as line:
        fcntl.flock(lock, fcntl.LOCK_EX)
        USED.touch()
        line.settimeout(BOOT_SECONDS_MAX)
        if Path("booting").exists() or line.connect_ex("console") != 0:
            _boot(line)
        yield line


def expect(line: socket.socket, word: bytes) -> None:
    """Reads up to the end of a line that ends with `word`, and no further."""
    seen, deadline = b"", time.monotonic() + BOOT_SECONDS_MAX
    while not seen.endswith((word + b"\n", word + b"\r\n")):
        try:
            byte = line.recv(1) if time.monotonic() < deadline else b""
        except OSError:
            byte = b""
        if not byte:
            # The end of a panic is only its trace.
            output = b" ".join(seen.partition(b"Call Trace")[0][-CONSOLE_BYTES_KEPT:].split()).decode(
                errors="replace"
            )
            raise DriverError(f"the virtual machine does not answer: {output} {_qemu_errors()}".strip())
        seen = seen[-8 * CONSOLE_BYTES_KEPT :] + byte


def kill() -> None:
    """Returns once QEMU has ended."""
    DOOMED.touch()
    for _ in polls(lambda: "QEMU has not ended; stop the sandbox again", 60):
        if not is_locked("running"):
            return


def _boot(line: socket.socket) -> None:
    # A boot that its driver did not see through may have failed.
    kill()
    DOOMED.unlink()
    Path("booting").touch()
    Path("console").unlink(missing_ok=True)
    script = Path(__file__).with_name("_guest.sh").read_bytes()
    Path("init").write_bytes(script + b"\n" * (-len(script) % 512))
    with open("running.lock", "wb") as running, QEMU_LOG.open("wb") as log:
        fcntl.flock(running, fcntl.LOCK_EX)
        supervisor = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(running.fileno())],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            pass_fds=[running.fileno()],
            start_new_session=True,
        )
    try:
        for _ in polls(lambda: f"QEMU does not start: {_qemu_errors()}", 60):
            if line.connect_ex("console") == 0:
                break
            if supervisor.poll() is not None:
                raise DriverError(f"QEMU does not start: {_qemu_errors()}")
        expect(line, b"turnhost-ready")
    except DriverError:
        kill()
        raise
    Path("booting").unlink()


def _qemu_errors() -> str:
    with QEMU_LOG.open(errors="replace") as log:
        lines = log.read(CONSOLE_BYTES_KEPT).splitlines()
    return " ".join(line for line in lines if "waiting for connection" not in line)


def _supervise(running: int) -> None:
    settings, libc = Settings.load(), ctypes.CDLL(None)
    qemu = subprocess.Popen(
        settings.command(),
        pass_fds=[running],
        preexec_fn=lambda: libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL),  # noqa: PLW1509
    )
    used, idle_since = 0, time.monotonic()
    while qemu.poll() is None and SETTINGS.exists() and not DOOMED.exists():
        time.sleep(0.2)
        # Sessions take their slots under this lock.
        if (lock := try_lock("console")) is None:
            continue
        last_used, used = used, USED.stat().st_mtime_ns
        if used != last_used or any(is_locked(f"slot{slot}") for slot in range(SLOTS)):
            idle_since = time.monotonic()
        if time.monotonic() - idle_since > settings.idle_seconds:
            with (
                contextlib.suppress(OSError, subprocess.TimeoutExpired),
                socket.socket(socket.AF_UNIX) as line,
            ):
                line.settimeout(HALT_SECONDS_MAX)
                line.connect("console")
                line.sendall(b"\nhalt\n")
                deadline = time.monotonic() + HALT_SECONDS_MAX
                while line.recv(4096) and time.monotonic() < deadline:
                    pass
            break
        lock.close()
    qemu.kill()
    qemu.wait()
    # Before the console's lock, so that whoever waits for that boots anew.
    os.close(running)


if __name__ == "__main__":
    _supervise(int(sys.argv[1]))
