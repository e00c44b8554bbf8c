"""Filters on a store of 100,000 runs beside one of 1,000. Both are written in the first release's format."""

import csv
import hashlib
import hmac
import io
import json
import os
import shutil
import socket
import sqlite3
import statistics
import subprocess
import tempfile
import time
import uuid
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from measure import Site, table
from served import Server

SIZES = (1_000, 100_000)
REQUESTS = 21
GOLDEN = Path(__file__).parent.parent / "golden"
SECRET = bytes(32)
NOBODY = 65534
RUN_COLUMNS = (
    "number, id, thread, turn, sandbox, status, head, opened, epoch, lane, secret, created, updated, private"
)


def name(kind, number):
    return str(uuid.UUID(bytes=hashlib.md5(f"{kind}{number}".encode()).digest(), version=4))


# Each query, and the runs that it must give at both sizes. The rare ones are oldest, the worst for a scan.
CASES = {
    "No filter": ("", 50),
    "A word that all have": ("q=order", 50),
    "A word that one has, and one that all have": ("q=order+7", 1),
    "A word that none has": ("q=absent", 0),
    "A thread": (f"thread={name('thread', 7)}", 1),
    "A rare reason": ("reason=budget", 10),
    "A common label": ("label=forked_at=0", 50),
    "A rare label": (f"label=forked_from={name('run', 1)}", 10),
    "A word, a label and a reason, all common": ("q=refund&label=forked_at=0&reason=approval", 50),
}


def records(number, setup):
    """The status of a run, and its three records with their content."""
    reason = "budget" if number <= 10 else "approval" if number % 3 == 0 else None
    status, thread = "parked" if reason else "completed", name("thread", number)
    labels = {"forked_from": name("run", number // 20), "forked_at": "0"} if number % 2 else {}
    prompt = f"{'Ship' if number % 5 == 0 else 'Refund'} order {number} for customer c{number % 977}"
    usage = dict.fromkeys(["input_tokens", "cached_tokens", "output_tokens", "cost_usd"])
    stop = {"thread": thread, "status": status, "reason": reason, "usage": usage, "steps": 1}
    return status, [
        ({"type": "run.started", "setup": {**setup, "thread": thread, "labels": labels}}, None),
        ({"type": "message.added", "source": "prompt"}, {"message": {"role": "user", "text": prompt}}),
        ({"type": "run.stopped", "stop": stop}, None),
    ]


def chained(run, entries):
    """The journal's rows, as docs/receipts.md defines their hashes."""
    head = hashlib.sha256(f"turnhost-journal-1:{run}".encode()).digest()
    for seq, (record, content) in enumerate(entries, 1):
        body, text = {"v": 1, "seq": seq, "at": 1, **record}, content and json.dumps(content)
        if text:
            parts = b"".join(len(part).to_bytes(8) + part for part in (b"salt", seq.to_bytes(8)))
            salt = hmac.digest(SECRET, parts, "sha256")[:16]
            body["content"] = hashlib.sha256(salt + text.encode()).hexdigest()
        line = json.dumps(body, separators=(",", ":"))
        head = hashlib.sha256(head + line.encode()).digest()
        yield seq, line, head, text


def rows(size):
    """The rows of `runs` and of `journal`."""
    with closing(sqlite3.connect(":memory:")) as golden:
        golden.executescript((GOLDEN / "store-1.sql").read_text())
        setup = json.loads(golden.execute("SELECT body FROM journal ORDER BY place").fetchone()[0])["setup"]
    runs, journal = [], []
    for number in range(1, size + 1):
        run, (status, entries) = name("run", number), records(number, setup)
        ids = (run, name("thread", number), 0, name("sandbox", number))
        runs.append((number, *ids, status, len(entries), 1, 0, "rust:none", SECRET, 1, 1, ""))
        journal += [(number, *row) for row in chained(run, entries)]
    return runs, journal


def fill_sqlite(site, runs, journal):
    folder = site.home / "profiles/sandboxed"
    folder.mkdir(parents=True)
    with closing(sqlite3.connect(folder / "store.db")) as store, store:
        store.executescript((GOLDEN / "store-1.sql").read_text())
        store.executescript(
            "DELETE FROM runs; DELETE FROM journal; DELETE FROM inbox; DELETE FROM checkpoints"
        )
        store.executemany(f"INSERT INTO runs ({RUN_COLUMNS}) VALUES ({', '.join('?' * len(runs[0]))})", runs)
        store.executemany("INSERT INTO journal VALUES ((? << 32) + ?, ?, ?, ?)", journal)


@contextmanager
def postgres():
    """Starts a server on the loopback, and gives a function that fills a site's database in it."""
    programs = Path(os.environ["TEST_POSTGRES_BIN"])
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    url = f"postgres://turnhost@127.0.0.1:{port}"

    def psql(database, script):
        command = [programs / "psql", "-Xq", "-v", "ON_ERROR_STOP=1", f"{url}/{database}"]
        subprocess.run(command, input=script, text=True, stdout=subprocess.DEVNULL, check=True)

    def copy(target, lines):
        text = io.StringIO()
        csv.writer(text, lineterminator="\n").writerows(
            ["NULL" if it is None else f"\\x{it.hex()}" if isinstance(it, bytes) else it for it in line]
            for line in lines
        )
        return f"COPY {target} FROM stdin (FORMAT csv, NULL 'NULL');\n{text.getvalue()}\\.\n"

    def fill(site, runs, journal):
        database = f"runs{len(runs)}"
        psql("postgres", f"CREATE DATABASE {database}")
        schema = (GOLDEN / "postgres-store-1.sql").read_text()
        empty = "SET search_path = turnhost_sandboxed; TRUNCATE runs CASCADE;\n"
        psql(
            database, f"{schema}{empty}{copy(f'runs ({RUN_COLUMNS})', runs)}{copy('journal', journal)}ANALYZE"
        )
        (site.home / "signing.key").write_text("07" * 32)
        site.variables["TURNHOST_STORE"] = f"{url}/{database}?sslmode=disable"

    with tempfile.TemporaryDirectory() as folder:
        # PostgreSQL refuses to run as root.
        user = NOBODY if os.geteuid() == 0 else os.geteuid()
        shutil.chown(folder, user)

        def run(program, *words):
            command = [programs / program, "-D", "data", *words]
            subprocess.run(command, cwd=folder, user=user, stdout=subprocess.DEVNULL, check=True)

        run("initdb", "-U", "turnhost", "-A", "trust", "-E", "UTF8", "--no-locale", "--no-sync")
        run("pg_ctl", "start", "-l", "log", "-o", f"-h 127.0.0.1 -p {port} -k ''")
        try:
            yield fill
        finally:
            run("pg_ctl", "stop", "-m", "immediate")


def page_ms(server, query, expected):
    started = time.perf_counter()
    found = len(server.ask(f"/v1/runs?{query}", [None])["runs"])
    if found != expected:
        raise SystemExit(f"{query} gave {found} runs, and not {expected}")
    return (time.perf_counter() - started) * 1000


def compare(store, fill, contents):
    with ExitStack() as stack:
        servers = []
        for runs, journal in contents:
            site = stack.enter_context(Site("", "rust:none"))
            fill(site, runs, journal)
            servers.append(stack.enter_context(Server(site, 1)))
        lines = []
        for case, (query, expected) in CASES.items():
            rounds = [[page_ms(server, query, expected) for server in servers] for _ in range(REQUESTS)]
            small, large = map(statistics.median, zip(*rounds, strict=True))
            lines.append([case, str(expected), f"{small:.1f} ms", f"{large:.1f} ms", f"{large / small:.2f}×"])
        title = f"A page of runs on {store}, after an upgrade of {servers[-1].start_ms / 1000:.0f} s"
        table(title, ["Filter", "Runs found", *(f"{size:,} runs" for size in SIZES), "Ratio"], lines)


def finding(_model):
    contents = [rows(size) for size in SIZES]
    compare("SQLite", fill_sqlite, contents)
    with postgres() as fill_postgres:
        compare("PostgreSQL", fill_postgres, contents)
