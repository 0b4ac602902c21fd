"""Loads a recipe's training and evaluation rows, and renders and checks each as the run will use it."""

import logging
import random
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from strop.config.plan import Plan
from strop.data.conversations import Conversation, conversation
from strop.data.files import Rows
from strop.data.sources import SourceSettings, rows
from strop.data.tasks import DataSettings, Task, Tasks, task_of
from strop.errors import InputError
from strop.runs.best import best_rows

log = logging.getLogger(__name__)


def load_split(plan: Plan, split: Literal["train", "eval"]) -> tuple[Tasks, int]:
    """Return the split's tasks, and the length in tokens of its longest prompt or conversation."""
    lengths = [0]

    def accept(task: Task) -> bool:
        if isinstance(task, Conversation):
            length = max(len(ids) for ids, _ in plan.prompts.demonstrate(task).turns_in_context())
        else:
            _check_row(plan, task, split)
            length = len(plan.prompts.prompt_ids(task))
        is_kept = _is_short_enough(plan, task, length)
        if is_kept:
            lengths.append(length)
        return is_kept

    holds_conversations = not plan.algorithm.needs.sampling and (split == "train" or not plan.recipe.reward)
    if holds_conversations:
        tasks = Tasks(plan.data, split, accept, conversation, partial(_conversation_rows, plan.data))
    else:
        tasks = Tasks(plan.data, split, accept, partial(_parse_task, plan))
    _warn_of_unseen_images(plan, tasks)
    return tasks, max(lengths)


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
    return replace(task, tools=plan.runner.toolbox.for_row(row, task.tools))


def _check_row(plan: Plan, task: Task, split: str) -> None:
    """Raise an InputError if the row lacks what a tool, a reward, the simulated user or a teacher needs of it."""
    runner = plan.runner
    runner.toolbox.check_row(task.row, runner.toolbox.chosen(task.tools))
    for reward in runner.grader.rewards:
        reward.check_row(task.row)
    if runner.user:
        runner.user.check_row(task.row)
    if split == "train" and plan.teachers.paths:
        plan.teachers.path_for(task.row)


def _is_short_enough(plan: Plan, task: Task, length: int) -> bool:
    """Unless the recipe says to drop overlong rows, one is an error."""
    context, max_prompt = plan.limits.max_context_tokens, plan.data.max_prompt_tokens
    is_conversation = isinstance(task, Conversation)
    if not is_conversation and max_prompt and length > max_prompt:
        limit = f"`data.max_prompt_tokens` is {max_prompt:,}. Raise that"
    elif length > (context if is_conversation else context - 1):  # a prompt must leave room for one token
        limit = f"the context is only {context:,}. Raise `rollout.max_context_tokens`"
    else:
        return True
    if plan.data.overlong == "drop":
        return False
    what = "conversation" if is_conversation else "prompt"
    raise InputError(
        f"the {what} is {length:,} tokens as the model sees it, and {limit}, or set `data.overlong: drop`."
    )


def _warn_of_unseen_images(plan: Plan, tasks: Tasks) -> None:
    field = plan.recipe.data.images_field
    if field and not plan.data.images_field:
        unseen = [task.origin for task in tasks.all if task.row.get(field)]
        if unseen:
            log.warning("This model is given no images, though %d rows have some, such as %s.", len(unseen), unseen[0])
