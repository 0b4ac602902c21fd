"""A recipe's training and evaluation rows, each rendered and checked as the run will use it."""

import logging
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from strop.data.conversations import Conversation, conversation
from strop.data.files import Rows
from strop.data.sources import SourceSettings, rows
from strop.data.tasks import DataSettings, Task, Tasks, task_of
from strop.errors import InputError
from strop.runs.best import best_rows
from strop.training.setup import Setup

log = logging.getLogger(__name__)


def load_split(setup: Setup, split: Literal["train", "eval"]) -> Tasks:
    data, field = setup.data, setup.recipe.data.images_field
    if setup.algorithm.is_supervised and (split == "train" or not setup.recipe.reward):
        tasks = Tasks(data, split, partial(_fits, setup), conversation, partial(_rows, data))
    else:
        tasks = Tasks(
            data, split, partial(_accept, setup, split == "train" and bool(setup.teachers.paths)), partial(_task, setup)
        )
    if field and not data.images_field and (unseen := [task.origin for task in tasks.all if task.row.get(field)]):
        log.warning("This model is given no images, though %d rows have some, such as %s.", len(unseen), unseen[0])
    return tasks


def for_evaluation(tasks: Tasks, most: int | None) -> list[Task]:
    """A fair sample, and the same one whatever the seed."""
    count = min(most or len(tasks.all), len(tasks.all))
    return [tasks.all[index] for index in sorted(random.Random(0).sample(range(len(tasks.all)), count))]


def _rows(data: DataSettings, source: SourceSettings, default_split: str) -> Rows:
    if source.kind != "run":
        return rows(source, default_split)
    best = best_rows(Path(str(source.use)), source.min_reward, source.max_per_task or 1, data.messages_field)
    # An episode's messages have its images already.
    return ((origin, {key: row[key] for key in row if key != data.images_field}) for origin, row in best)


def _task(setup: Setup, row: dict[str, Any], origin: str, data: DataSettings, folder: Path) -> Task:
    task = task_of(row, origin, data, folder)
    return replace(task, tools=setup.runner.toolbox.for_row(row, task.tools))


def _accept(setup: Setup, has_teacher: bool, task: Task) -> bool:
    toolbox = setup.runner.toolbox
    toolbox.check_row(task.row, toolbox.chosen(task.tools))
    for reward in setup.runner.grader.rewards:
        reward.check_row(task.row)
    if setup.runner.user:
        setup.runner.user.check_row(task.row)
    if has_teacher:
        setup.teachers.path_for(task.row)
    return _fits(setup, task)


def _fits(setup: Setup, task: Task) -> bool:
    limit = setup.rules.max_context_tokens
    if isinstance(task, Conversation):
        length = max(len(ids) for ids, _ in setup.demonstrate(task).turns_in_context())
        what, fits = "conversation", length <= limit
    else:
        length = len(setup.prompt_ids(task))
        what, fits = "prompt", length < limit
        if (most := setup.data.max_prompt_tokens) and length > most:
            if setup.data.overlong == "drop":
                return False
            raise InputError(
                f"the prompt is {length:,} tokens as the model sees it, and `data.max_prompt_tokens` is {most:,}. "
                "Raise that, or set `data.overlong: drop`."
            )
    if fits:
        setup.longest_prompt = max(setup.longest_prompt, length)
    elif setup.recipe.data.overlong == "error":
        raise InputError(
            f"the {what} is {length:,} tokens as the model sees it, and the context is only {limit:,}. "
            "Raise `rollout.max_context_tokens`, or set `data.overlong: drop`."
        )
    return fits
