"""The state of a stand-in for a hosted service, which is harsh at all times.

It has other people's sandboxes, lists two to a page, limits the rate, and is slow to start and to delete.
"""

import itertools
import json
import threading
import uuid

from stand_in import Place, hold_while, log

KEY = "0123456789abcdef0123456789abcdef01234567"
PAGE_SIZE = 2
OTHERS = ["notebook", *(f"turnhost-{n:016}-00000000-0000-4000-8000-000000000000" for n in range(3))]


class Sandbox:
    def __init__(self, name, place=None, tags=("turnhost",)):
        self.id, self.name, self.place, self.tags = str(uuid.uuid4()), name, place, tags
        self.state = "running" if place is None else "starting"

    def look(self):
        """Gives its state, which moves on with each look."""
        with lock:
            state = self.state
            if state == "starting":
                self.state = "running"
            elif state == "deleting":
                self.state = "deleted"
                self.place.remove()
            elif state == "running" and self.place and self.place.holder.poll() is not None:
                self.place.remove()
                state = self.state = "deleted"
            return state


lock = threading.RLock()
sandboxes = [Sandbox(name) for name in OTHERS]
requests = itertools.count(1)


def is_rate_limited(request):
    is_limited = next(requests) % 11 == 0
    log(f"rate limit: {request}" if is_limited else request)
    return is_limited


def find(key):
    return next((it for it in sandboxes if key in (it.id, it.name) and it.state != "deleted"), None)


def create(name, request, tags=()):
    hold_while("slow-create")
    # A command that makes /tmp/end ends the sandbox, as its longest life would.
    first = ["sh", "-c", "until test -e /tmp/end; do sleep 0.5; done"]
    with lock:
        sandboxes.append(Sandbox(name, Place(name, first, {"HOME": "/root"}, ["/root", "/var/tmp"]), tags))
        log(f"created {json.dumps(request)}")
        return sandboxes[-1]


def page(matching, start):
    """One page, and where the next starts."""
    if start:
        log("a later page")
    end = start + PAGE_SIZE
    return matching[start:end], end if end < len(matching) else None
