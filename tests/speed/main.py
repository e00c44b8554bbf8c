"""Runs the named benchmarks. `tests/speed/run` prepares for this."""

import resource
import sys

import building
import containers
import finding
import searching
import served
import single
import snapshots
from model import Model

BENCHMARKS = [
    single.steps,
    single.shell,
    single.growth,
    containers.containers,
    searching.search,
    finding.finding,
    snapshots.snapshots,
    served.threads,
    served.live,
    served.crowd,
    served.parked,
    served.soak,
    building.build,
]
BY_NAME = {benchmark.__name__: benchmark for benchmark in BENCHMARKS}

if unknown := set(sys.argv[1:]) - set(BY_NAME):
    sys.exit(f"there is no benchmark {unknown.pop()}; the choices are {', '.join(BY_NAME)}")
resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
model = Model()
for name in sys.argv[1:] or ["steps", "shell", "growth"]:
    BY_NAME[name](model)
