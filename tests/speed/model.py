"""A scripted Chat Completions server on loopback, in a process of its own.

The base URL /WORK/STEPS/DELAY/v1 asks for that many tool steps and then a reply, each after DELAY seconds.
It parses no JSON, so that it costs every runtime the same little time.
"""

import asyncio
import json
import multiprocessing
import socket

TEXT = "0123456789abcde " * 64
WORK = {
    b"files": [("write", {"path": "file.txt", "content": TEXT}), ("read", {"path": "file.txt"})],
    b"write": [("write", {"path": "STEP.txt", "content": "x"})],
    b"shell": [("shell", {"command": "true # STEP"})],
    b"change": [("shell", {"command": "echo STEP $TURNHOST_RUN_ID > package_0/changed"})],
}
WORK[b"mixed"] = WORK[b"shell"] + WORK[b"files"] * 49


def response(delta, finish_reason, tokens):
    head = {"id": "c", "object": "chat.completion.chunk", "created": 1, "model": "mock"}
    usage = {"prompt_tokens": tokens, "completion_tokens": 10, "total_tokens": tokens + 10}
    chunks = [
        {**head, "choices": [{"index": 0, "delta": {"role": "assistant", **delta}, "finish_reason": None}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish_reason}], "usage": usage},
    ]
    body = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n"
    return f"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ncontent-length: {len(body)}\r\n\r\n{body}"


class Connection(asyncio.BufferedProtocol):
    def __init__(self, counts):
        self.counts, self.buffer, self.filled = counts, bytearray(16384), 0

    def connection_made(self, transport):
        self.transport = transport

    def get_buffer(self, _):
        if len(self.buffer) < 2 * self.filled:
            self.buffer = self.buffer + bytes(3 * len(self.buffer))
        return memoryview(self.buffer)[self.filled :]

    def buffer_updated(self, count):
        self.filled += count
        start = self.buffer.find(b"\r\n\r\n", 0, self.filled) + 4
        head = bytes(self.buffer[:start]).lower()
        if start > 3 and self.filled >= start + int(head.split(b"content-length:")[1].split(b"\r")[0]):
            self.answer(head.split(b"/")[1:4], start)
            self.filled = 0

    def answer(self, script, start):
        work, steps, delay = script
        step = self.buffer.count(b'"tool_call_id"', start, self.filled)
        if step < int(steps):
            name, arguments = WORK[work][step % len(WORK[work])]
            function = {"name": name, "arguments": json.dumps(arguments).replace("STEP", str(step))}
            call = {"index": 0, "id": f"call_{step}", "type": "function", "function": function}
            reply = response({"tool_calls": [call]}, "tool_calls", self.filled // 4)
        else:
            # A run counts only if each of its writes and reads carried the whole file.
            carried = {b"files": step, b"mixed": step - 1}.get(work, 0)
            if self.buffer.count(TEXT.strip().encode(), start, self.filled) == carried:
                self.counts[1] += 1
            reply = response({"content": "Done."}, "stop", self.filled // 4)
        self.counts[0] += 1
        if float(delay):
            asyncio.get_running_loop().call_later(float(delay), self.transport.write, reply.encode())
        else:
            self.transport.write(reply.encode())


class Model:
    def __init__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        # With its protocol named, asyncio turns off the delay of small writes.
        self.listener = socket.socket(
            socket.AF_INET, socket.SOCK_STREAM, socket.IPPROTO_TCP, listener.detach()
        )
        self.counts = multiprocessing.RawArray("q", 2)
        self.process = multiprocessing.get_context("fork").Process(target=self.serve, daemon=True)
        self.process.start()

    def serve(self):
        loop = asyncio.new_event_loop()
        loop.run_until_complete(
            loop.create_server(lambda: Connection(self.counts), sock=self.listener, backlog=4096)
        )
        loop.run_forever()

    def url(self, work, steps, delay=0):
        return f"http://127.0.0.1:{self.listener.getsockname()[1]}/{work}/{steps}/{delay}/v1"

    @property
    def requests(self):
        return self.counts[0]

    @property
    def finished(self):
        return self.counts[1]
