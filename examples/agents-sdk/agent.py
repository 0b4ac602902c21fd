"""An agent on the OpenAI Agents SDK. All that it knows of strop is a URL and a key."""

import operator
import re

from agents import Agent, OpenAIResponsesModel, RunConfig, Runner, function_tool
from openai import AsyncOpenAI

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


@function_tool
async def calculator(expression: str) -> str:
    """Evaluate arithmetic on two numbers."""
    if not (found := re.fullmatch(r"\s*(\d+)\s*([-+*])\s*(\d+)\s*", expression)):
        raise ValueError("write two whole numbers with +, - or * between them")
    return str(OPERATIONS[found[2]](int(found[1]), int(found[3])))


async def agent(task, policy):
    async with AsyncOpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        solver = Agent(name="Solver", tools=[calculator], model=OpenAIResponsesModel("policy", client))
        await Runner.run(solver, policy.prompt, run_config=RunConfig(tracing_disabled=True))
