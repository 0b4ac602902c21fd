"""Runs the recipe's rewards on a group of episodes, and adds them up."""

import copy
import logging
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from pydantic import PositiveInt

from strop.episodes.episode import Episode
from strop.errors import InputError, RewardError, shorten
from strop.rewards.exact_match import exact_match
from strop.rewards.math import math as math_reward
from strop.workers.code import find, is_async
from strop.workers.host import Job
from strop.workers.pool import CodeSettings, Pool
from strop.workers.tasks import together

log = logging.getLogger(__name__)

BUILT_IN: dict[str, Callable[..., Any]] = {"math": math_reward, "exact_match": exact_match}
"""These take a reply and its gold value, so they cannot read the prompt or a tool's output."""


class RewardSettings(CodeSettings):
    weight: float = 1.0
    per: Literal["episode", "group"] = "episode"
    max_concurrent: PositiveInt = 8
    timeout_score: float = 0.0


@dataclass(frozen=True)
class Verdict:
    score: float
    parts: dict[str, float] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)
    turn_scores: tuple[float, ...] | None = None
    """Their sum is part of the score."""


def _verdict(value: Any) -> Verdict:
    named = dict(value) if isinstance(value, dict) else {"score": value}
    if "score" not in named:
        raise ValueError(f'it returned a dict without "score": {shorten(repr(value))}')
    given = named.pop("turn_scores", None)
    if given is not None and (isinstance(given, dict | str) or not hasattr(given, "__iter__")):
        raise ValueError(f'it returned {shorten(repr(given))} as "turn_scores", which is not a list')
    turns = None if given is None else tuple(_finite("turn_scores", each) for each in given)
    notes = {str(key): shorten(text, 2000) for key, text in named.items() if isinstance(text, str) and key != "score"}
    parts = {str(key): _finite(key, number) for key, number in named.items() if str(key) not in notes}
    return Verdict(parts.pop("score") + sum(turns or ()), parts, notes, turns)


def _finite(name: str, value: Any) -> float:
    if not hasattr(value, "__float__") or not math.isfinite(value):
        raise ValueError(f"it returned {shorten(repr(value))} as {name!r}, which is not a finite number")
    return float(value)


def _one_verdict(value: Any) -> list[Verdict]:
    return [_verdict(value)]


def _verdicts(values: Any) -> list[Verdict]:
    if isinstance(values, dict | str) or not hasattr(values, "__iter__"):
        raise ValueError(f"a group reward returns a list, and this one returned {shorten(repr(values))}")
    return [_verdict(value) for value in values]


class Reward:
    def __init__(self, settings: RewardSettings, answer_field: str) -> None:
        self.settings, self._answer_field = settings, answer_field
        self.code = find(settings.use, "reward", BUILT_IN)
        self.name = self.code.name
        self.needs_answer = isinstance(settings.use, str) and settings.use in BUILT_IN
        if self.needs_answer and settings.per == "group":
            raise InputError(f"reward: {self.name} grades one episode at a time; remove `per: group`")
        imports = [__name__, *["strop.rewards.symbolic"] * (settings.use == "math")]
        self.pool = Pool(
            self.code,
            settings,
            is_async=is_async(self.code.load()),
            keeps_state=False,
            main_thread=True,
            imports=imports,
        )

    async def judge(self, episodes: list[Episode]) -> list[Verdict]:
        """Verdicts for one episode, or for a whole group. An outage marks the episodes, and its verdicts are void."""
        first = episodes[0]
        if self.needs_answer:
            job = Job(None, (first.reply, first.task[self._answer_field]), finish=_one_verdict)
        elif self.settings.per == "group":
            job = Job(None, ([_own_copy(episode) for episode in episodes],), finish=_verdicts)
        else:
            job = Job(None, (_own_copy(first),), finish=_one_verdict)
        outcome = await self.pool.call(job)
        if outcome.status == "ok" and len(outcome.value) == len(episodes):
            return list(outcome.value)
        if outcome.status == "outage":
            for episode in episodes:
                episode.mark_outage(f"{self.name}: {outcome.cause}")
            return [Verdict(0.0)] * len(episodes)
        if outcome.status in ("timeout", "memory"):
            limit = "timeout_s" if outcome.status == "timeout" else "max_memory_mb"
            score = self.settings.timeout_score
            log.warning("The reward %s ran past its %s. Such episodes score %g.", self.name, limit, score)
            return [Verdict(score, notes={"timeout": f"{self.name} ran past its {limit}"})] * len(episodes)
        problem = outcome.traceback or outcome.cause or f"{len(outcome.value)} scores for {len(episodes)} episodes"
        raise RewardError(
            f"The reward {self.name} failed on {first.origin}:\n{problem}\n"
            f"Row: {shorten(repr(first.task), 500)}\nReply: {shorten(repr(first.reply), 500)}"
        )


def _own_copy(episode: Episode) -> Episode:
    """A reward in our own process must no more be able to change the record than one in a worker."""
    return replace(copy.deepcopy(replace(episode, segments=[])), segments=list(episode.segments))


class Grader:
    def __init__(self, settings: Sequence[RewardSettings], answer_field: str) -> None:
        self.rewards = [Reward(each, answer_field) for each in settings]
        names = [reward.name for reward in self.rewards]
        for index, reward in enumerate(self.rewards):
            if names.count(reward.name) > 1:
                reward.name += f"_{names[: index + 1].count(reward.name)}"

    async def grade_episode(self, episode: Episode) -> None:
        if episode.stop_reason != "outage":
            episode.reward = sum(episode.reward_parts.values(), 0.0)  # what its tools gave
            await self._grade([episode], "episode")

    async def grade_group(self, group: Sequence[Episode]) -> None:
        if alive := [episode for episode in group if episode.stop_reason != "outage"]:
            await self._grade(alive, "group")

    async def _grade(self, episodes: list[Episode], per: str) -> None:
        rewards = [reward for reward in self.rewards if reward.settings.per == per]
        for reward, verdicts in zip(rewards, await together(each.judge(episodes) for each in rewards), strict=True):
            for episode, verdict in zip(episodes, verdicts, strict=True):
                if episode.reward is not None:
                    self._add(episode, reward, verdict)

    def _add(self, episode: Episode, reward: Reward, verdict: Verdict) -> None:
        episode.reward = (episode.reward or 0.0) + reward.settings.weight * verdict.score
        if (scores := verdict.turn_scores) is not None and len(scores) != len(episode.turns):
            raise RewardError(
                f'The reward {reward.name} gave {len(scores)} "turn_scores" for the {len(episode.turns)} turns '
                f"of an episode on {episode.origin}."
            )
        for turn, score in enumerate(scores or ()):
            episode.reward_turn(turn, reward.settings.weight * score)
        several = len(self.rewards) > 1
        prefix = f"{reward.name}/" if several else ""
        if several:
            episode.reward_parts[reward.name] = verdict.score
        episode.reward_parts |= {prefix + name: value for name, value in verdict.parts.items()}
        episode.notes |= {name if name == "timeout" else prefix + name: text for name, text in verdict.notes.items()}
