import asyncio
import os

import agents
from file_tools import read, write
from openai import AsyncOpenAI


async def main():
    agents.set_tracing_disabled(True)
    client = AsyncOpenAI(base_url=os.environ["MODEL_URL"], api_key="none")
    model = agents.OpenAIChatCompletionsModel("mock", client)
    tools = [agents.function_tool(write), agents.function_tool(read)]
    agent = agents.Agent(name="peer", instructions="Do the task.", model=model, tools=tools)
    session = agents.SQLiteSession("one", os.environ["STORE_DIR"] + "/store.db")
    async for _ in agents.Runner.run_streamed(agent, "Go", session=session, max_turns=10_000).stream_events():
        pass
    session.close()


asyncio.run(main())
