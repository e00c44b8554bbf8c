"""The README's first command on a fresh clone, beside that of the first release."""

import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import table

RELEASE = "e34674b"
COMMAND = [
    "cargo",
    "run",
    "--release",
    "--",
    "run",
    "--model",
    "script/demo",
    "Write a program and make it work",
]


def first_command(revision):
    """Its CPU time in seconds, with the crates downloaded and nothing else."""
    # Beneath this repository, the release would get today's .cargo/config.toml.
    with tempfile.TemporaryDirectory() as folder:
        clone, log = Path(folder, "clone"), Path(folder, "log")
        subprocess.run(["git", "clone", "--quiet", "--no-checkout", ".", clone], check=True)
        subprocess.run(["git", "checkout", "--quiet", revision], cwd=clone, check=True)
        subprocess.run(["cargo", "fetch", "--quiet"], cwd=clone, check=True)
        variables = {name: value for name, value in os.environ.items() if name != "CARGO_TARGET_DIR"}
        variables |= {"TURNHOST_HOME": f"{folder}/home", "TURNHOST_CACHE": f"{folder}/cache"}
        with log.open("w") as output:
            process = subprocess.Popen(COMMAND, cwd=clone, env=variables, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
        if status != 0:
            raise SystemExit(f"the command failed at {revision}:\n{log.read_text()[-2000:]}")
        return usage.ru_utime + usage.ru_stime


def build(_model):
    """Both run at once, so that they meet the same machine."""
    with ThreadPoolExecutor() as pool:
        then, now = pool.map(first_command, [RELEASE, "HEAD"])
    row = [f"{then / 60:.1f} min", f"{now / 60:.1f} min", f"{now / then:.0%}"]
    table("CPU time of the README's first command", [RELEASE, "HEAD", "Ratio"], [row])
