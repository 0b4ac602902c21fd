"""The best episodes of a run, as rows for supervised training."""

import json
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from strop.episodes.episode import Episode, Message
from strop.errors import InputError
from strop.runs.episodes import load_episodes

log = logging.getLogger(__name__)


def best_rows(
    run: Path, min_reward: float | None, max_per_task: int, messages_field: str
) -> Iterator[tuple[str, dict[str, Any]]]:
    """Only episodes that ended by themselves, with no malformed call. Among equals, the later ones."""
    by_task: dict[str, list[Episode]] = {}
    for episode in filter(_is_sound, load_episodes(run)):
        episode.messages, episode.segments = _weighted(episode), []
        kept = by_task.setdefault(json.dumps(episode.task, sort_keys=True), [])
        others = [each for each in kept if each.messages != episode.messages]
        kept[:] = sorted([episode, *others], key=lambda each: -(each.reward or 0.0))[:max_per_task]
    episodes = [episode for kept in by_task.values() for episode in kept]
    highest = max((each.reward or 0.0 for each in episodes), default=None)
    if highest is None:
        raise InputError(f"data: {run} has no finished episode")
    if min_reward is None and highest <= 0:
        raise InputError(f"data: no episode of {run} has a reward above 0. To imitate them anyway, set `min_reward`.")
    if (min_reward := highest if min_reward is None else min_reward) > highest:
        raise InputError(
            f"data: {run} has no finished episode with a reward of {min_reward:g}. Its best has {highest:g}"
        )
    best = [each for each in episodes if (each.reward or 0.0) >= min_reward]
    log.info("%s has %d episodes to imitate, with a reward of at least %g.", run.name, len(best), min_reward)
    for episode in best:
        yield f"{run.name} step {episode.step}, {episode.origin}", episode.task | {messages_field: episode.messages}


def _is_sound(episode: Episode) -> bool:
    is_whole = episode.stop_reason in ("finished", "tool_ended") and episode.reward is not None
    return (
        is_whole
        and "agent_error" not in episode.notes
        and not any(call.status == "malformed" for call in episode.calls)
    )


def _weighted(episode: Episode) -> list[Message]:
    """Assistant messages that the policy did not write, such as a prompt's examples, get a weight of 0."""
    answers = [index for index, message in enumerate(episode.messages) if message["role"] == "assistant"]
    own = [
        index
        for index in answers[-len(episode.turns) :]
        if any(episode.messages[index]["content"].partition("\n")[0].strip() in turn.text for turn in episode.turns)
    ]
    return [each | {"weight": 0} if n in answers and n not in own else each for n, each in enumerate(episode.messages)]
