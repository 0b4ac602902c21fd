"""Warnings, from a run's metrics, about what people otherwise find out when it is over."""

import logging
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from strop.algorithms.settings import AlgorithmSettings
from strop.runs.folder import Metrics

log = logging.getLogger(__name__)

_STEPS = 3
"""A sign must hold for this many steps, and the run's start is its first so many."""
_COLLAPSED = 0.1
_MORE_MALFORMED = 0.15

Lines = Sequence[Metrics]


@dataclass(frozen=True)
class _Watched:
    algorithm: AlgorithmSettings
    has_tools: bool


def _no_tool_calls(watched: _Watched, lines: Lines) -> str | None:
    first, recent = lines[:_STEPS], lines[-_STEPS:]
    has_tools = watched.has_tools or any(line["tools/calls"] for line in lines)
    if not has_tools or any(line["tools/use_rate"] for line in recent):
        return None
    cure = (
        "The model has stopped using its tools. Does the reward need them?"
        if any(line["tools/use_rate"] for line in first)
        else "See what the model is shown with `strop check`; a worked example in `data.examples` often helps."
    )
    return f"NO TOOL HAS RUN in the last {len(recent)} steps. {cure}"


def _all_tied(watched: _Watched, lines: Lines) -> str | None:
    algorithm, recent = watched.algorithm, lines[-_STEPS:]
    if not algorithm.uses_rewards or not all(
        line["groups/tied"] == line["groups"] if algorithm.compares_samples else not line["reward/std"]
        for line in recent
    ):
        return None
    return (
        f"In the last {len(recent)} steps, all episodes of a task got the same reward, so nothing is being learnt from "
        f"it. With a mean of {_mean(recent, 'reward/mean'):.3g}, the tasks are all too easy or all too hard."
    )


def _entropy_collapse(watched: _Watched, lines: Lines) -> str | None:
    first, recent = lines[:_STEPS], lines[-_STEPS:]
    if (now := _mean(recent, "entropy")) >= _COLLAPSED * (then := _mean(first, "entropy")):
        return None
    if _mean(recent, "reward/mean") > _mean(lines[-2 * _STEPS : -_STEPS], "reward/mean"):
        return None  # it is still learning
    return (
        f"Entropy has fallen from {then:.2g} to {now:.2g}: the model now writes nearly the same every time, and has "
        "stopped exploring. If there is more to learn, lower `train.learning_rate` or set `algorithm.entropy_weight`."
    )


def _more_malformed(watched: _Watched, lines: Lines) -> str | None:
    first, recent = lines[:_STEPS], lines[-_STEPS:]

    def share(lines: Lines) -> float:
        return _mean(lines, "tools/malformed") / max(_mean(lines, "tools/calls"), 1)

    if share(recent) < share(first) + _MORE_MALFORMED:
        return None
    return (
        f"Malformed tool calls have risen from {share(first):.0%} to {share(recent):.0%} of all calls. Either the "
        "reward does not mind them, or training is unstable: look at recent episodes, and lower `train.learning_rate`."
    )


def _mean(lines: Lines, name: str) -> float:
    return statistics.fmean(line.get(name) or 0 for line in lines)


class Health:
    """Each warning is given once."""

    def __init__(self, algorithm: AlgorithmSettings, has_tools: bool, earlier: Lines) -> None:
        self._watched, self._lines = _Watched(algorithm, has_tools), [line for line in earlier if "groups" in line]
        self._signs: list[Callable[[_Watched, Lines], str | None]] = []
        if algorithm.needs.sampling:
            self._signs += _no_tool_calls, _all_tied, _entropy_collapse, _more_malformed

    def watch(self, line: Metrics, last_step: int) -> None:
        self._lines.append(line)
        if len(self._lines) >= min(_STEPS, last_step):
            for sign in list(self._signs):
                if warning := sign(self._watched, self._lines):
                    log.warning("%s", warning)
                    self._signs.remove(sign)
