"""The training loop: admit tasks, collect groups, update, publish."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from strop.data.tasks import Task, Tasks
from strop.episodes.episode import Episode
from strop.errors import Diverged, RunError
from strop.runs import checkpoints, episodes
from strop.runs.checkpoints import Checkpoint, Progress
from strop.runs.folder import Metrics, RunFolder
from strop.training.flight import Flight
from strop.training.health import Health
from strop.training.rollout import Rollout
from strop.training.summary import Groups, flat, is_tied, summarize_costs, summarize_memory, summarize_step
from strop.training.update import Updater
from strop.workers.tasks import closed_in_a_thread, to_the_end

log = logging.getLogger(__name__)


class Loop:
    def __init__(
        self,
        folder: RunFolder,
        rollout: Rollout,
        updater: Updater,
        tasks: Tasks,
        eval_tasks: Sequence[Task],
        resumed: Checkpoint | None,
        track: Callable[[int, Metrics], None],
        peak_flops: float,
    ) -> None:
        self._folder, self._rollout, self._updater, self._track = folder, rollout, updater, track
        recipe = self._recipe = rollout.setup.recipe
        self._display = rollout.display
        self._rows, self._eval_tasks, self._resumed = len(tasks.all), eval_tasks, resumed
        self._peak_flops = peak_flops
        self.progress = resumed.progress if resumed else Progress()
        self._saved_step, lines = self.progress.step, folder.metrics()
        self._evaluated = {line["step"] for line in lines if "eval/episodes" in line}
        self._health = Health(recipe, lines)
        to_do = self.progress.unused(tasks.order(recipe.seed))
        self._flight = Flight(self._play, to_do, recipe.train.tasks_per_step, recipe.rollout.max_lag)

    async def run(self) -> None:
        if self._resumed:
            await self._updater.load(self._resumed)
        self._display.start(self.progress.step, self._last_step)
        try:
            async with contextlib.aclosing(self._flight):
                while True:
                    await self._rollout.sampler.update(self._updater.weights(), self.progress.step)
                    await self._evaluate_if_due()
                    if self.progress.step == self._last_step:
                        return
                    started = time.perf_counter()
                    groups, dropped = await self._collect()
                    probes = await self._rollout.probes(flat(groups), self.progress.step)
                    await to_the_end(self._learn(groups, dropped, probes, started))
        except (asyncio.CancelledError, Exception) as error:
            if not self._updater.is_midway and not isinstance(error, Diverged):
                with contextlib.suppress(RunError):  # the first failure is the one to report
                    await to_the_end(self._save())
            if self._saved_step:
                log.info("Step %d is saved. The same command continues from there.", self._saved_step)
            raise

    async def _play(self, number: int, task: Task) -> list[Episode]:
        await self._updater.score_ahead(group := await self._rollout.group(number, task))
        return group

    async def _collect(self) -> tuple[Groups, Groups]:
        """A step's groups, and the tied ones that were dropped so that other tasks could take their place."""
        groups: list[list[Episode]] = []
        dropped: list[list[Episode]] = []
        size = min(self._recipe.train.tasks_per_step, self._tasks_left())
        for round in range(self._updater.algorithm.refill_rounds + 1):
            # At the end of the data, tied groups stay: no task could take their place.
            while (
                round and (tied := next(filter(is_tied, groups), None)) and self._tasks_left(len(dropped) + 1) >= size
            ):
                groups.remove(tied)
                dropped.append(tied)
            if count := size - len(groups):
                self._rollout.announce(count)
                groups += await self._flight.take(
                    count, self.progress.step, self._tasks_left(len(dropped)) - len(groups)
                )
                self._rollout.check_outages(flat(groups + dropped))
        return groups, dropped

    async def _learn(self, groups: Groups, dropped: Groups, probes: Sequence[Episode], started: float) -> None:
        self._display.begin("training")
        usage = await self._rollout.sampler.release(until_update=True)
        while_sampling = await self._updater.peak_memory()
        sampled, step, settings = time.perf_counter(), self.progress.step + 1, self._recipe.train
        learnt = await self._updater.step(groups, step, settings.rate(step, self._last_step), probes)
        trained = time.perf_counter()
        for episode in flat(dropped):
            episode.notes["dropped"] = "its group was tied"
        await asyncio.to_thread(episodes.store, self._folder, "train", step, flat([*groups, *dropped]))
        is_graded = bool(self._recipe.reward) and not self._recipe.algorithm.is_supervised
        line = {"step": step} | summarize_step(groups, dropped, is_graded) | learnt
        times = sampled - started, trained - sampled, time.perf_counter() - started
        line |= summarize_costs(*times, usage, learnt["flops/train"], self._peak_flops)
        line |= summarize_memory(while_sampling, await self._updater.peak_memory())
        self._folder.append_metrics(line)
        used = self.progress.after(group[0].group for group in (*groups, *dropped))
        self.progress = replace(used, kl_weight=self._updater.kl_weight)
        self._display.step(line, self._last_step)
        self._track(step, line)
        self._health.watch(line, self._last_step)
        if step % settings.checkpoint_every_steps == 0 or step == self._last_step:
            await self._save()
        self._updater.is_midway = False

    async def _evaluate_if_due(self) -> None:
        step, every = self.progress.step, self._recipe.eval.every_steps
        is_due = step in (0, self._last_step) or (every and step % every == 0)
        if not self._eval_tasks or not is_due or step in self._evaluated:
            return
        groups, metrics = await self._rollout.evaluate(self._eval_tasks)
        if not self._recipe.reward:
            metrics |= await self._updater.held_out_loss(flat(groups))
        await asyncio.to_thread(episodes.store, self._folder, "eval", step, flat(groups))
        self._folder.add_metrics(step, named := {f"eval/{name}": value for name, value in metrics.items()})
        self._display.evaluation(metrics, step)
        self._track(step, named)
        await self._rollout.sampler.release()  # what evaluation used is no part of the next step

    async def _save(self) -> None:
        if self.progress.step > self._saved_step:
            self._display.begin("saving")
            saving = checkpoints.saving(self._folder, self.progress, self._recipe.train.keep_checkpoints)
            async with closed_in_a_thread(saving) as path:
                await self._updater.save(path)
                await asyncio.to_thread(self._rollout.setup.tokenizer.save_pretrained, path / "model")
            self._saved_step = self.progress.step

    def _tasks_left(self, dropped: int = 0) -> int:
        return self._recipe.train.tasks_left(self._rows, self.progress.step, self.progress.position + dropped)

    @property
    def _last_step(self) -> int:
        """In a run of so many epochs, it comes sooner with every task that is dropped."""
        return self.progress.step + math.ceil(self._tasks_left() / self._recipe.train.tasks_per_step)
