"""`strop rescore`: grades stored episodes again. It needs no model, and writes nothing."""

import json
import logging
import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from strop.chat.codec import special_tokens
from strop.config.recipe import Recipe
from strop.episodes.episode import Episode, scored
from strop.errors import InputError, RunError, shorten
from strop.reporting.terminal import Display, printable
from strop.rewards.grader import Grader
from strop.rewards.reward import Context
from strop.runs import episodes
from strop.runs.folder import RunFolder
from strop.runtime import stopping
from strop.shared_services import Services
from strop.workers.tasks import together

log = logging.getLogger(__name__)

_KEYS = ("reward.", "sandbox.", "data.answer_field.", "data.prompt_field.")
_LISTED = 20

Report = dict[str, Any]


def rescore(run: Path, overrides: Sequence[str], of_evaluations: bool, step: int | None) -> Report:
    (folder := RunFolder(run)).info()
    for key in (each.partition("=")[0] for each in overrides):
        if not f"{key}.".startswith(_KEYS):
            raise InputError(f"{key} has no effect on grading. Name the reward, as in reward=reward.py:score.")
    recipe = Recipe.load(run, *overrides)
    split: episodes.Split = "eval" if of_evaluations or folder.is_evaluation else "train"
    if recipe.algorithm.is_supervised and split == "train":
        raise InputError(f"{run} trained on conversations, which have no rewards. For its evaluations, add --eval.")
    if not recipe.reward:
        raise InputError(f"{run} had no reward. Name one, as in reward=reward.py:score.")
    paths = [path for number, path in episodes.files_of(run, split).items() if step in (None, number)]
    if not paths:
        raise InputError(f"{run} has no stored episodes{'' if step is None else f' of step {step}'}.")
    with Display().open() as display:
        if not folder.info()["recipe"]["reward"]:
            log.warning("%s had no reward, so each episode's earlier one counts as 0.", run)
        fields = recipe.data.prompt_field, recipe.data.answer_field
        grader = Grader(recipe.reward, Context(Services(recipe.sandbox), *fields, partial(_special_tokens, run)))
        return stopping.run(_report(grader, paths, display))


async def _report(grader: Grader, paths: Sequence[Path], display: Display) -> Report:
    pairs: list[tuple[float, float]] = []
    changes, outages = [], []
    async with grader.running():
        for number, path in enumerate(paths):
            stored = list(episodes.read(path))
            display.begin(f"grading file {number + 1} of {len(paths)}")
            for row, (old, new) in enumerate(zip(stored, await _graded(grader, stored), strict=True)):
                if old.reward is None or new.reward is None:
                    outages.append(new.notes["outage"])
                    continue
                pairs.append((old.reward, new.reward))
                if not math.isclose(old.reward, new.reward, abs_tol=1e-9):
                    place = {"step": old.step, "row": row, "origin": old.origin}
                    changes.append(place | {"before": old.reward, "after": new.reward, "reply": old.reply})
    if not pairs:
        raise RunError(f"No episode could be graded. The last outage: {outages[-1]}")
    before, after = map(statistics.fmean, zip(*pairs, strict=True))
    means = {"reward/before": before, "reward/after": after}
    return {"episodes": len(pairs), "outages": len(outages)} | means | {"changes": changes}


async def _graded(grader: Grader, stored: Sequence[Episode]) -> list[Episode]:
    """Copies, with what tools gave and nothing of the earlier rewards."""
    copies, groups = [], defaultdict(list)
    for old in stored:
        of_tools = {f"tool/{call.tool}" for call in old.calls}
        parts = {name: value for name, value in old.reward_parts.items() if name in of_tools}
        copies.append(new := replace(old, reward_parts=parts, turn_rewards=[], notes=dict(old.notes), advantages=[]))
        groups[old.group].append(new)
    for episode in scored(copies):
        try:
            for reward in grader.rewards:
                reward.check_row(episode.task)
        except InputError as error:
            raise InputError(f"{episode.origin}: {error}") from None
    await together(map(grader.grade_episode, copies))
    await together(map(grader.grade_group, groups.values()))
    return copies


def describe(report: Report) -> str:
    changes = sorted(report["changes"], key=lambda each: -abs(each["after"] - each["before"]))
    lines = [
        f"step {each['step']} row {each['row']}, {each['origin']}: {each['before']:.3g} -> {each['after']:.3g}  "
        + json.dumps(shorten(each["reply"], 80), ensure_ascii=False)
        for each in changes[:_LISTED]
    ]
    lines += [f"... and {len(changes) - _LISTED:,} more, which --json lists."] * (len(changes) > _LISTED)
    up = sum(each["after"] > each["before"] for each in changes)
    lines.append(
        f"{len(changes):,} of {report['episodes']:,} verdicts changed: {up:,} up and {len(changes) - up:,} down. "
        f"The mean reward was {report['reward/before']:.3f}, and would be {report['reward/after']:.3f}."
        + f" {report['outages']:,} episodes are left out for outages."
        * bool(report["outages"])
    )
    return printable("\n".join(lines))


def _special_tokens(run: Path) -> list[str]:
    if not (file := run / "tokenizer.json").is_file():
        raise InputError(f"This reward needs {file}. Resuming the run writes it.")
    return special_tokens(Tokenizer.from_file(str(file)))
