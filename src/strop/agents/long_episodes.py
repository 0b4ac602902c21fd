"""Context management for long episodes: two ways to shorten a history that has more than `max_tokens` tokens.

A shortened history is a fork of the same episode, so every turn is still trained in the context that it had.
"""

from strop.agents.policy import Policy
from strop.episodes.episode import Message
from strop.episodes.messages import joined, parts_of, text_part

_NOTES_REQUEST = {
    "role": "user",
    "content": "This conversation is about to be cleared, and you will see only the task and your notes. "
    "Write those notes now: what you have found, what you have done, and what is left. Do not call a tool.",
}
_NOTES_HEADING = "\n\nYour notes on the work so far:\n"


async def sliding_window(policy: Policy, messages: list[Message], max_tokens: int) -> list[Message]:
    """Keep the prompt and the latest turns. It frees half of the room at once, since each slide costs a new branch."""
    return _latest_that_fit(policy, messages, (policy.tokens(policy.prompt) + max_tokens) // 2)


async def summary(policy: Policy, messages: list[Message], max_tokens: int) -> list[Message]:
    """Replace the history with notes that the policy writes, in a turn that is trained like any other."""
    if policy.turns_left < 2:  # the notes would be its last turn, and be graded as its answer
        return await sliding_window(policy, messages, max_tokens)
    history, unanswered = messages, None
    if messages[-1]["role"] == "user":  # what a simulated user has just said is still to be answered
        history, unanswered = messages[:-1], messages[-1]
    room = policy.limits.max_context_tokens - policy.limits.params.max_tokens
    notes = await policy.chat(_latest_that_fit(policy, [*history, _NOTES_REQUEST], room))
    if not notes["content"].strip():  # its reasoning used up the turn
        return await sliding_window(policy, messages, max_tokens)
    *preamble, task = policy.prompt
    parts = [*parts_of(task["content"]), text_part(_NOTES_HEADING + notes["content"])]
    if unanswered:
        parts += [text_part("\n\n"), *parts_of(unanswered["content"])]
    return [*preamble, task | {"content": joined(parts)}]


def _latest_that_fit(policy: Policy, messages: list[Message], max_tokens: int) -> list[Message]:
    """Return the prompt and as many of the last turns as fit, but at least one. A call always keeps its result."""
    prompt = messages[: len(policy.prompt)]
    starts = [index for index in range(len(prompt), len(messages)) if messages[index]["role"] == "assistant"]
    for start in starts:
        window = prompt + messages[start:]
        if policy.tokens(window) <= max_tokens:
            return window
    return prompt + messages[starts[-1] :]
