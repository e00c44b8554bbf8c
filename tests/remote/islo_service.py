"""A stand-in for Islo on port 8000. A token expires after ten requests, long before its stated time."""

import contextlib
import json
import subprocess
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import hosted
from stand_in import has_fault, log, output_of, raise_loopback, serve_until_stdin_ends

uses_left = {}


def describe(sandbox):
    return {"id": sandbox.id, "name": sandbox.name, "status": sandbox.look(), "image": "", "created_at": ""}


class Service(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        # A driver may be killed at any moment.
        with contextlib.suppress(ConnectionError):
            super().handle()

    def answer(self, status, body, **headers):
        content = json.dumps(body).encode()
        self.send_response(status)
        for name, value in {
            "content_type": "application/json",
            "content_length": len(content),
            **headers,
        }.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(content)

    def refuse(self, status, code, message, **headers):
        self.answer(status, {"code": code, "message": message}, **headers)

    def serve(self):
        url = urlsplit(self.path)
        query, body = dict(parse_qsl(url.query)), self.rfile.read(int(self.headers.get("content-length", 0)))
        if hosted.is_rate_limited(f"{self.command} {url.path}"):
            return self.refuse(429, "RATE_LIMITED", "too many requests", retry_after=0)
        if url.path == "/auth/token":
            if json.loads(body)["access_key"] != hosted.KEY or has_fault("revoked"):
                return self.refuse(401, "AUTH_REQUIRED", "no such key")
            uses_left[token := f"Bearer {uuid.uuid4()}"] = 10
            return self.answer(200, {"session_token": token.split()[1], "cookie_max_age": 600})
        token = self.headers["authorization"]
        if uses_left.get(token, 0) <= 0:
            log("an expired token")
            return self.refuse(401, "AUTH_REQUIRED", "the token has expired")
        uses_left[token] -= 1

        _, name, action = (url.path[1:].split("/", 2) + ["", ""])[:3]
        sandbox = hosted.find(name)
        if (self.command, name) == ("GET", ""):
            matching = [it for it in hosted.sandboxes if it.name.startswith(query["name_prefix"])]
            items, end = hosted.page(matching, start := int(query.get("cursor", 0)))
            position = {"offset": start, "limit": hosted.PAGE_SIZE, "total": len(matching)}
            self.answer(
                200, {"items": list(map(describe, items)), "next_cursor": end and str(end), **position}
            )
        elif not name:
            request = json.loads(body)
            self.answer(201, describe(hosted.create(request["name"], request)))
        elif sandbox is None:
            self.refuse(404, "SANDBOX_NOT_FOUND", "no such sandbox")
        elif self.command == "GET":
            self.answer(200, describe(sandbox))
        elif self.command == "DELETE" and has_fault("no-delete"):
            self.refuse(403, "ACCESS_DENIED", "the sandbox is locked")
        elif self.command == "DELETE":
            sandbox.state = "deleting"
            self.answer(200, None)
        elif action == "files":
            self.upload(sandbox.place.root / query["path"].lstrip("/"), body)
        else:
            assert action == "exec/stream"
            log(f"command {body}")
            self.stream(sandbox.place, json.loads(body)["command"])

    do_GET = do_POST = do_DELETE = serve

    def upload(self, path, body):
        content = body.partition(b"\r\n\r\n")[2].rpartition(b"\r\n--" + self.headers.get_boundary().encode())[
            0
        ]
        try:
            with path.open("wb", buffering=0) as file:
                for offset in range(0, len(content), 100_000):
                    file.write(content[offset : offset + 100_000])
        except FileNotFoundError:
            return self.refuse(404, "FILE_NOT_FOUND", "no such folder")
        self.answer(200, {"status": "ok"})

    def stream(self, place, command):
        process = place.start(command, stdin=subprocess.DEVNULL)
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("connection", "close")
        self.end_headers()
        fault, held = None, []
        for event, data in output_of(process):
            fault = fault or place.take_fault()
            text = str(data) if event == "exit" else data.decode(errors="replace")
            if fault == "no-exit":
                # The command runs on, as it would behind a connection that was lost.
                threading.Thread(target=list, args=[output_of(process)], daemon=True).start()
                return
            if fault == "lose-output":
                fault, text = None, text[1:]
            if fault in ("late-output", "lose-the-end") and event != "exit":
                held.append((event, text))
                continue
            for name, content in [(event, text), *(held if fault == "late-output" else [])]:
                lines = "".join(f"data: {line}\n" for line in content.split("\n"))
                self.wfile.write(f"event: {name}\n{lines}\n".encode())

    def log_message(self, *_):
        pass


raise_loopback()
threading.Thread(target=ThreadingHTTPServer(("127.0.0.1", 8000), Service).serve_forever).start()
serve_until_stdin_ends()
