"""The kit for agent loops that run as turnhost workers. It needs only the standard library.

    from turnhost.worker import connect

    host = connect()
    history = []

    def loop(messages):
        history.extend(messages)
        while True:
            reply = host.generate(history, system="Be brief.", tools=host.tools)
            history.extend([reply, *map(host.run, reply.calls)])
            if not reply.calls:
                return reply.text

    host.serve(loop)

The modules `openai_agents`, `langgraph`, `pydantic_ai` and `mini_swe_agent` do this for a framework's own
object.
"""

from ._connection import Connection, ContextOverflow, Refused
from ._host import Host, connect
from ._messages import (
    Assistant,
    Call,
    Image,
    Message,
    OutputSchema,
    Reply,
    Settings,
    Tool,
    ToolResult,
    Usage,
    User,
)

__all__ = [
    "Assistant",
    "Call",
    "Connection",
    "ContextOverflow",
    "Host",
    "Image",
    "Message",
    "OutputSchema",
    "Refused",
    "Reply",
    "Settings",
    "Tool",
    "ToolResult",
    "Usage",
    "User",
    "connect",
]
