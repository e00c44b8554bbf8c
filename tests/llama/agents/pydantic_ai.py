"""The plainest agent of Pydantic AI."""

from pydantic_ai import Agent

from turnhost.worker import pydantic_ai

pydantic_ai.run(Agent(system_prompt="Do the task in the workspace."))
