"""Benchmarks of one run at a time."""

import os
import statistics
import time

from measure import TURNHOST, Site, median, table

STEPS = 200
REPEATS = int(os.environ.get("SPEED_REPEATS", "5"))
LANES = ["rust:none", "rust:process", "pi:wasm", "pi:process"]
RUN = [TURNHOST, "run", "--workspace", ".", "Go"]


def whole_run(model, work, steps, command, lane=""):
    finished = model.finished
    with Site(model.url(work, steps), lane) as site:
        cost = site.run(command)
        if model.finished != finished + 1 or " error" in site.output:
            raise SystemExit(f"{command} did not do the work:\n{site.output[-2000:]}")
    return cost


def per_step(model, runtimes):
    """For each runtime: a step's wall and CPU time, a run with no tools, and a whole run."""
    costs = {(name, steps): [] for name in runtimes for steps in (0, STEPS)}
    for _ in range(REPEATS):
        for (name, steps), found in costs.items():
            work, command, lane = runtimes[name]
            found.append(whole_run(model, work, steps, command, lane))
    pairs = {name: (median(costs[name, 0]), median(costs[name, STEPS])) for name in runtimes}
    return {
        name: ((whole.wall_ms - bare.wall_ms) / STEPS, (whole.cpu_ms - bare.cpu_ms) / STEPS, bare, whole)
        for name, (bare, whole) in pairs.items()
    }


def steps(model):
    peers, bun, python = (os.environ[f"SPEED_{name}"] for name in ("PEERS", "BUN", "PYTHON"))
    commands = {
        "Pi Durable 1.6.1, SQLite": [bun, f"{peers}/pi-durable.mjs"],
        "Plain Pi 1.10.0, no store": [bun, f"{peers}/pi-plain.mjs"],
        "OpenAI Agents SDK 0.28.0, SQLite": [python, f"{peers}/agents_sdk.py"],
        "LangGraph 1.3.6, SQLite": [python, f"{peers}/graph.py"],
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
    found = per_step(model, {work: (work, RUN, "") for work in ("write", "shell")})
    bare, extra = (
        statistics.median(bare_spawn_ms() for _ in range(REPEATS)),
        found["shell"][0] - found["write"][0],
    )
    row = [f"{ms:.2f} ms" for ms in (found["write"][0], found["shell"][0], bare)] + [f"{extra / bare:.1f}×"]
    table(
        "Wall time on the default lane",
        ["`write` step", "`shell` step", "Bare spawn", "Extra, in spawns"],
        [row],
    )


def growth(model):
    rows = []
    for lane in ("rust:process", "pi:wasm"):
        stored, resume = [], []
        for count in (STEPS, 10 * STEPS):
            with Site(model.url("files", 10**6), lane) as site:
                stored.append(site.run([*RUN, "--max-steps", str(count)], code=3).stored_kib)
                site.run([TURNHOST, "runs"])
                run = site.output.splitlines()[1].split()[0]
                again = (
                    [TURNHOST, "resume", run, "--max-steps", str(count + more + 1)] for more in range(REPEATS)
                )
                resume.append(median([site.run(command, code=3) for command in again]).wall_ms)
        rows.append(
            [
                f"`{lane}`",
                *(
                    f"{a:,.0f}, {b:,.0f} {unit} ({b / a:.1f}×)"
                    for (a, b), unit in ((stored, "KiB"), (resume, "ms"))
                ),
            ]
        )
    table("200 steps and 2,000", ["Lane", "Stored", "Resuming for one step"], rows)
