"""Evaluation apart from training: of a model, a checkpoint or an API, alone or against another."""

import contextlib
import gc
import hashlib
import json
import logging
import os
import sys
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import groupby
from pathlib import Path
from typing import Any, cast

from strop.agents.endpoint import Endpoint
from strop.config import recipe_files
from strop.config.describe import warn_of_dropped
from strop.config.recipe import Recipe
from strop.durable import atomically
from strop.errors import InputError
from strop.models.loading.files import fingerprint
from strop.reporting.metrics import Groups, compare, eval_names, flat
from strop.reporting.terminal import Display
from strop.runs import episodes
from strop.runs.folder import Metrics, RunFolder
from strop.runs.journal import Journal
from strop.runtime import resume, stopping
from strop.runtime.build import build
from strop.runtime.session import launching, run_with, terminal
from strop.sampling.sampler import Sampler
from strop.training.rollout import Rollout
from strop.workers.code import files_named, strings_in

log = logging.getLogger(__name__)

Side = tuple[Recipe, RunFolder | None, int | None]


class Evaluation:
    """It checks all that it can as it is made, and loads weights only to play."""

    def __init__(self, recipe: Recipe, run: RunFolder | None, step: int | None) -> None:
        if not recipe.data.eval:
            raise InputError("data.eval names nothing to evaluate on. Set it in the recipe, or add data.eval=FILE.")
        if not recipe.reward:
            raise InputError(
                "Evaluation plays tasks and grades them, and the recipe has no reward. Add one: reward=math."
            )
        if (endpoint := recipe.eval.endpoint) and step is not None:
            raise InputError("An endpoint has no steps to choose from.")
        self._plan, self._checkpoint = resume.resolve_trained(recipe, "evaluate", None if endpoint else run, step)
        self._held_out, self._tasks = self._plan.held_out, self._plan.eval_tasks
        warn_of_dropped(self._held_out)
        self._path = str(self._checkpoint.model) if self._checkpoint else self._plan.model.path
        self.weights = f"{endpoint.model} at {endpoint.url}" if endpoint else self._path
        self.rows = [task.row for task in self._tasks]
        self.rewards = [reward.identity() for reward in self._plan.runner.grader.rewards]
        self.journal: Journal | None = None
        if not (run or endpoint) and RunFolder(Path(recipe.output)).exists:
            log.info("That is the recipe's model. For the trained one, evaluate the run folder %s", recipe.output)

    def make_resumable(self) -> None:
        recipe = recipe_files.as_plain(self._plan.recipe)
        parts = [recipe, _edits(recipe), fingerprint(self._path), self._held_out.fingerprint, self.rewards]
        self.journal = Journal(hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20])

    def play(self, display: Display) -> tuple[Groups, Metrics]:
        log.info("Evaluating %s on %s of %s rows.", self.weights, f"{len(self.rows):,}", f"{len(self._held_out.all):,}")
        if self.journal and (done := len(self.journal.groups)):
            log.info("Resuming: %s were done before. To start afresh, delete %s", f"{done:,}", self.journal.path)
        groups, metrics = stopping.run(self._ask(display)) if self._plan.recipe.eval.endpoint else self._sample(display)
        return groups, {"weights": self.weights, "dropped_rows": len(self._held_out.dropped)} | metrics

    def store(self, path: Path, groups: Groups, metrics: Metrics) -> None:
        step, recipe = self._checkpoint.step if self._checkpoint else 0, recipe_files.as_plain(self._plan.recipe)
        with atomically(path) as partial:
            folder, now = RunFolder(partial), datetime.now(UTC).isoformat(timespec="seconds")
            folder.write_info({"created": now, "recipe": recipe, "evaluation": {"reward": self.rewards}})
            resume.describe(folder, self._plan)
            episodes.store(folder, "eval", step, flat(groups))
            folder.add_metrics(step, eval_names(metrics))

    def _sample(self, display: Display) -> tuple[Groups, Metrics]:
        gc.collect()  # the model of another side is held in cycles
        with launching(self._plan.recipe) as launch, launch(self._plan) as launcher:
            parts = build(self._plan, launcher, self._checkpoint)
            rollout = Rollout(self._plan, launcher.runner, parts.sampler, display)

            async def play() -> tuple[Groups, Metrics]:
                await parts.sampler.sync_weights(0)
                return await rollout.evaluate(self._tasks, self.journal)

            return run_with(parts, play)

    async def _ask(self, display: Display) -> tuple[Groups, Metrics]:
        plan, settings = self._plan, self._plan.recipe.eval.endpoint
        assert settings
        async with contextlib.aclosing(Endpoint(settings)) as endpoint, plan.runner.workers():
            sampler = cast(Sampler, endpoint)  # an evaluation only hands it to the runner
            return await Rollout(plan, plan.runner, sampler, display).evaluate(self._tasks, self.journal)


class _Stored:
    def __init__(self, folder: RunFolder, step: int | None) -> None:
        if step is not None:
            raise InputError(f"{folder.path} holds one evaluation, so it has no steps to choose from.")
        stored = episodes.load_episodes(folder.path, split="eval")
        self._groups = [list(group) for _, group in groupby(stored, lambda episode: episode.group)]
        self._metrics = {name[5:]: value for name, value in folder.metrics()[0].items() if name.startswith("eval/")}
        self.rows, self.rewards = [group[0].task for group in self._groups], folder.info()["evaluation"]["reward"]

    def play(self, display: Display) -> tuple[Groups, Metrics]:
        return self._groups, self._metrics


def evaluate_all(sides: Sequence[Side], output: Path | None) -> Metrics:
    """One side, or two to compare. The first is stored in `output`."""
    if output and output.exists():
        raise InputError(f"--output: {output} is already there. Choose a new folder.")
    with terminal() as display:
        first, *others = both = [
            _Stored(run, step) if run and run.is_evaluation else Evaluation(recipe, run, step)
            for recipe, run, step in sides
        ]
        if output and isinstance(first, _Stored):
            raise InputError("--output: this evaluation is already stored.")
        for other in others:
            _check_alike("tasks", first.rows, other.rows, "`data.eval` and `eval.max_tasks`")
            _check_alike("rewards", first.rewards, other.rewards, "`reward`")
        settings = {recipe.eval.model_dump_json(include={"temperature", "top_p", "top_k"}) for recipe, _, _ in sides}
        if len(settings) > 1:
            log.warning("The two sides sample differently: %s", " and ".join(sorted(settings)))
        played = [each for each in both if isinstance(each, Evaluation)]
        for each in played:
            each.make_resumable()
        (groups, metrics), *results = (each.play(display) for each in both)
        if output and isinstance(first, Evaluation):
            first.store(output, groups, metrics)
        for their_groups, theirs in results:
            metrics = metrics | compare(groups, their_groups) | {"against": theirs}
        for journal in filter(None, (each.journal for each in played)):
            journal.discard()
    return metrics


def _edits(recipe: dict[str, Any]) -> dict[str, int]:
    """When each file that the recipe names was changed, and the Python files beside its code, which that may import."""
    texts, agent = [text for _, text in strings_in(recipe)], recipe["agent"]
    modules = (sys.modules.get(text.rpartition(":")[0]) for text in texts)
    code = files_named(recipe) | {Path(file) for each in modules if (file := getattr(each, "__file__", None))}
    code |= {Path(agent["folder"], word) for word in (agent["command"] or "").split()}
    files: list[str | Path] = [
        *texts,
        *code,
        *(each for file in code if os.path.isfile(file) for each in file.parent.glob("*.py")),
    ]
    return {str(file): os.stat(file).st_mtime_ns for file in files if os.path.isfile(file)}


def _check_alike(what: str, ours: Any, theirs: Any, keys: str) -> None:
    if json.dumps(ours, sort_keys=True) != json.dumps(theirs, sort_keys=True):
        raise InputError(f"The two have different {what}, so they cannot be paired. Overrides go to both: set {keys}.")
