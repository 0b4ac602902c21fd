"""Loads a recipe's training and evaluation rows, and renders and checks each as the run will use it."""

import logging
import random
import re
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from strop.config.plan import Plan
from strop.config.row_checks import check_rows
from strop.data.conversations import conversation
from strop.data.files import Rows, holds_only_text
from strop.data.settings import DataSettings
from strop.data.sources import SourceSettings, rows
from strop.data.tasks import Task, Tasks, task_of
from strop.runs.best import best_rows
from strop.runs.folder import RunFolder

log = logging.getLogger(__name__)

_LIST = re.compile(r"""\[\s*["'\d-].*["'\d]\s*\]|\[\d\]""", re.S)


def load_split(plan: Plan, split: Literal["train", "eval"], run: RunFolder | None) -> tuple[Tasks, int]:
    """Return the split's tasks, and the length in tokens of its longest prompt or conversation."""
    holds_conversations = not plan.algorithm.needs.sampling and (split == "train" or not plan.recipe.reward)
    if holds_conversations:
        tasks = Tasks(plan.data, split, conversation, partial(_conversation_rows, plan.data))
    else:
        tasks = Tasks(plan.data, split, partial(_parse_task, plan))
    earlier = run.info().get("checked_rows", {}) if run and run.exists else {}
    longest = check_rows(plan, tasks, split, earlier.get(split, {}))
    _warn_of_unseen_images(plan, tasks)
    _warn_of_lists_as_text(plan.data, getattr(plan.data, split), tasks)
    return tasks, longest


def fair_sample(tasks: Tasks, max_tasks: int | None) -> list[Task]:
    """Return a random sample of the tasks in their order. It is the same whatever the run's seed."""
    count = min(max_tasks or len(tasks.all), len(tasks.all))
    return [tasks.all[index] for index in sorted(random.Random(0).sample(range(len(tasks.all)), count))]


def _conversation_rows(data: DataSettings, source: SourceSettings, default_split: str) -> Rows:
    if source.kind != "run":
        return rows(source, default_split)
    best = best_rows(Path(str(source.use)), source.min_reward, source.max_per_task or 1, data.messages_field)
    # An episode's messages have its images already.
    return ((origin, {key: row[key] for key in row if key != data.images_field}) for origin, row in best)


def _parse_task(plan: Plan, row: dict[str, Any], origin: str, data: DataSettings, folder: Path) -> Task:
    task = task_of(row, origin, data, folder)
    tools = plan.runner.toolbox.for_row(row, task.tools)
    return task if tools is task.tools else replace(task, tools=tools)


def _warn_of_unseen_images(plan: Plan, tasks: Tasks) -> None:
    field = plan.recipe.data.images_field
    if field and not plan.data.images_field:
        unseen = [task.origin for task in tasks.all if task.row.get(field)]
        if unseen:
            log.warning("This model is given no images, though %d rows have some, such as %s.", len(unseen), unseen[0])


def _warn_of_lists_as_text(data: DataSettings, sources: list[SourceSettings], tasks: Tasks) -> None:
    """A table's cell `[0, 1]` may be two accepted answers or an interval, which only its author can tell."""
    field = data.answer_field
    for source, source_tasks in zip(sources, tasks.sources, strict=True):
        if source.kind == "file" and holds_only_text(Path(str(source.use))):
            origins = [task.origin for task in source_tasks if _LIST.fullmatch(str(task.row.get(field)).strip())]
            if origins and field not in data.json_fields:
                log.warning(
                    "In %d rows, such as %s, the answer is written as a list, and is taken as one text. If it lists "
                    "the accepted answers, set `data.json_fields: [%s]`.",
                    len(origins),
                    origins[0],
                    field,
                )
