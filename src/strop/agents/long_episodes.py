"""Ways to shorten a history. Each is a fork of the one episode, so every turn is trained in the context it had."""

from strop.agents.policy import Policy
from strop.episodes.episode import Message
from strop.episodes.messages import joined, parts_of, text_part

_REQUEST = {
    "role": "user",
    "content": "This conversation is about to be cleared, and you will see only the task and your notes. "
    "Write those notes now: what you have found, what you have done, and what is left. Do not call a tool.",
}
_NOTES = "\n\nYour notes on the work so far:\n"


async def sliding_window(policy: Policy, messages: list[Message], most_tokens: int) -> list[Message]:
    """Frees half of the room at once, since each slide costs a new branch."""
    return _latest(policy, messages, (policy.tokens(policy.prompt) + most_tokens) // 2)


async def summary(policy: Policy, messages: list[Message], most_tokens: int) -> list[Message]:
    """The policy writes the notes, in a turn that is trained like any other."""
    if policy.turns_left < 2:  # notes would be its last word, and be graded as its answer
        return await sliding_window(policy, messages, most_tokens)
    # What a simulated user has just said is still to be answered.
    *past, last = messages
    asked, pending = ([*past, _REQUEST], [last]) if last["role"] == "user" else ([*messages, _REQUEST], [])
    room = policy.rules.max_context_tokens - policy.rules.params.max_tokens
    notes = await policy.chat(_latest(policy, asked, room))
    if not notes["content"].strip():  # its reasoning used up the turn
        return await sliding_window(policy, messages, most_tokens)
    *start, task = policy.prompt
    parts = [*parts_of(task["content"]), text_part(_NOTES + notes["content"])]
    parts += [part for message in pending for part in (text_part("\n\n"), *parts_of(message["content"]))]
    return [*start, task | {"content": joined(parts)}]


def _latest(policy: Policy, messages: list[Message], most_tokens: int) -> list[Message]:
    """The prompt and as many of the last exchanges as fit, but at least one. A call is never parted from its result."""
    first = len(policy.prompt)
    starts = [index for index in range(first, len(messages)) if messages[index]["role"] == "assistant"]
    choices = [messages[:first] + messages[start:] for start in starts]
    return next((each for each in choices if policy.tokens(each) <= most_tokens), choices[-1])
