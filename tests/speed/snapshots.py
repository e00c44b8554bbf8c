"""What snapshots cost: on a large workspace beside git, and on 200 steps beside a run with none."""

import itertools
import json
import os
import re
import sqlite3
import statistics
import subprocess
import time
from contextlib import closing

from measure import TURNHOST, Site, table
from model import Model
from searching import plant
from single import REPEATS, RUN, per_step

FILES = int(os.environ.get("SPEED_SNAPSHOT_FILES", "100000"))
STEPS = 2 * REPEATS
GIT = "git add -A && git write-tree"


def blob_bytes(site: Site) -> int:
    with closing(sqlite3.connect(site.home / "profiles/sandboxed/store.db")) as store:
        return int(store.execute("SELECT sum(length(data)) FROM blobs").fetchone()[0])


def run_slowly(site: Site, snapshots: str) -> tuple[list[float], float]:
    """Each snapshot's time and the median time of a step, in a run whose every command changes one file."""
    site.variables |= {"TURNHOST_SNAPSHOTS": snapshots, "TURNHOST_LOG": "debug"}
    site.run([TURNHOST, "run", "--json", "--workspace", ".", "Go"])
    events = [json.loads(line) for line in site.output.splitlines() if line.startswith("{")]
    changes = [event["files"] for event in events if event["type"] == "files.changed"]
    if [len(files) for files in changes] != [1] * (STEPS if snapshots == "on" else 0):
        raise SystemExit(f"the snapshots did not find each change:\n{site.output[-2000:]}")
    starts = [event["at_ms"] for event in events if event["type"] == "tool.started"]
    taken = [int(micros) / 1000 for micros in re.findall(r"took a snapshot micros=(\d+)", site.output)]
    return taken, statistics.median(later - earlier for earlier, later in itertools.pairwise(starts))


def run_git(site: Site, script: str) -> float:
    started = time.perf_counter()
    subprocess.run(["sh", "-ec", script], cwd=site.workspace, stdout=subprocess.DEVNULL, check=True)
    return (time.perf_counter() - started) * 1000


def large_workspace(model: Model) -> None:
    with Site(model.url("change", STEPS, delay=1), "rust:process") as site:
        plant(site.workspace, FILES)
        first_git = run_git(site, f"git init -q; git config gc.auto 0; {GIT}")
        os.sync()
        first, _ = run_slowly(site, "on")
        stored = blob_bytes(site)
        taken, step = run_slowly(site, "on")
        each = (blob_bytes(site) - stored) / STEPS
        _, bare_step = run_slowly(site, "off")
        gits = []
        for number in range(STEPS):
            (site.workspace / "package_0/changed").write_text(f"{number}\n")
            time.sleep(1)
            gits.append(run_git(site, GIT))
    own, git = statistics.median(taken[1:]), statistics.median(gits)
    rows = [
        ["One file changed", f"{own:.0f} ms", f"{git:.0f} ms", f"{own / git:.2f}×"],
        ["A later run's first", f"{taken[0]:,.0f} ms", "", ""],
        ["The folder's first", f"{first[0]:,.0f} ms", f"{first_git:,.0f} ms", f"{first[0] / first_git:.2f}×"],
    ]
    table(f"A snapshot of {FILES:,} files", ["", "turnhost", f"`{GIT}`", "Ratio"], rows)
    row = [f"{step:,.0f} ms", f"{bare_step:,.0f} ms", f"{stored / 2**20:,.0f} MiB", f"{each / 1024:.1f} KiB"]
    heads = ["A step", "With snapshots off", "Stored at first", "Stored for a step"]
    table("There, with a model that takes a second", heads, [row])


def workload(model: Model) -> None:
    peers, bun = (os.environ[f"SPEED_{name}"] for name in ("PEERS", "BUN"))
    runtimes = {"Pi Durable": ("files", [bun, f"{peers}/pi-durable.mjs"], "")}
    cases = list(itertools.product(("files", "write"), ("rust:process", "pi:wasm")))
    for (work, lane), switch in itertools.product(cases, ("on", "off")):
        runtimes[f"{work} {lane} {switch}"] = (work, ["env", f"TURNHOST_SNAPSHOTS={switch}", *RUN], lane)
    found = per_step(model, runtimes)
    rows = []
    for work, lane in cases:
        on, off = (found[f"{work} {lane} {switch}"] for switch in ("on", "off"))
        costs = (f"{on[at]:.2f}, {off[at]:.2f} ms ({on[at] / off[at] - 1:+.0%})" for at in (0, 1))
        name = "The usual" if work == "files" else "A new file in each step"
        rows.append([name, f"`{lane}`", *costs, f"{on[3].stored_kib:,.0f}, {off[3].stored_kib:,.0f} KiB"])
    peer = found["Pi Durable"][3].stored_kib
    title = f"200 steps with snapshots and without. Pi Durable stores {peer:,.0f} KiB"
    table(title, ["Workload", "Lane", "Wall a step", "CPU a step", "Stored"], rows)


def snapshots(model: Model) -> None:
    large_workspace(model)
    workload(model)
