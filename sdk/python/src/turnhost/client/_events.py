"""A run's events, read from its cursor across broken connections."""

from collections.abc import AsyncGenerator, AsyncIterator

from ._connection import Connection, Request
from ._error import TurnhostError
from ._model import Event
from .api import Run

# The server sends a comment after 15 s of silence.
SILENCE_SECONDS_MAX = 45


async def follow(connection: Connection, run: str, after: int) -> AsyncGenerator[Event, None]:
    """The events whose `seq` is above `after`, until the run is parked or over."""
    retries = connection.retries()
    has_stopped = False
    while True:
        request = Request("stream_events", {"run": run, "after": after}, timeout=SILENCE_SECONDS_MAX)
        last = None
        try:
            async with connection.open(request) as response:
                async for line in _lines(connection.runtime.chunks(response)):
                    retries = connection.retries()
                    if line.startswith(b"data:"):
                        last = Event.model_validate_json(line.removeprefix(b"data:"))
                        after = last.seq or after
                        yield last
        except TurnhostError as error:
            await retries.wait(error, request)
            continue
        if has_stopped or (last and last.type == "run.stopped"):
            return
        # Nothing was new, or the server is closing. A run that has stopped since then needs one more read.
        status = (await connection.fetch(Run, Request("show_run", {"run": run}))).status
        has_stopped = status not in ("queued", "running")


async def _lines(chunks: AsyncIterator[bytes]) -> AsyncIterator[bytes]:
    """Splits only at line feeds: JSON may hold other characters that Python takes for line breaks."""
    unfinished = bytearray()
    async for chunk in chunks:
        *ends, rest = chunk.split(b"\n")
        for end in ends:
            yield bytes(unfinished + end)
            unfinished.clear()
        unfinished += rest
