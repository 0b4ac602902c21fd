"""The built-in agents: one loop, which may shorten a history that has grown too long."""

from collections.abc import Awaitable, Callable

from strop.agents.long_episodes import sliding_window, summary
from strop.agents.policy import Policy
from strop.episodes.episode import Message

Shorten = Callable[[Policy, list[Message], int], Awaitable[list[Message]]]

BUILT_IN: dict[str, Shorten | None] = {"tool_loop": None, "summary": summary, "sliding_window": sliding_window}


async def tool_loop(policy: Policy, shorten: Shorten | None, above_tokens: int | None) -> None:
    context = policy.rules.max_context_tokens
    most = above_tokens or max(context - 2 * policy.rules.params.max_tokens, context // 2)
    messages = list(policy.prompt)
    while True:
        messages.append(await policy.chat(messages))
        if not (answers := await policy.run_tools(messages[-1]) or await policy.ask_user(messages)):
            return
        messages += answers
        if shorten and policy.tokens(messages) > most:
            messages = await shorten(policy, messages, most)
