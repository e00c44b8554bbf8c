"""The workload's tools, for the Python runtimes."""

from pathlib import Path


def write(path: str, content: str) -> str:
    """Write a file"""
    Path(path).write_text(content)
    return "Written."


def read(path: str) -> str:
    """Read a file"""
    return Path(path).read_text()
