"""The built-in agent."""

from typing import Any

from strop.agents.policy import Policy


async def tool_loop(task: dict[str, Any], policy: Policy) -> None:
    messages = list(policy.prompt)
    while True:
        messages.append(await policy.chat(messages))
        if not (results := await policy.run_tools(messages[-1])):
            return
        messages += results
