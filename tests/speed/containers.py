"""Tools in a container of rootless Podman, beside Podman's own commands."""

import os
import shutil
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from measure import TURNHOST, table
from single import REPEATS, STEPS

IMAGE = "localhost/turnhost-test-busybox"
BARE = ["podman", "run", "--rm", "--network=none"]


class User:
    """The user whom `tests/containers/setup` made, with a copy of the binary and of the cache."""

    def __init__(self, folder):
        home = Path(os.environ["TEST_PODMAN_HOME"])
        self.folder, self.ids = Path(folder), home.stat()
        self.turnhost = shutil.copy(TURNHOST, folder)
        shutil.copytree(os.environ["TURNHOST_CACHE"], self.folder / "cache")
        (self.folder / "work").mkdir()
        subprocess.run(["chown", "-R", f"{self.ids.st_uid}:{self.ids.st_gid}", folder], check=True)
        self.variables = {
            "PATH": "/usr/local/bin:/usr/bin:/bin",
            "HOME": str(home),
            "XDG_RUNTIME_DIR": str(home / "run"),
            "TURNHOST_HOME": str(self.folder / "home"),
            "TURNHOST_CACHE": str(self.folder / "cache"),
            "TURNHOST_MODEL": "compat/mock",
            "TURNHOST_CONTEXT_TOKENS": "10000000",
        }

    def run(self, command, **variables):
        """Returns the command's wall time in milliseconds, and its output."""
        started = time.perf_counter()
        done = subprocess.run(
            command,
            cwd=self.folder / "work",
            env=self.variables | variables,
            user=self.ids.st_uid,
            group=self.ids.st_gid,
            extra_groups=[],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            check=False,
        )
        wall_ms = (time.perf_counter() - started) * 1000
        if done.returncode:
            raise SystemExit(f"{command} exited with {done.returncode}:\n{done.stdout[-2000:]}")
        return wall_ms, done.stdout

    def turn(self, model, steps, *flags):
        command = [self.turnhost, "run", *flags, "--workspace", ".", "Go"]
        wall_ms, output = self.run(command, TURNHOST_BASE_URL=model.url("shell", steps))
        if output.count("✓") != steps:
            raise SystemExit(f"{command} did not do the work:\n{output[-2000:]}")
        return wall_ms


def containers(model):
    if not os.environ.get("TEST_PODMAN_HOME"):
        raise SystemExit("the benchmark containers needs root, to make a user for rootless Podman")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        user = User(folder)
        idle = user.run([*BARE, "--detach", "--stop-timeout=0", IMAGE, "sleep", "3600"])[1].split()[-1]
        measures = [
            lambda: user.run(["podman", "exec", idle, "sh", "-c", "true"])[0],
            lambda: user.run([*BARE, IMAGE, "sh", "-c", "true"])[0],
            lambda: user.turn(model, 1),
            lambda: user.turn(model, 1, "--image", IMAGE),
            lambda: user.turn(model, 1 + STEPS, "--image", IMAGE),
        ]
        try:
            # The first round fills the caches.
            rounds = [[measure() for measure in measures] for _ in range(1 + REPEATS)][1:]
        finally:
            user.run(["podman", "rm", "--force", idle])
            user.run([user.turnhost, "gc", "--older-than", "0s"])
    execute, bare, local, short, long = map(statistics.median, zip(*rounds, strict=True))
    step, start = (long - short) / STEPS, short - local
    rows = [
        [
            "A `shell` step, beside `podman exec`",
            f"{step:.2f} ms",
            f"{execute:.0f} ms",
            f"1/{execute / step:.0f}",
        ],
        ["A sandbox, beside `podman run`", f"{start:.0f} ms", f"{bare:.0f} ms", f"{start / bare:.2f}×"],
    ]
    table("Wall time on the default lane", ["", "turnhost", "Podman", "Ratio"], rows)
