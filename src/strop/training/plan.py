"""What a recipe will do and need, worked out without loading weights."""

import json
import logging
import math
import shutil
from collections.abc import Sequence
from pathlib import Path

from strop.data.tasks import Task, Tasks
from strop.learning.passes import micro_batch_sizes, recomputes
from strop.sampling.embedded import cache_capacity
from strop.training.flight import tasks_ahead
from strop.training.setup import Setup

log = logging.getLogger(__name__)


def show_plan(setup: Setup, train: Tasks, held_out: Tasks, evaluated: Sequence[Task]) -> None:
    recipe, rules = setup.recipe, setup.rules
    settings, samples = recipe.train, recipe.samples_per_task
    total, trained = setup.footprint.parameters, setup.footprint.trained
    tasks = settings.tasks_left(len(train.all))
    episodes, updates = settings.tasks_per_step * samples, settings.updates_per_step
    per_update = " or ".join(map(str, sorted({episodes // updates, math.ceil(episodes / updates)})))
    memory, available = _memory(setup), setup.footprint.memory
    checkpoint = 12 * trained * _learners(setup)  # the weights and Adam's two moments, in fp32
    disk = checkpoint * (settings.keep_checkpoints + 1)  # a new one is written before an old one goes
    free = shutil.disk_usage(next(each for each in Path(recipe.output, "x").parents if each.exists())).free
    tools = setup.runner.toolbox.chosen(None)
    no_tools = "none" if recipe.agent.is_built_in else "none, or the agent's own"
    plan = {
        "model": f"{setup.model.path}: {total:,} parameters, {'all' if trained == total else f'{trained:,}'} trained, "
        f"{str(setup.dtype).removeprefix('torch.')} on {setup.device}",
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
        "memory": f"up to about {_gb(sum(memory.values()))} of {_gb(available)}: "
        + ", ".join(f"{name} {_gb(size)}" for name, size in memory.items()),
        "disk": f"{_gb(checkpoint)} a checkpoint, {_gb(disk)} at most, of {_gb(free)} free",
    }
    if recipe.algorithm.is_supervised:
        plan["step"] = f"{episodes} conversations, " + plan["step"].partition(", ")[2]
        del plan["episode"]
    if recipe.sampler.use != "embedded":
        plan["sampler"] = (
            f"{recipe.sampler.use}, {'already running' if recipe.sampler.is_running else 'started for the run'}"
        )
    if cluster := recipe.cluster:
        held = setup.backend.bytes_held(setup.job, setup.footprint) * _learners(setup)
        plan["model"] = plan["model"].rpartition(", ")[0]
        plan["memory"] = f"{_gb(held)} of weights and optimizer on each learner"
        plan["cluster"] = (
            f"{cluster.learners} {recipe.learner.use} learner(s) and {cluster.samplers} sampler(s), "
            f"on {cluster.address or 'this machine'}"
        )
    log.info("\n".join(f"{name:8}{text}" for name, text in plan.items()))
    if sum(memory.values()) > available and not cluster:
        log.warning("This may not fit in memory. `model.lora` and `learner.micro_batch_tokens` lower the need.")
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


def _memory(setup: Setup) -> dict[str, int]:
    """In bytes, if every episode runs to its limits and nothing is shared."""
    recipe, rules, footprint = setup.recipe, setup.rules, setup.footprint
    sampled = 0 if recipe.algorithm.is_supervised else rules.most_sampled
    longest, tasks = min(rules.max_context_tokens, setup.longest_prompt + sampled), recipe.train.tasks_per_step
    step_tokens = tasks * recipe.samples_per_task * longest
    played_tokens = (tasks + tasks_ahead(tasks, recipe.rollout.max_lag)) * recipe.samples_per_task * longest
    pass_tokens = min(max(micro_batch_sizes(recipe.learner, footprint)[-1], longest), step_tokens)
    recomputed = recomputes(recipe.learner, pass_tokens, footprint)
    activations = pass_tokens * (footprint.recomputed_per_token if recomputed else footprint.activations_per_token)
    cache = min(played_tokens, cache_capacity(recipe.sampler, footprint)) * footprint.cache_per_token
    return {
        "weights": footprint.weights,
        **({"other models": footprint.other_models} if footprint.other_models else {}),
        "optimizer": footprint.optimizer,
        "activations or cache": max(activations, cache),
    }


def _gb(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
