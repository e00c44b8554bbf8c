"""A LangChain agent on LangGraph, which keeps a list of tasks and summarises its own history."""

from typing import Any

from langchain.agents import create_agent
from langchain.agents.middleware import AgentMiddleware, SummarizationMiddleware, TodoListMiddleware
from langchain_openai import ChatOpenAI

from turnhost.worker import langgraph

model = ChatOpenAI(model="gpt-5")
middleware: list[AgentMiddleware[Any, Any]] = [
    TodoListMiddleware(),
    # A real agent would wait much longer.
    SummarizationMiddleware(model, trigger=("messages", 6), keep=("messages", 2)),
]
graph = create_agent(model, system_prompt="Plan the work, and then do it.", middleware=middleware)

langgraph.run(graph)  # It was: graph.invoke({"messages": [prompt]})
