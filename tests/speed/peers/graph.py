import os

from file_tools import read, write
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.prebuilt import create_react_agent

model = ChatOpenAI(model="mock", base_url=os.environ["MODEL_URL"], api_key="none", streaming=True)
with SqliteSaver.from_conn_string(os.environ["STORE_DIR"] + "/store.db") as saver:
    agent = create_react_agent(model, [write, read], prompt="Do the task.", checkpointer=saver)
    config = {"configurable": {"thread_id": "one"}, "recursion_limit": 10_000}
    agent.invoke({"messages": [("user", "Go")]}, config, durability="sync")
