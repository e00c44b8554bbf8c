"""Drives the agent that its arguments name with the official ACP client, and prints what happened as JSON.

It allows every call, lets one turn finish, cancels the next while a tool runs, and loads the session anew.
"""

import asyncio
import json
import os
import sys
from typing import Any

from acp import PROTOCOL_VERSION, spawn_agent_process
from acp.schema import AllowedOutcome, RequestPermissionResponse, TextContentBlock


class Editor:
    def __init__(self) -> None:
        self.asked: list[str] = []
        self.text = ""
        self.tool_runs = asyncio.Event()

    async def request_permission(
        self, options: list[Any], tool_call: Any, **_: Any
    ) -> RequestPermissionResponse:
        self.asked.append(tool_call.title)
        once = next(option for option in options if option.kind == "allow_once")
        return RequestPermissionResponse(outcome=AllowedOutcome(outcome="selected", option_id=once.option_id))

    async def session_update(self, update: Any, **_: Any) -> None:
        if update.session_update.endswith("_message_chunk"):
            self.text += update.content.text
        elif update.session_update == "tool_call_update" and update.status == "in_progress":
            self.tool_runs.set()


def start(editor: Any) -> Any:
    return spawn_agent_process(editor, *sys.argv[1:], env=dict(os.environ), transport_kwargs={"stderr": None})


async def main() -> None:
    editor, later = Editor(), Editor()
    async with start(editor) as (agent, _):
        await agent.initialize(protocol_version=PROTOCOL_VERSION)
        session = (await agent.new_session(cwd=os.getcwd(), mcp_servers=[])).session_id
        first = await agent.prompt(session_id=session, prompt=[TextContentBlock(text="First.")])
        editor.tool_runs.clear()
        second = asyncio.create_task(
            agent.prompt(session_id=session, prompt=[TextContentBlock(text="Second.")])
        )
        await editor.tool_runs.wait()
        await agent.cancel(session_id=session)
        stops = [first.stop_reason, (await second).stop_reason]
    async with start(later) as (agent, _):
        await agent.initialize(protocol_version=PROTOCOL_VERSION)
        await agent.load_session(session_id=session, cwd=os.getcwd(), mcp_servers=[])
    print(json.dumps({"stops": stops, "asked": editor.asked, "replayed": later.text}))


asyncio.run(main())
