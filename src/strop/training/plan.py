"""What a recipe will do and need, worked out without loading weights."""

import json
import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from strop.data.tasks import Task, Tasks
from strop.training.flight import tasks_ahead
from strop.training.memory_plan import gigabytes
from strop.training.setup import Setup

log = logging.getLogger(__name__)


def show_plan(setup: Setup, train: Tasks, held_out: Tasks, evaluated: Sequence[Task]) -> None:
    recipe, rules = setup.recipe, setup.rules
    settings, samples = recipe.train, recipe.samples_per_task
    memory = setup.memory
    total, trained = memory.footprint.parameters, memory.footprint.trained
    tasks = settings.tasks_left(len(train.all))
    episodes, updates = settings.tasks_per_step * samples, settings.updates_per_step
    per_update = " or ".join(map(str, sorted({episodes // updates, math.ceil(episodes / updates)})))
    phases = _peaks(setup) if setup.knows_card else {}
    checkpoint = 12 * trained * _learners(setup)  # the weights and Adam's two moments, in fp32
    disk = checkpoint * (settings.keep_checkpoints + 1)  # a new one is written before an old one goes
    free = shutil.disk_usage(next(each for each in Path(recipe.output, "x").parents if each.exists())).free
    tools = setup.runner.toolbox.chosen(None)
    dtype = str(memory.card.dtype_for(recipe.model.dtype)).removeprefix("torch.")
    no_tools = "none" if recipe.agent.is_built_in else "none, or the agent's own"
    plan = {
        "model": f"{setup.model.path}: {total:,} parameters, {'all' if trained == total else f'{trained:,}'} trained"
        + (f", {dtype} on {memory.card.name}" if setup.knows_card else ""),
        "data": f"{len(train.all):,} training rows; evaluation on {len(evaluated):,} of {len(held_out.all):,}; "
        f"{'conversations' if recipe.algorithm.is_supervised else 'prompts'} of up to {setup.longest_prompt:,} tokens",
        "tools": f"{', '.join(tools)} ({setup.chat.format} format)" if tools else no_tools,
        "reward": ", ".join(reward.name for reward in setup.runner.grader.rewards) or "none",
        "method": _method(setup),
        "episode": f"up to {rules.max_turns} turn(s) of {rules.params.max_tokens:,} tokens, "
        f"in a context of {rules.max_context_tokens:,}",
        "step": f"{settings.tasks_per_step} tasks x {samples} samples = {episodes} episodes, "
        f"in {updates} update(s) of {per_update}"
        + f", {settings.epochs_per_step} times over"
        * (settings.epochs_per_step > 1),
        "run": f"{math.ceil(tasks / settings.tasks_per_step):,} steps, {tasks / len(train.all):.2f} epochs, "
        f"into {recipe.output}",
        "memory": _describe_memory(setup, phases),
        "disk": f"{gigabytes(checkpoint)} a checkpoint, {gigabytes(disk)} at most, of {gigabytes(free)} free",
    }
    if recipe.algorithm.is_supervised:
        plan["step"] = f"{episodes} conversations, " + plan["step"].partition(", ")[2]
        del plan["episode"]
    if recipe.sampler.use != "embedded":
        plan["sampler"] = (
            f"{recipe.sampler.use}, {'already running' if recipe.sampler.is_running else 'started for the run'}"
        )
    if cluster := recipe.cluster:
        plan["cluster"] = (
            f"{cluster.learners} {recipe.learner.use} learner(s) and {cluster.samplers} sampler(s), "
            f"on {cluster.address or 'this machine'}"
        )
    log.info("\n".join(f"{name:8}{text}" for name, text in plan.items()))
    memory.warn_if_tight(phases)
    if disk > free:
        log.warning("The checkpoints may not fit on the disk. Lower `train.keep_checkpoints`, or change `output`.")
    for split in (train, held_out):
        warn_of_dropped(split)
    seen = {json.dumps(task.row, sort_keys=True) for task in train.all}
    if leaked := [task.origin for task in evaluated if json.dumps(task.row, sort_keys=True) in seen]:
        log.warning("%d evaluation rows are also training rows, such as %s.", len(leaked), leaked[0])


def warn_of_dropped(tasks: Tasks) -> None:
    if tasks.dropped:
        log.warning("%d rows were dropped because they are too long, such as %s.", len(tasks.dropped), tasks.dropped[0])


def _method(setup: Setup) -> str:
    algorithm, lag = setup.algorithm, setup.recipe.rollout.max_lag
    credit, loss = (Path(getattr(each, "__name__", str(each))).name for each in (algorithm.credit, algorithm.loss))
    parts = [f"{algorithm.use}: credit {credit}, loss {loss}, {algorithm.aggregation}"]
    if algorithm.teacher:
        parts.append(f"{algorithm.distill} to {', '.join(setup.teachers.paths.values())}")
    if lag:
        parts.append(f"a lag of up to {lag} step(s), correction {algorithm.correction}")
    return "; ".join(parts)


def _learners(setup: Setup) -> int:
    return 2 if setup.algorithm.credit == "gae" else 1


def _peaks(setup: Setup) -> dict[str, dict[str, int]]:
    """If every episode runs to its limits and nothing is shared."""
    recipe, rules = setup.recipe, setup.rules
    sampled = 0 if recipe.algorithm.is_supervised else rules.most_sampled
    longest, tasks = min(rules.max_context_tokens, setup.longest_prompt + sampled), recipe.train.tasks_per_step
    if recipe.tools or recipe.user or not recipe.agent.is_built_in:  # what they add has no bound but the context
        longest = rules.max_context_tokens if sampled else longest
    played_tokens = (tasks + tasks_ahead(tasks, recipe.rollout.max_lag)) * recipe.samples_per_task * longest
    return setup.memory.peak(played_tokens, longest, tasks * recipe.samples_per_task * longest)


def _describe_memory(setup: Setup, phases: dict[str, dict[str, int]]) -> str:
    memory = setup.memory
    if not phases:
        state = gigabytes(memory.budget.state)
        return f"about {state} of weights and optimizer on each learner. For the rest: strop check --gpu NAME"
    most = max(sum(parts.values()) for parts in phases.values())
    lines = [f"up to about {gigabytes(most)} of {gigabytes(memory.card.memory)}"]
    lines[0] += " on each learner" if setup.recipe.cluster else ""
    for phase, parts in phases.items():
        lines.append(f"{phase}: " + ", ".join(f"{name} {gigabytes(size)}" for name, size in parts.items()))
    if memory.host_bytes and not memory.card.is_cpu:
        lines.append(f"main memory: {gigabytes(memory.host_bytes)}")
    return "\n          ".join(lines)
