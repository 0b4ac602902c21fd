"""Tries each reward on answers whose worth is known: the gold one, none at all, and the prompt said back."""

import logging
from collections.abc import Sequence
from dataclasses import replace

from strop.chat.codec import Codec
from strop.data.tasks import Task
from strop.episodes.episode import Episode, Segment
from strop.episodes.messages import text_of
from strop.errors import InputError, Outage
from strop.rewards.reward import BuiltIn, Reward
from strop.workers.tasks import together

log = logging.getLogger(__name__)

ROWS = 20


async def probe(reward: Reward, tasks: Sequence[Task], codec: Codec, pass_reward: float) -> None:
    """It is an error if most rows go wrong, and a warning if some do: a question may happen to end in its answer."""
    scores = await together(_scores(reward, task, codec) for task in tasks)
    faults: dict[str, list[str]] = {}
    for task, (gold, *wrong) in zip(tasks, scores, strict=True):
        # A reward of one's own may have any scale, so there a gold answer has only to beat an empty one.
        if gold is not None and (gold < 0.5 if isinstance(reward, BuiltIn) else gold <= wrong[0]):
            faults.setdefault("the gold answer fails", []).append(task.origin)
        passing = 0.5 if isinstance(reward, BuiltIn) else max(pass_reward, gold or 0)
        for name, score in zip(("an empty reply passes", "repeating the prompt passes"), wrong, strict=True):
            if score >= passing:
                faults.setdefault(name, []).append(task.origin)
    golds = sum(gold is not None for gold, *_ in scores)
    for fault, rows in faults.items():
        text = f"With the reward {reward.name}, {fault} on {len(rows)} of {len(tasks)} rows, such as {rows[0]}."
        # One's own may rightly want more than an answer, such as a tool's use, or judge something else altogether.
        is_certain = isinstance(reward, BuiltIn) or (golds and "passes" in fault)
        if is_certain and 2 * len(rows) > len(tasks):
            raise InputError(text)
        log.warning("%s", text)
    if not faults:
        tried = "gold answers pass, and " if golds else "there are no gold answers to try; "
        log.info("The reward %s, on %d rows: %sempty and repeated prompts fail.", reward.name, len(tasks), tried)


async def _scores(reward: Reward, task: Task, codec: Codec) -> tuple[float | None, float, float]:
    examples = [text_of(each) for each in task.prompt[:-1] if each["role"] != "user" and text_of(each)]
    whole = "\n\n".join(map(text_of, task.prompt))
    rights = reward.right_answers(task.row)
    tried = [*rights, *(Episode(task.row, reply=text) for text in dict.fromkeys(["", whole, *examples]))]
    episodes = [_as_played(each, task, codec) for each in tried]
    batches = [episodes] if reward.settings.per == "group" else [[each] for each in episodes]
    scores = [verdict.score for verdicts in await together(map(reward.judge, batches)) for verdict in verdicts]
    if down := [each.notes["outage"] for each in episodes if each.stop_reason == "outage"]:
        raise Outage(f"A trial of a reward ended in an outage: {down[0]}")
    empty, *repeats = scores[len(rights) :]
    return max(scores[: len(rights)], default=None), empty, max(repeats, default=empty)


def _as_played(episode: Episode, task: Task, codec: Codec) -> Episode:
    """A reward of one's own may read any part of an episode."""
    ids = tuple(codec.encode(episode.reply or " "))
    turn = Segment(0, "policy", ids, episode.reply, (0.0,) * len(ids), ((0, len(ids)),))
    messages = [*task.prompt, {"role": "assistant", "content": episode.reply}]
    return replace(episode, messages=messages, segments=[Segment(None, "prompt", (0,)), turn], origin=task.origin)
