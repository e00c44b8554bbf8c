"""Keeps what the user says during a run in the model's requests, of which a framework knows nothing."""

from __future__ import annotations

import itertools
import threading
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from ._messages import Assistant, Message, ToolResult, User

_KEY_PREFIX = "input."


def landmark(messages: Sequence[Message], position: int) -> list[str]:
    """Tells a position in a conversation by the two messages before it.

    Calls' ids are the same when a loop runs again, while the results of its own tools may not be.
    """

    def name(message: Message) -> str:
        if isinstance(message, ToolResult):
            return message.call
        return message.calls[0].id if isinstance(message, Assistant) and message.calls else message.text

    return [name(message) for message in messages[max(position - 2, 0) : position]]


@dataclass(frozen=True)
class _Insertion:
    messages: list[Message]
    earlier_calls: frozenset[str]
    """The calls that the model had made when it came."""
    places: list[tuple[int, list[str]]] = field(default_factory=list)
    """Its position in each conversation that has had it, with the landmark there."""

    def position_in(self, conversation: Sequence[Message]) -> int:
        """Where it came. If that has been summarised away, it follows the conversation's first words."""
        end = len(conversation)
        for first, mark in self.places:
            for position in itertools.chain(range(min(first, end), 0, -1), range(first, end + 1)):
                following = conversation[position : position + 1]
                splits_results = any(isinstance(message, ToolResult) for message in following)
                if landmark(conversation, position) == mark and not splits_results:
                    return position
        calls = [call.id for it in conversation if isinstance(it, Assistant) for call in it.calls]
        # It is new, or a sub-agent took it while this conversation waited.
        if not self.places or calls and calls[-1] in self.earlier_calls:
            self.places.append((end, landmark(conversation, end)))
            return end
        return next((index for index, it in enumerate(conversation) if not isinstance(it, User)), end)


class Steering:
    """Numbers each chance to take input, so a loop that runs again gets the same at the same point."""

    def __init__(self, stored_keys: Iterable[str], receive: Callable[[str], list[Message]]) -> None:
        numbers = (key.removeprefix(_KEY_PREFIX) for key in stored_keys if key.startswith(_KEY_PREFIX))
        self._stored = [int(number) for number in numbers]
        self._receive = receive
        self._chance = 0
        self._insertions: list[_Insertion] = []
        self._lock = threading.RLock()

    def take(self, *, is_new: bool) -> list[Message]:
        """The input for this point. Unread input waits while the loop repeats what the host has stored."""
        with self._lock:
            self._chance += 1
            due = [number for number in self._stored if number <= self._chance]
            if is_new and not due:
                due = self._stored or [self._chance]
            self._stored = [number for number in self._stored if number not in due]
            return [message for number in due for message in self._receive(f"{_KEY_PREFIX}{number}")]

    def add_to(self, conversation: Sequence[Message], calls: Iterable[str], *, is_new: bool) -> list[Message]:
        """The conversation with all input so far, each where it first came. `calls` are all ids so far."""
        with self._lock:
            if arrived := self.take(is_new=is_new):
                self._insertions.append(_Insertion(arrived, frozenset(calls)))
            placed = [(insertion.position_in(conversation), insertion) for insertion in self._insertions]
        messages = list(conversation)
        placed.sort(key=lambda pair: pair[0])
        for position, insertion in reversed(placed):
            messages[position:position] = insertion.messages
        return messages
