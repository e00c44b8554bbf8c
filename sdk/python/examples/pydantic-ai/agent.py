"""A Pydantic AI agent that ends with a typed report, and has a tool of its own."""

from pydantic import BaseModel
from pydantic_ai import Agent

from turnhost.worker import pydantic_ai


class Report(BaseModel):
    summary: str
    files_changed: int


agent = Agent(system_prompt="Do the task in the workspace, and then report.", output_type=Report)


@agent.tool_plain
def owner(path: str) -> str:
    """Says which team owns a file."""
    return "docs" if path.endswith(".md") else "platform"


pydantic_ai.run(agent)  # It was: agent.run_sync(prompt, model="openai:gpt-5")
