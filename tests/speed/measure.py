"""Runs a command as a whole process tree, in folders of its own, and says what it cost."""

import ctypes
import os
import resource
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

TURNHOST = os.environ["SPEED_TURNHOST"]
PR_SET_CHILD_SUBREAPER = 36
ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


class Cost(NamedTuple):
    wall_ms: float
    cpu_ms: float
    stored_kib: float


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


class Site(tempfile.TemporaryDirectory):
    """A new home and workspace, on the disk that holds the benchmark's tools."""

    def __init__(self, url, lane="", settings=""):
        super().__init__(dir=os.environ["SPEED_TOOLS"])
        self.home, self.workspace = Path(self.name, "home"), Path(self.name, "work")
        self.home.mkdir()
        self.workspace.mkdir()
        if settings:
            (self.home / "config.toml").write_text(settings)
        self.variables = {
            **{name: os.environ[name] for name in ("PATH", "HOME", "TURNHOST_CACHE")},
            "MODEL_URL": url,
            "STORE_DIR": str(self.home),
            "TURNHOST_HOME": str(self.home),
            "TURNHOST_BASE_URL": url,
            "TURNHOST_MODEL": "compat/mock",
            "TURNHOST_WORKER": lane,
            "TURNHOST_CONTEXT_TOKENS": "10000000",
            "TURNHOST_MAX_STEPS": "100000",
        }

    def __enter__(self):
        return self

    def run(self, command, code=0):
        before, started = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        with tempfile.TemporaryFile() as log:
            done = subprocess.run(
                command, cwd=self.workspace, env=self.variables, stdout=log, stderr=log, check=False
            )
            wall = time.perf_counter() - started
            log.seek(0)
            self.output = log.read().decode()
        if done.returncode != code:
            raise SystemExit(f"{command} exited with {done.returncode}:\n{self.output[-2000:]}")
        # What it left behind is ours now, and its time counts too. The model is our first child.
        for orphan in Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()[1:]:
            os.waitpid(int(orphan), 0)
        after = resource.getrusage(resource.RUSAGE_CHILDREN)
        cpu = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
        # The reserve for a full disk is a fixed size, and holds no data.
        stored = sum(
            path.stat().st_size for path in self.home.rglob("*") if path.is_file() and path.name != "reserve"
        )
        return Cost(wall * 1000, cpu * 1000, stored / 1024)


def table(title, heads, rows):
    print(f"\n{title}\n\n| {' | '.join(heads)} |\n|{'---|' * len(heads)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)


def cpu_clock(pid):
    """The clock that counts the CPU time of all of a process's threads."""
    clock = ctypes.c_int()
    ctypes.CDLL(None).clock_getcpuclockid(pid, ctypes.byref(clock))
    return clock.value
