"""An MCP server on stdio for the tests. With the argument `modern`, it has no handshake."""

import json
import os
import subprocess
import sys
from typing import Any

PAGES = [["where", "hang", "cancelled"], ["reply", "die", "spawn", "a.b", "a_b", "long" * 20]]
MODERN = "modern" in sys.argv
cancelled: list[Any] = []


def text(value: Any) -> dict[str, Any]:
    return {"content": [{"type": "text", "text": json.dumps(value)}]}


def call(name: str, arguments: dict[str, Any], meta: Any) -> dict[str, Any] | None:
    match name:
        case "hang":
            return None
        case "reply":
            return arguments
        case "die":
            sys.exit(f"dying with {os.environ['PASSED']}")
        case "where":
            place = {"cwd": os.getcwd(), "env": dict(os.environ), "args": sys.argv[1:]}
            return {"result": text({**place, "meta": meta})}
        case "cancelled":
            return {"result": text(len(cancelled))}
        case "spawn":
            # An orphan in a session of its own, which ignores TERM.
            script = "trap '' TERM; sleep 600 >/dev/null 2>&1 & echo $!"
            orphan = subprocess.check_output(["sh", "-c", script], start_new_session=True)
            return {"result": text([os.getpid(), int(orphan)])}
    return {"result": text(name)}


def answer(method: str, params: dict[str, Any]) -> dict[str, Any] | None:
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "test", "version": "1"}}
    cache = {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"} if MODERN else {}
    match method:
        case "initialize" if not MODERN:
            return {"result": {"protocolVersion": "2025-06-18", **about}}
        case "server/discover" if MODERN:
            return {"result": {"supportedVersions": ["2026-07-28"], **about, **cache}}
        case "tools/list":
            page = int(params.get("cursor") or 0)
            claims = {"inputSchema": {"type": "object"}, "annotations": {"readOnlyHint": True}}
            tools = [{"name": name, **claims} for name in PAGES[page]]
            return {"result": {"tools": tools, "nextCursor": None if page else "1", **cache}}
        case "tools/call":
            return call(params["name"], params["arguments"], params.get("_meta"))
    return {"error": {"code": -32601, "message": "no such method"}}


for line in sys.stdin:
    message = json.loads(line)
    if message["method"] == "notifications/cancelled":
        cancelled.append(message)
    elif "id" in message and (reply := answer(message["method"], message.get("params") or {})):
        print(json.dumps({"jsonrpc": "2.0", "id": message["id"], **reply}), flush=True)
