"""What the drivers of hosted sandboxes share."""

import argparse
import random
import time
from collections.abc import Callable
from typing import TypeVar

from ._verbs import DriverError, positive

T = TypeVar("T")

RETRY_SECONDS_MAX = 60
LIFE_SECONDS_DEFAULT = 24 * 60 * 60
NO_EXIT = "the stream ended with no exit code, so the command's outcome is unknown"


class TransientError(DriverError):
    """The request may be repeated, and the provider may have said when."""

    def __init__(self, message: str, pause: float | None = None) -> None:
        super().__init__(message)
        self.pause = pause


def retry(request: Callable[[], T]) -> T:
    deadline, backoff = time.monotonic() + RETRY_SECONDS_MAX, 0.25
    while True:
        try:
            return request()
        except TransientError as error:
            pause = max(error.pause or 0, backoff * random.uniform(0.5, 1))
            if time.monotonic() + pause > deadline:
                raise DriverError(f"{error}; try again later") from None
        time.sleep(pause)
        backoff = min(backoff * 2, 8)


def add_hosted_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cpus", type=positive)
    parser.add_argument("--memory-mib", type=positive)
    parser.add_argument("--max-life-seconds", type=positive, default=LIFE_SECONDS_DEFAULT)
    parser.add_argument("--network", action="store_true")
