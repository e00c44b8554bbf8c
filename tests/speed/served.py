"""Benchmarks of many runs through one `serve`."""

import http.client
import json
import os
import socket
import statistics
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import TURNHOST, Site, cpu_clock, table
from single import PI_DURABLE, RUN, per_step

TOKEN = "the-token-of-the-speed-benchmarks"


class Server:
    def __init__(self, site, max_runs):
        with socket.create_server(("127.0.0.1", 0)) as spare:
            self.port = spare.getsockname()[1]
        command = [TURNHOST, "serve", "--listen", f"127.0.0.1:{self.port}", "--max-runs", str(max_runs)]
        started = time.perf_counter()
        variables = {**site.variables, "TURNHOST_TOKEN": TOKEN}
        with open(Path(site.name, "serve.log"), "w") as log:
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        while self.process.poll() is None:
            try:
                self.count("failed")
                break
            except ConnectionError:
                time.sleep(0.001)
        else:
            raise SystemExit(Path(log.name).read_text())
        self.start_ms = (time.perf_counter() - started) * 1000

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.terminate()
        self.process.wait()

    def ask(self, path, bodies):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {"authorization": f"Bearer {TOKEN}", "content-type": "application/json"}
        for body in bodies:
            while True:
                connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
                answer = connection.getresponse()
                text = answer.read()
                if answer.status != 429:
                    break
                time.sleep(0.1)
            if answer.status >= 300:
                raise SystemExit(f"{path}: {text}")
        return json.loads(text)

    def count(self, status, limit=1):
        """How many runs the first page with this status has."""
        return len(self.ask(f"/v1/runs?status={status}&limit={limit}", [None])["runs"])

    def submit(self, runs, **fields):
        with ThreadPoolExecutor(4) as pool:
            list(
                pool.map(lambda _: self.ask("/v1/runs", [{"prompt": "Go", **fields}] * (runs // 4)), range(4))
            )

    def settle(self):
        while self.count("queued") or self.count("running"):
            time.sleep(0.2)

    def cpu_ms(self):
        return time.clock_gettime(cpu_clock(self.process.pid)) * 1000

    def holds(self):
        """Its proportional memory in MiB, its descriptors, and the processes that it has or has abandoned."""
        folder = Path(f"/proc/{self.process.pid}")
        memory = int((folder / "smaps_rollup").read_text().split("Pss:")[1].split()[0]) / 1024
        children = sum(len(path.read_text().split()) for path in folder.glob("task/*/children"))
        # Orphans come to this process, whose own children are the model and the server.
        orphans = len(Path(f"/proc/self/task/{os.getpid()}/children").read_text().split()) - 2
        return memory, len(os.listdir(folder / "fd")), children + orphans


def live(model, runs=2000, steps=40, delay_s=1, settings=""):
    alone = per_step(model, {"peer": ("files", PI_DURABLE, ""), "own": ("files", RUN, "")})
    peer_ms, own_ms = alone["peer"][1], alone["own"][1]
    with Site(model.url("files", steps, delay_s), settings=settings) as site, Server(site, runs) as server:
        idle, finished, submitted = server.holds()[0], model.finished, time.perf_counter()
        server.submit(runs)
        # The figures are from the time when all runs are live.
        before, cpu_ms, started = model.requests, server.cpu_ms(), time.perf_counter()
        if model.finished != finished:
            raise SystemExit("a run finished before the last had started; give them more steps")
        while model.finished == finished:
            if server.process.poll() is not None or time.perf_counter() > started + 20 * steps * delay_s:
                raise SystemExit("no run finishes")
            time.sleep(0.1)
        seconds, made = time.perf_counter() - started, model.requests - before
        step_ms, memory = (server.cpu_ms() - cpu_ms) / made, server.holds()[0] - idle
        if server.count("queued"):
            raise SystemExit("not every run was live")
        while model.finished - finished < runs and server.count("running"):
            time.sleep(1)
        server.settle()
        unfinished = server.count("failed", 200) + server.count("parked", 200)
    figures = {
        "Runs that failed": str(max(runs - (model.finished - finished), unfinished)),
        "Starting them all": f"{started - submitted:.1f} s",
        "Memory a run": f"{memory / runs:.2f} MiB",
        "Steps a second": f"{made / seconds:,.0f}",
        "CPU a step": f"{step_ms:.2f} ms ({peer_ms / step_ms:.1f}×)",
        "In one run alone": f"{own_ms:.2f} ms ({peer_ms / own_ms:.1f}×)",
    }
    title = f"{runs:,} live runs of {steps} steps on the default lane, with a model that takes {delay_s} s"
    table(f"{title}. In brackets: how many times less than Pi Durable", figures, [figures.values()])


def crowd(model):
    """With no `shell`, these runs fit a limit of 20,000 open files."""
    live(model, runs=8000, steps=20, delay_s=5, settings='rules = [{ tool = "shell", action = "deny" }]')


def parked(model, runs=100_000):
    url = model.url("files", 1)
    with Site(url, "rust:none") as empty, Site(url, "rust:none") as full:
        with Server(full, 64) as server:
            before = model.requests
            server.submit(runs, ask=["write"])
            server.settle()
            if model.requests != before + runs or server.count("failed") or server.count("completed"):
                raise SystemExit("not every run has parked")
        samples = {0: [], runs: []}
        for _ in range(9):
            for site, found in zip((empty, full), samples.values(), strict=True):
                with Server(site, 64) as server:
                    time.sleep(1)
                    memory = server.holds()[0]
                found.append((memory, server.start_ms, site.run([TURNHOST, "runs"]).wall_ms))
    medians = {count: [*map(statistics.median, zip(*found, strict=True))] for count, found in samples.items()}
    rows = [
        [f"{count:,}", f"{a:.1f} MiB", f"{b:.1f} ms", f"{c:.1f} ms"] for count, (a, b, c) in medians.items()
    ]
    table("Parked runs", ["Runs", "Memory of `serve`", "Its start-up", "First page of `runs`"], rows)


def soak(model, steps=1_000_000):
    rows, first, finished = [], model.requests, model.finished
    with Site(model.url("mixed", 99)) as site, Server(site, 32) as server:
        for _ in range(5):
            server.submit(steps // 100 // 5)
            server.settle()
            memory, descriptors, processes = server.holds()
            counts = (model.requests - first, model.finished - finished, descriptors, processes)
            rows.append([*(f"{count:,}" for count in counts), f"{memory:.1f} MiB"])
    heads = ["Steps", "Runs finished", "Descriptors", "Processes", "Memory"]
    table("One `serve` on the default lane", heads, rows)


def threads(model):
    """What a turn costs early and late in one thread. The model answers at once, with no calls."""
    with Site(model.url("files", 0)) as site, Server(site, 8) as server:
        thread, costs = {}, []
        for _ in range(205):
            before = server.cpu_ms()
            run = server.ask("/v1/runs", [{"prompt": "Go", **thread}])
            while run["status"] != "completed":
                time.sleep(0.05)
                run = server.ask(f"/v1/runs/{run['run']}", [None])
            thread = {"thread": run["thread"]}
            costs.append(server.cpu_ms() - before)
    early, late = (statistics.median(costs[turn - 5 : turn + 5]) for turn in (20, 200))
    table(
        "CPU of `serve` for one turn",
        ["Turn 20", "Turn 200"],
        [[f"{early:.1f} ms", f"{late:.1f} ms ({late / early:.1f}×)"]],
    )
