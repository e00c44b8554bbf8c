"""The `search` tool beside ripgrep."""

import json
import os
import random
import statistics
import subprocess
import time
from pathlib import Path

from measure import TURNHOST, Site, table
from model import Model
from single import REPEATS

FILES = 50_000
CALLS = 5
# The tool's arguments, and ripgrep's for the same result.
CASES: dict[str, tuple[dict[str, str], list[str]]] = {
    "A word": ({"pattern": "needle_in"}, ["needle_in"]),
    "A regular expression": ({"pattern": r"(?i)\w+_IN_\d+"}, [r"(?i)\w+_IN_\d+"]),
    "A word, with a glob": ({"pattern": "needle_in", "glob": "*.rs"}, ["needle_in", "--glob", "*.rs"]),
    "Names alone": ({"glob": "file_7_1?.*"}, ["--files", "--glob", "file_7_1?.*"]),
}


def plant(root: Path, files: int) -> None:
    """A repository of source-like files of about 2 KiB, 20 to a folder and three folders deep."""
    chance = random.Random(1)
    words = ["let", "value", "return", "self", "match", "index", "buffer", "=", "(", ")", "0", "error"]
    lines = [" ".join(chance.choices(words, k=8)) + "\n" for _ in range(500)]
    (root / ".git").mkdir()
    (root / ".gitignore").write_text("*.log\n/target\nnode_modules/\n")
    for number in range(files):
        group = number // 20
        folder = root / f"package_{group // 100}" / f"module_{group // 10 % 10}" / f"part_{group % 10}"
        folder.mkdir(parents=True, exist_ok=True)
        body = chance.choices(lines, k=50) + [f"needle_in_{number}\n"] * (number % 997 == 0)
        (folder / f"file_{group % 100}_{number % 20}.{chance.choice(['rs', 'py', 'ts'])}").write_text(
            "".join(body)
        )


def run_searches(site: Site, arguments: dict[str, str], calls: int) -> tuple[float, list[str]]:
    """The wall time of a run that searches once in each step, and what each search gave."""
    script = Path(site.name, "script.jsonl")
    replies = [{"calls": [{"tool": "search", "arguments": arguments}]}] * calls + [{"text": "Done."}]
    script.write_text("".join(f"{json.dumps(reply)}\n" for reply in replies))
    cost = site.run([TURNHOST, "run", "--json", "--model", f"script/{script}", "--workspace", ".", "Go"])
    events = [json.loads(line) for line in site.output.splitlines() if line.startswith("{")]
    return cost.wall_ms, [event["output"] for event in events if event["type"] == "tool.completed"]


def run_ripgrep(site: Site, flags: list[str]) -> tuple[float, str]:
    command = [os.environ["TEST_RIPGREP"], "--no-config", "--hidden", "--line-number", *flags]
    started = time.perf_counter()
    for _ in range(CALLS):
        found = subprocess.check_output(command, cwd=site.workspace, stdin=subprocess.DEVNULL, text=True)
    return (time.perf_counter() - started) * 1000 / CALLS, found


def search(_: Model) -> None:
    rows = []
    with Site("", "rust:process") as site:
        plant(site.workspace, FILES)
        os.sync()
        for name, (arguments, flags) in CASES.items():
            ours, theirs = [], []
            for _repeat in range(REPEATS):
                bare, _nothing = run_searches(site, arguments, 0)
                whole, outputs = run_searches(site, arguments, CALLS)
                ripgrep, expected = run_ripgrep(site, flags)
                if [sorted(output.splitlines()) for output in outputs] != [
                    sorted(expected.splitlines())
                ] * CALLS:
                    raise SystemExit(f"{name}: `search` and ripgrep differ:\n{outputs[:1]}\n{expected}")
                ours.append((whole - bare) / CALLS)
                theirs.append(ripgrep)
            own, other = statistics.median(ours), statistics.median(theirs)
            rows.append([name, f"{own:.0f} ms", f"{other:.0f} ms", f"{own / other:.2f}×"])
    version = subprocess.check_output([os.environ["TEST_RIPGREP"], "--version"], text=True).splitlines()[0]
    table(f"Wall time on {FILES:,} files", ["Search", "A `search` step", version, "Ratio"], rows)
