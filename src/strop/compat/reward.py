"""The reward `verl`: a `compute_score` function, or verl's own rule for the row's `data_source`."""

import copy
import json
import logging
import math
import re
from dataclasses import dataclass
from functools import cached_property
from itertools import dropwhile
from typing import Any, ClassVar

from pydantic import Field

from strop.compat import code_score, scores
from strop.compat.loading import module_of, source_of
from strop.compat.rows import extra_fields, extra_info
from strop.data.values import required
from strop.episodes.episode import Episode, Segment
from strop.errors import InputError, did_you_mean
from strop.rewards.reward import Context, Reward, RewardSettings
from strop.rewards.verdict import Verdict
from strop.settings import Code
from strop.workers.code import SourceFile, UserCode, is_async

log = logging.getLogger(__name__)


class VerlRewardSettings(RewardSettings):
    function: Code | None = None
    kwargs: dict[str, Any] = Field(default_factory=dict)
    source_field: str = "data_source"


@dataclass(frozen=True)
class _Call:
    """It travels to a worker as text, and loads there."""

    file: SourceFile | None
    name: str

    @property
    def function(self) -> Any:
        if not self.file:
            return scores.by_data_source
        module = module_of(self.file.path, self.file.text)
        if not callable(found := getattr(module, self.name, None)):
            raise InputError(f"reward: {self.file.path} has no {self.name!r}. {did_you_mean(self.name, vars(module))}")
        return found

    def __call__(self, arguments: dict[str, Any]) -> Any:
        return _as_ours(self.function(**arguments))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """So that its imports do not count as the time of a call."""
        vars(self).update(state)
        assert self.function


class _AsyncCall(_Call):
    async def __call__(self, arguments: dict[str, Any]) -> Any:
        return _as_ours(await self.function(**arguments))


def _as_ours(result: Any) -> Any:
    """verl only logs what is beside the score, so that may be anything."""
    if not isinstance(result, dict):
        return result

    def is_number(value: Any) -> bool:
        return hasattr(value, "__float__") and not getattr(value, "ndim", 0) and math.isfinite(value)

    renamed = {"verl_turn_scores" if key == "turn_scores" else key: each for key, each in result.items()}
    return {key: each if key == "score" or is_number(each) else str(each) for key, each in renamed.items()}


class VerlReward(Reward):
    judges_answers: ClassVar[bool] = False  # its gold answers have no form that we could try

    def __init__(self, settings: VerlRewardSettings, context: Context) -> None:
        if settings.per == "group":
            raise InputError("reward: verl grades one episode at a time; remove `per: group`")
        if settings.function and not re.search(r"\.py(:\w+)?$", str(settings.function)):
            raise InputError("reward.function is written file.py, or file.py:name")
        path, name = _split(settings.function)
        self._own, self._call = settings, _Call(SourceFile(path, source_of(path)) if path else None, name)
        call = _AsyncCall(self._call.file, name) if is_async(self._call.function) else self._call
        log.warning("As in verl, this reward reads tools' output too, so the policy can pass by having a tool print.")
        super().__init__(settings, context, UserCode(name, call), [__name__])

    def check_row(self, row: dict[str, Any]) -> None:
        extra_info(row)
        if self._is_code(about := self._about(row)):
            self._code_score.check(about["ground_truth"])
        elif not self._call.file:
            scores.rule_for(about["data_source"])

    async def judge(self, episodes: list[Episode]) -> list[Verdict]:
        if self._is_code(about := self._about(episodes[0].task)):
            return [await self._code_score.verdict(episodes[0], about["ground_truth"])]
        return await super().judge(episodes)

    def _is_code(self, about: dict[str, Any]) -> bool:
        return not self._call.file and about["data_source"] in code_score.SOURCES

    @cached_property
    def _code_score(self) -> code_score.CodeScore:
        """Only now, since other rows need no sandbox."""
        return code_score.CodeScore(self.context)

    def identity(self) -> dict[str, Any]:
        code = self._call.file and UserCode(self.name, self._call.file).fingerprint()
        return {"use": "verl", "function": code, "kwargs": json.dumps(self._own.kwargs), "weight": self.settings.weight}

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        path = episode.path(len(episode.segments) - 1 if episode.segments else None)
        response: list[Segment] = list(dropwhile(lambda each: not each.is_turn, path))
        told = extra_fields(episode) | {"num_turns": 2 * len(episode.turns), "rollout_reward_scores": {}}
        text = self._special.sub("", "".join(each.text for each in response))
        extra = extra_info(episode.task) | told
        return (
            copy.deepcopy(self._about(episode.task) | {"solution_str": text, "extra_info": extra} | self._own.kwargs),
        )

    def _about(self, row: dict[str, Any]) -> dict[str, Any]:
        source = required(row, self._own.source_field, "reward.source_field")
        if not isinstance(model := row.get("reward_model"), dict):
            return {"data_source": source, "ground_truth": self.context.gold(row)}
        return {"data_source": source, "ground_truth": model.get("ground_truth")}

    @cached_property
    def _special(self) -> re.Pattern[str]:
        return re.compile("|".join(map(re.escape, sorted(self.context.special_tokens(), key=len)[::-1])) or "(?!)")


def _split(function: Any) -> tuple[str, str]:
    if not function:
        return "", "verl"
    path, _, name = f"{function}:compute_score".partition(".py:")
    return f"{path}.py", name.partition(":")[0]


ENTRY = VerlRewardSettings, VerlReward
