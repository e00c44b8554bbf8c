"""A support desk on the OpenAI Agents SDK: a guardrail, a handoff, and an agent as a tool."""

from typing import Any

from agents import Agent, GuardrailFunctionOutput, RunContextWrapper, Runner, input_guardrail
from pydantic import BaseModel

from turnhost.worker import openai_agents


class Verdict(BaseModel):
    is_about_software: bool


screener = Agent(
    name="Screener", instructions="Decide whether the request is about software.", output_type=Verdict
)


@input_guardrail
async def only_software(
    context: RunContextWrapper[None], agent: Agent[None], request: Any
) -> GuardrailFunctionOutput:
    verdict = (await Runner.run(screener, request)).final_output_as(Verdict)
    return GuardrailFunctionOutput(verdict, tripwire_triggered=not verdict.is_about_software)


reviewer = Agent(name="Reviewer", instructions="Name the greatest risk of this plan, in one line.")
engineer = Agent(
    name="Engineer",
    instructions="Have your plan reviewed, and then carry it out in the workspace.",
    tools=[reviewer.as_tool("review", "Reviews a plan.")],
)
triage = Agent(
    name="Triage",
    instructions="Answer questions yourself. Hand all changes to the engineer.",
    handoffs=[engineer],
    input_guardrails=[only_software],
)

openai_agents.run(triage)  # It was: Runner.run_sync(triage, prompt)
