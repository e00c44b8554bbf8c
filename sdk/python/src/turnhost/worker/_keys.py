"""Gives each request the key that it had before, when a loop runs again from the top.

Order alone cannot do that, since frameworks ask from several threads and tasks. Nor can content alone, since
a prompt may hold the time. So a key is `KIND.POSITION.DETAILS.NUMBER`, where the position is the request's
last messages and the details are such as its system text. A request takes the first stored key that applies:

1. The oldest of its kind, position and details.
2. The oldest of its kind and position, once no other request has claimed any for a while.
3. The oldest of its kind, after such a while.
4. None: it is a new request.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import threading
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

_CLAIM_SECONDS = 2.0


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


class Keys:
    def __init__(self, stored: Iterable[str], overflowed: Mapping[str, int]) -> None:
        self.overflowed = dict(overflowed)
        """The keys of requests that did not fit, each with its place among those of its kind.

        The host stores no refusal, yet the loop must meet it again in order to take the same path.
        """
        self._unclaimed: defaultdict[str, list[str]] = defaultdict(list)
        for key in stored:
            self._unclaimed[_kind_of(key)].append(key)
        for key, place in overflowed.items():
            self._unclaimed[_kind_of(key)].insert(place, key)
        self._known = {key for keys in self._unclaimed.values() for key in keys}
        self._taken: Counter[str] = Counter()
        self._looseness: Counter[str] = Counter()
        self._claimed = threading.Condition()

    def take(self, kind: object, position: object, details: object) -> tuple[str, bool]:
        """Returns a request's key, and whether the host has answered it before."""
        kind = _digest(kind)
        prefixes = list(itertools.accumulate(f"{it}." for it in (kind, _digest(position), _digest(details))))
        with self._claimed:
            self._taken[kind] += 1
            unclaimed = self._unclaimed[kind]
            while unclaimed:
                looseness, key = next(
                    (looseness, key)
                    for looseness, prefix in enumerate(reversed(prefixes))
                    for key in unclaimed
                    if key.startswith(prefix)
                )
                # A kind that has changed this much does not wait again, or a long run would at every step.
                if looseness <= self._looseness[kind] or not self._claimed.wait(_CLAIM_SECONDS):
                    if key not in unclaimed:
                        continue
                    self._looseness[kind] = max(self._looseness[kind], looseness)
                    unclaimed.remove(key)
                    self._claimed.notify_all()
                    return key, True
            fresh = next(
                key for number in itertools.count() if (key := f"{prefixes[-1]}{number}") not in self._known
            )
            self._known.add(fresh)
            return fresh, False

    def note_overflow(self, key: str) -> None:
        with self._claimed:
            self.overflowed[key] = self._taken[_kind_of(key)] - 1


def _kind_of(key: str) -> str:
    return key.partition(".")[0]
