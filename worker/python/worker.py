"""A complete, content-blind turnhost worker. It speaks docs/wire.md on stdin and stdout."""

from __future__ import annotations

import json
import struct
import sys
from typing import Any, NoReturn

HEADER = struct.Struct(">IBB")  # The payload's length, the wire's version, the codec.
SCHEMA = "example-python/1"


def send(kind: str, **fields: object) -> None:
    payload = json.dumps({kind: fields}).encode()
    sys.stdout.buffer.write(HEADER.pack(len(payload), 2, 0) + payload)
    sys.stdout.buffer.flush()


def receive() -> Any:
    length, _, _ = HEADER.unpack(sys.stdin.buffer.read(HEADER.size))
    return json.loads(sys.stdin.buffer.read(length))


def finish(claim: str, reason: str | None = None) -> NoReturn:
    send("finish", claim=claim, reason=reason)
    sys.exit()


def ask(kind: str, **fields: object) -> Any:
    """Returns the answer, or None if the context does not fit the model's window."""
    send(kind, id=1, **fields)
    # `input` needs no handling: the host starts a worker again if it finishes with input unread.
    while "reply" not in (frame := receive()):
        if "cancel" in frame:
            finish("cancelled")
    answer = frame["reply"]["answer"]
    if kind in answer:
        return answer[kind]
    code = answer["refused"]["code"]
    if code in ("parked", "failed"):
        finish(code)
    if (kind, code) != ("model", "context_overflow"):
        finish("failed", answer["refused"]["message"])
    return None


def handles(messages: list[Any]) -> list[Any]:
    return [{"reference": message["reference"], "role": message["role"]} for message in messages]


def compact(context: list[Any], keep_tail: bool) -> None:
    allowance = sum(message["tokens"] for message in context) // 4 if keep_tail else 0
    replaced = len(context)
    for index in range(len(context) - 1, 0, -1):
        allowance -= context[index]["tokens"]
        if allowance >= 0 and context[index]["role"] != "tool":
            replaced = index
    context[:replaced] = [ask("compact", messages=handles(context[:replaced]))["summary"]]


def main() -> NoReturn:
    send("hello", name="python", version="1", checkpoint_schema=SCHEMA, features=[])
    start = receive().get("start") or finish("cancelled")
    context, calls, unread = start["context"], start["open_calls"], start["unread"]
    squeezed = start["checkpoint"] == "01"  # Whether it has compacted since the model last replied.
    while len(context) < start["context_total"]:
        context += ask("history", scope="context", **{"from": len(context)})["messages"]
    sent = len(context)
    while calls or unread or context[-1]["role"] != "assistant":
        if calls:
            settled = ask("tools", calls=calls)
            if settled["waiting"]:
                finish("parked")
            context += settled["results"]
        answer = ask("model", keep=sent, append=handles(context[sent:]))
        if answer:
            context += [*answer["delivered"], answer["message"]]
            sent, unread = len(context) - 1, 0
            calls = [call["call"] for call in answer["message"]["calls"]]
        else:
            compact(context, keep_tail=not squeezed)
            sent, calls = len(context), []
        if squeezed != (answer is None):
            squeezed = not squeezed
            send("checkpoint", schema=SCHEMA, payload="01" if squeezed else "00")
    finish("completed")


if __name__ == "__main__":
    main()
