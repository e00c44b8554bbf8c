"""What the stand-ins share. Each is the first process of new user, process and network namespaces.

Its current folder has `places`, with a folder for each place that runs; `log`, with a line for each request;
and a file `fault-NAME` for each fault that a test has switched on.
"""

import fcntl
import os
import select
import shutil
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

PATH = "/usr/local/bin:/usr/bin:/bin"

# The root is read-only, with the machine's /usr for an image.
ENTER = """
set -e; root=$1; writable=$2; shift 2
for folder in /bin /lib /lib64 /usr /etc/alternatives /dev /proc $writable; do mkdir -p "$root$folder"; done
mount --bind "$root" "$root"
for folder in $writable; do mount --bind "$root$folder" "$root$folder"; done
for folder in /bin /lib /lib64 /usr /etc/alternatives; do
    [ ! -d $folder ] || mount --rbind -o ro $folder "$root$folder"
done
mount --rbind /dev "$root/dev"
mount -t proc proc "$root/proc"
mount -o remount,bind,ro "$root"
exec unshare --root "$root" sh -c 'echo ready; exec "$@" > /dev/null' sh "$@"
"""


def raise_loopback():
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, 0x8914, struct.pack("16sH22x", b"lo", 0x41))  # SIOCSIFFLAGS: up, running


def serve_until_stdin_ends():
    print("ready", flush=True)
    sys.stdin.read()
    os._exit(0)


def log(line):
    with open("log", "a") as file:
        file.write(f"{line}\n")


def has_fault(name):
    return os.path.exists(f"fault-{name}")


def hold_while(name):
    if has_fault(name):
        log(f"holding for {name}")
    while has_fault(name):
        time.sleep(0.05)


class Place:
    """Really runs commands, with mounts, processes and a network of its own."""

    def __init__(self, name, command, variables, writable):
        self.root = Path("places", name).absolute()
        self.root.mkdir(parents=True)
        self.variables = {"PATH": PATH, **variables}
        isolate = ["unshare", "--mount", "--net", "--pid", "--fork", "--kill-child"]
        enter = [sys.executable, "-IS", __file__, self.root, " ".join(["/tmp", *writable]), *command]
        self.holder = subprocess.Popen([*isolate, *enter], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        assert self.holder.stdout.readline() == b"ready\n"
        self.first = Path(f"/proc/{self.holder.pid}/task/{self.holder.pid}/children").read_text().strip()

    def start(self, command, stdin=subprocess.PIPE):
        enter = ["nsenter", "--target", self.first, "--mount", "--net", "--pid", "--root", "--wd"]
        drop = ["setpriv", "--no-new-privs", "--bounding-set=-all"]
        streams = {"stdin": stdin, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen([*enter, *drop, *command], env=self.variables, **streams)

    def take_fault(self):
        """What a command there has asked to happen to its own stream."""
        try:
            fault = (self.root / "tmp/fault").read_text().strip()
        except FileNotFoundError:
            return None
        if fault:
            (self.root / "tmp/fault").unlink()
        return fault

    def remove(self):
        self.holder.kill()
        self.holder.wait()
        while os.path.exists(f"/proc/{self.first}/root/tmp"):
            time.sleep(0.01)
        shutil.rmtree(self.root, ignore_errors=True)


def output_of(process):
    """Yields ("stdout" or "stderr", bytes), and then ("exit", code)."""
    streams = {process.stdout: "stdout", process.stderr: "stderr"}
    while streams:
        for stream in select.select(list(streams), [], [])[0]:
            if data := os.read(stream.fileno(), 64 * 1024):
                yield streams[stream], data
            else:
                del streams[stream]
    code = process.wait()
    yield "exit", code if code >= 0 else 128 - code


if __name__ == "__main__":
    raise_loopback()
    os.execvp("sh", ["sh", "-c", ENTER, "sh", *sys.argv[1:]])
