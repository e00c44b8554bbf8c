"""Runs one task's grader. The request is JSON on stdin, and the answer is JSON on stdout."""

import contextlib
import json
import os
import sys
import traceback
import types
from typing import Any

PR_SET_DUMPABLE = 4
# Without this argument, the sandbox may ignore the call.
INSIST = 0x7475726E


def run(request: dict[str, Any]) -> dict[str, str]:
    """Gives each score as text, because JSON cannot spell one that is not finite."""
    grader = sys.modules["grader"] = types.ModuleType("grader")
    exec(compile(request["source"], "grader", "exec"), vars(grader))  # noqa: S102 - the sandbox confines it
    if not hasattr(grader, "grade"):
        raise NameError("the Python block defines no grade(transcript, workspace_path)")
    scores = grader.grade(request["transcript"], request["workspace"])
    if not isinstance(scores, dict):
        raise TypeError(f"grade returned {type(scores).__name__}, and not a dict of scores")
    # As in PinchBench, an entry that is no number is a remark.
    return {str(name): repr(float(it)) for name, it in scores.items() if isinstance(it, (int, float))}


def main() -> None:
    # A grader may run the agent's code, which must not reach our descriptors or memory through /proc.
    with contextlib.suppress(ImportError, AttributeError, OSError):
        import ctypes

        ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0, INSIST, 0, 0)
    request = json.loads(sys.stdin.buffer.read())
    with os.fdopen(os.dup(1), "w") as answer:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for stream in (0, 1, 2):
            os.dup2(nowhere, stream)
        try:
            json.dump({"scores": run(request)}, answer)
        except BaseException as error:  # noqa: BLE001 - whatever it raises is its answer, SystemExit too
            frames = [
                frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "grader"
            ]
            place = f" (line {frames[-1].lineno})" if frames else ""
            json.dump({"failure": ascii(error)[:2000] + place}, answer)
    # A thread that the grader left running would hold up an ordinary exit.
    os._exit(0)


main()
