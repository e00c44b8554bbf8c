"""Sees one run to its end: streams its events, answers its approvals, and runs the caller's tools."""

import functools
import logging
import secrets
from collections.abc import Awaitable, Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from enum import Enum, auto

from ._connection import Connection, Request
from ._error import TurnhostError
from ._events import follow
from ._model import Event
from ._tools import Call, Tool, result_text
from .api import Approval, Approvals, CallResult, NewClaim, PendingCall, Run, Verdict

# Returns True to approve. Anything else denies, and text is the reason that the model is told.
Approver = Callable[[Approval], bool | str | Awaitable[bool | str]]
Listener = Callable[[Event], object]

POLL_SECONDS = 0.5
CONFLICT = 409

log = logging.getLogger("turnhost")


class Next(Enum):
    """What a parked run calls for, once this client has done what it can."""

    FOLLOW = auto()
    # Another client has claimed a call. It will give the result, or its claim will expire.
    POLL = auto()
    LEAVE = auto()


@dataclass
class Session:
    connection: Connection
    claim_seconds: float
    tools: list[Tool]
    approve: Approver | None
    on_event: Listener | None
    wait: bool
    _cursor: int = 0

    async def attend(self, run_id: str) -> Run:
        """Gives the run once it is over, or is parked for something that this client cannot give."""
        while True:
            await self._read_events(run_id)
            run = await self.connection.fetch(Run, Request("show_run", {"run": run_id}))
            if run.status in ("queued", "running"):
                continue
            if run.status != "parked":
                if self.on_event:
                    # Another client may have taken it to its end since the stream ended.
                    await self._read_events(run_id)
                return run
            step = await self._answer(run)
            if step is Next.LEAVE and not self.wait:
                return run
            if step is not Next.FOLLOW:
                await self.connection.runtime.sleep(POLL_SECONDS)

    async def _read_events(self, run: str) -> None:
        async with aclosing(follow(self.connection, run, self._cursor)) as events:
            async for event in events:
                self._cursor = event.seq or self._cursor
                if self.on_event:
                    await self.connection.runtime.resolve(self.on_event(event))

    async def _answer(self, run: Run) -> Next:
        if not run.pending:
            # The server resumes such a run by itself.
            return Next.FOLLOW if run.reason in ("approval", "unknown_outcome", "tool_result") else Next.LEAVE
        step = Next.LEAVE
        tools = {tool.name: tool for tool in self.tools}
        for pending in run.pending:
            if pending.kind == "result" and pending.tool in tools:
                # Calls keep the model's order, so none begins while an earlier one is another client's.
                if not await self._run(run, pending, tools[pending.tool]):
                    return Next.POLL
                step = Next.FOLLOW
        # Whether to repeat a call with an unknown outcome is for a person to say, so `approve` is not asked.
        if self.approve and any(pending.kind == "approval" for pending in run.pending):
            listed = await self.connection.fetch(Approvals, Request("list_approvals", {"run": run.run}))
            for approval in listed.approvals:
                if approval.kind == "approval":
                    await self._decide(run, approval, self.approve)
            step = Next.FOLLOW
        return step

    async def _decide(self, run: Run, approval: Approval, approve: Approver) -> None:
        answer = await self.connection.runtime.call(functools.partial(approve, approval))
        verdict = Verdict(decision="approve" if answer is True else "deny", kind="approval")
        if isinstance(answer, str):
            verdict["reason"] = answer
        await self._send(Request("decide_call", {"run": run.run, "call": approval.call}, verdict))

    async def _run(self, run: Run, pending: PendingCall, tool: Tool) -> bool:
        """Runs a call and sends its result, if this client can claim it."""
        target = {"run": run.run, "call": pending.call}
        # The name is new for each attempt, so that no restarted program can take up a used claim.
        body = NewClaim(claim=secrets.token_hex(16), timeout=f"{round(self.claim_seconds * 1000)}ms")
        if await self._send(Request("claim_call", target, body)):
            return False
        interval = self.claim_seconds / 3

        async def renew() -> None:
            with suppress(TurnhostError):
                await self.connection.read_once(Request("claim_call", target, body, timeout=interval))

        with self.connection.runtime.repeating(renew, interval):
            call = Call(pending.call, run.run, run.thread, run.sandbox, run.labels)
            try:
                value = await self.connection.runtime.call(tool.bind(pending.arguments, call))
                result = CallResult(output=result_text(value))
            except Exception as error:
                log.warning("the tool %s failed in run %s", tool.name, run.run, exc_info=True)
                result = CallResult(output=result_text(f"{type(error).__name__}: {error}"), error=True)
            if conflict := await self._send(Request("complete_call", target, result)):
                log.warning("the tool %s ran, and its result came too late: %s", tool.name, conflict.message)
        return True

    async def _send(self, request: Request) -> TurnhostError | None:
        """Gives the conflict, if someone else came first or the run is over."""
        try:
            await self.connection.read(request)
        except TurnhostError as error:
            if error.status != CONFLICT:
                raise
            return error
        return None
