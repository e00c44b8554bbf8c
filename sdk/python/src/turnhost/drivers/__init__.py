"""The programs `turnhost-driver-NAME`, which turnhost runs. They are no API."""

import sys
from importlib import import_module


def run_islo() -> None:
    _run("islo")


def run_qemu() -> None:
    _run("qemu")


def run_wandb() -> None:
    _run("wandb")


def _run(name: str) -> None:
    try:
        module = import_module(f"._{name}", __name__)
    except ImportError as error:
        sys.exit(f"{error}; install the Python package turnhost[{name}]")
    module.main()
