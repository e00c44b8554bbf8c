"""Keeps calls one at a time and in the model's order, though a framework starts them all at once."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence

_ARRIVAL_SECONDS = 2.0
"""An earlier call that the framework has not asked for by then is one that it has turned down."""


class CallOrder:
    def __init__(self) -> None:
        self._earlier: dict[str, Sequence[str]] = {}
        self._arrived: set[str] = set()
        self._done: set[str] = set()
        self._is_running = False
        self._changed = threading.Condition()

    def expect(self, calls: Sequence[str]) -> None:
        """Notes the ids of one reply's calls to the host's tools."""
        with self._changed:
            self._earlier.update((call, calls[:index]) for index, call in enumerate(calls))

    def wait_until(self, is_so: Callable[[], bool]) -> bool:
        """Gives other threads' calls the time to arrive and run, and says whether they made it so."""
        with self._changed:
            while not is_so():
                if not self._changed.wait(_ARRIVAL_SECONDS) and not self._is_running:
                    return is_so()
            return True

    @contextlib.contextmanager
    def turn(self, call: str | None) -> Iterator[None]:
        """Waits for the turn of a model's call, or of one that no model made."""
        own = set() if call is None else {call}
        with self._changed:
            earlier = set(self._earlier.get(call or "", ()))
            self._arrived |= own
            self._changed.notify_all()
            self.wait_until(lambda: earlier <= self._arrived)
            self._done |= earlier - self._arrived
            self._arrived |= earlier
            self._changed.wait_for(lambda: earlier <= self._done and not self._is_running)
            self._is_running = True
        try:
            yield
        finally:
            with self._changed:
                self._is_running = False
                self._done |= own
                self._changed.notify_all()
