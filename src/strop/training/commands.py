"""`train` and `evaluate`: they put the parts together."""

import contextlib
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from strop.errors import LearnerLost, RewardError
from strop.runs.episodes import load_episodes
from strop.runs.folder import Metrics, RunFolder
from strop.runs.trackers import Tracked, tracking
from strop.training import recipe_files, resume
from strop.training.display import Display
from strop.training.evaluation import Evaluation
from strop.training.loop import Loop
from strop.training.plan import show_plan
from strop.training.recipe import Recipe
from strop.training.rollout import Rollout
from strop.training.session import MakeParts, placing, run_with, session
from strop.training.setup import Setup
from strop.training.splits import for_evaluation, load_split

log = logging.getLogger(__name__)

AnyRecipe = Recipe | Mapping[str, Any] | str | os.PathLike[str]


def train(recipe: AnyRecipe) -> Path:
    """Trains, or resumes, and returns the run folder. A recipe may be a dict, a file or a built-in name."""
    recipe = _as_recipe(recipe)
    with session() as display, placing(recipe) as make_parts:
        for restart in range(recipe.cluster.max_restarts if recipe.cluster else 0):
            try:
                return _train(recipe, display, make_parts)
            except LearnerLost as lost:
                log.warning("%s\nThe run goes on from its last checkpoint (restart %d).", lost, restart + 1)
        return _train(recipe, display, make_parts)


def _train(recipe: Recipe, display: Display, make_parts: MakeParts) -> Path:
    setup = Setup(recipe, folder := RunFolder(Path(recipe.output)))
    setup.get_ready_to_train()
    tasks, held_out = load_split(setup, "train"), load_split(setup, "eval")
    eval_tasks = for_evaluation(held_out, recipe.eval.max_tasks)
    with folder.lock():
        checkpoint = resume.find_checkpoint(folder, setup, tasks)
        show_plan(setup, tasks, held_out, eval_tasks)
        resume.begin(folder, setup, tasks, checkpoint)
        setup.pin_base(folder)
        first_step = checkpoint.step + 1 if checkpoint else 0
        run = Tracked(folder.path, folder.info()["created"], recipe_files.as_plain(recipe), first_step)
        with contextlib.closing(make_parts(setup)) as parts:
            sampler, updater = parts.for_training(checkpoint)
            rollout = Rollout(setup, sampler, display, parts.runner)
            with tracking(recipe.trackers, run) as track:
                loop = Loop(folder, rollout, updater, tasks, eval_tasks, checkpoint, track, parts.peak_flops)
                try:
                    run_with(parts, loop.run)
                except RewardError:
                    resume.note_reward_failure(folder)
                    raise
    if recipe.reward:
        _show_before_and_after(display, folder, loop.progress.step)
    log.info("\nDone: step %d is in %s", loop.progress.step, folder.path)
    return folder.path


def evaluate(recipe: AnyRecipe, *, step: int | None = None) -> Metrics:
    """Evaluates a recipe's model, or a run folder's last checkpoint or that of `step`."""
    is_run = isinstance(recipe, str | os.PathLike) and RunFolder(Path(recipe)).exists
    with session() as display:
        return Evaluation(_as_recipe(recipe), RunFolder(Path(str(recipe))) if is_run else None, step).play(display)[1]


def _as_recipe(recipe: AnyRecipe) -> Recipe:
    if isinstance(recipe, Recipe):
        recipe = recipe.model_dump()  # sections may have been changed since it was made
    return recipe_files.validate(Recipe, dict(recipe)) if isinstance(recipe, Mapping) else Recipe.load(recipe)


def _show_before_and_after(display: Display, folder: RunFolder, last_step: int) -> None:
    """One evaluation task at the start and at the end: the first on which the reward moved as the mean did."""
    before, after = (list(load_episodes(folder.path, split="eval", step=step)) for step in (0, last_step))
    pairs = [(old, new) for old, new in zip(before, after, strict=False) if old.task == new.task]
    if moves := [(new.reward or 0.0) - (old.reward or 0.0) for old, new in pairs]:
        old, new = next((pair for pair, move in zip(pairs, moves, strict=True) if move * sum(moves) > 0), pairs[0])
        display.episode("Before training", old)
        display.episode(f"After step {last_step}", new)
