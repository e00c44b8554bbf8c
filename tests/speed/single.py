"""Benchmarks of one run at a time."""

import os
import statistics
import time
from pathlib import Path

from measure import TURNHOST, Site, median, table

STEPS = 200
REPEATS = int(os.environ.get("SPEED_REPEATS", "5"))
LANES = ["rust:none", "rust:process", "pi:wasm", "pi:process"]
RUN = [TURNHOST, "run", "--workspace", ".", "Go"]
PI_DURABLE = [os.environ["SPEED_BUN"], f"{os.environ['SPEED_PEERS']}/pi-durable.mjs"]


def whole_run(model, work, steps, command, lane=""):
    finished = model.finished
    with Site(model.url(work, steps), lane) as site:
        cost = site.run(command)
        succeeded = site.output.count("✓") if command[0] == TURNHOST else steps
        if command[0] == TURNHOST and "sandbox full" not in site.output:
            raise SystemExit(f"the sandbox is not at the level full:\n{site.output[:2000]}")
        if model.finished != finished + 1 or succeeded != steps:
            raise SystemExit(f"{command} did not do the work:\n{site.output[-2000:]}")
    return cost


def per_step(model, runtimes, length=STEPS, between=lambda: None):
    """For each runtime: a step's wall and CPU time, a run with no tools, and a whole run."""
    costs = {(name, steps): [] for name in runtimes for steps in (0, length)}
    for _ in range(REPEATS):
        between()
        for (name, steps), found in costs.items():
            work, command, lane = runtimes[name]
            found.append(whole_run(model, work, steps, command, lane))
    pairs = {name: (median(costs[name, 0]), median(costs[name, length])) for name in runtimes}
    return {
        name: ((whole.wall_ms - bare.wall_ms) / length, (whole.cpu_ms - bare.cpu_ms) / length, bare, whole)
        for name, (bare, whole) in pairs.items()
    }


def steps(model):
    peers, bun, python = (os.environ[f"SPEED_{name}"] for name in ("PEERS", "BUN", "PYTHON"))
    commands = {
        "Pi Durable 1.6.1, SQLite": PI_DURABLE,
        "Plain Pi 1.10.0, no store": [bun, f"{peers}/pi-plain.mjs"],
        "OpenAI Agents SDK 0.28.0, SQLite": [python, f"{peers}/agents_sdk.py"],
        "LangGraph 1.3.6, SQLite": [python, f"{peers}/graph.py"],
        "The floor, in Python": [python, "-I", "-S", str(Path(__file__).with_name("floor.py"))],
    }
    runtimes = {name: ("files", command, "") for name, command in commands.items()}
    found = per_step(model, runtimes | {f"turnhost `{lane}`": ("files", RUN, lane) for lane in LANES})
    figures = {
        name: (wall, cpu, bare.wall_ms, whole.stored_kib) for name, (wall, cpu, bare, whole) in found.items()
    }
    base = next(iter(figures.values()))
    forms = ["{:.2f} ms", "{:.2f} ms", "{:,.0f} ms", "{:,.0f} KiB"]
    rows = [
        [
            name,
            *(
                f"{form.format(own)} ({theirs / own:.1f}×)" if own else ""
                for form, own, theirs in zip(forms, row, base, strict=True)
            ),
        ]
        for name, row in figures.items()
    ]
    heads = ["Runtime", "Wall a step", "CPU a step", "No-tool run", "Stored"]
    table("In brackets: how many times less than Pi Durable", heads, rows)


def bare_spawn_ms():
    started = time.perf_counter()
    for _ in range(STEPS):
        os.waitpid(os.posix_spawn("/bin/sh", ["sh", "-c", "true"], {}), 0)
    return (time.perf_counter() - started) * 1000 / STEPS


def shell(model):
    spawns, runtimes = [], {work: (work, RUN, "") for work in ("write", "shell")}
    found = per_step(model, runtimes, between=lambda: spawns.append(bare_spawn_ms()))
    bare, extra = statistics.median(spawns), found["shell"][0] - found["write"][0]
    row = [f"{ms:.2f} ms" for ms in (found["write"][0], found["shell"][0], bare)] + [f"{extra / bare:.1f}×"]
    table(
        "Wall time on the default lane",
        ["`write` step", "`shell` step", "Bare spawn", "Extra, in spawns"],
        [row],
    )


def park_after(model, site, command, total, new):
    """Runs until the run has made `total` steps, of which `new` are made now."""
    before = model.requests
    cost = site.run([*command, "--max-steps", str(total)], code=3)
    if model.requests != before + new or site.output.count("✓") != new:
        raise SystemExit(f"{command} did not do the work:\n{site.output[-2000:]}")
    return cost


def growth(model):
    rows, url = [], model.url("files", 10**6)
    for lane in ("rust:process", "pi:wasm"):
        with Site(url, lane) as short, Site(url, lane) as long:
            sites = {STEPS: short, 10 * STEPS: long}
            stored = [park_after(model, site, RUN, count, count).stored_kib for count, site in sites.items()]
            runs = {count: site.output.split()[1].rstrip(":") for count, site in sites.items()}
            resumes = {count: [] for count in sites}
            for more in range(1, REPEATS + 1):
                for count, site in sites.items():
                    command = [TURNHOST, "resume", runs[count]]
                    resumes[count].append(park_after(model, site, command, count + more, 1))
        times = [median(costs).wall_ms for costs in resumes.values()]
        cells = (
            f"{a:,.0f}, {b:,.0f} {unit} ({b / a:.1f}×)" for (a, b), unit in ((stored, "KiB"), (times, "ms"))
        )
        rows.append([f"`{lane}`", *cells])
    table("200 steps and 2,000", ["Lane", "Stored", "Resuming for one step"], rows)
