"""The plainest agent of the OpenAI Agents SDK."""

from agents import Agent

from turnhost.worker import openai_agents

openai_agents.run(Agent(name="Engineer", instructions="Do the task in the workspace."))
