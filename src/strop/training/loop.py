"""The training loop: admit tasks, collect groups, update, publish."""

import asyncio
import contextlib
import itertools
import logging
import math
import time
from collections.abc import Sequence

from strop.data.tasks import Task, Tasks
from strop.errors import Diverged, RunError
from strop.models.hardware import peak_flops
from strop.runs import checkpoints, episodes
from strop.runs.checkpoints import Checkpoint
from strop.runs.folder import Metrics, RunFolder
from strop.training.rollout import Rollout
from strop.training.summary import Groups, flat, summarize, summarize_costs
from strop.training.update import Updater
from strop.workers.tasks import to_the_end

log = logging.getLogger(__name__)

_STEPS_BEFORE_WARNING = 3


class Loop:
    def __init__(
        self,
        folder: RunFolder,
        rollout: Rollout,
        updater: Updater,
        tasks: Tasks,
        eval_tasks: Sequence[Task],
        resumed: Checkpoint | None,
    ) -> None:
        self._folder, self._rollout, self._updater, self._eval_tasks = folder, rollout, updater, eval_tasks
        self._recipe, self._display = rollout.setup.recipe, rollout.display
        self._peak_flops = peak_flops(rollout.setup.device, rollout.setup.dtype)
        self._resumed, self._lines = resumed, folder.metrics()
        self.step, self._position = (resumed.step, resumed.position) if resumed else (0, 0)
        self._saved_step = self.step
        left = self._recipe.train.total_tasks(len(tasks.all), self.step, self._position) - self._position
        self._tasks = itertools.islice(tasks.order(self._recipe.seed, self._position), left)
        self.last_step = self.step + math.ceil(left / self._recipe.train.tasks_per_step)

    async def run(self) -> None:
        if self._resumed:
            await self._updater.learner.load(self._resumed.path)
        self._display.start(self.step, self.last_step)
        try:
            while True:
                await self._rollout.sampler.update(self._updater.learner.weights(), self.step)
                await self._evaluate_if_due()
                if not (tasks := list(itertools.islice(self._tasks, self._recipe.train.tasks_per_step))):
                    return
                await self._rollout.sampler.release()  # what evaluation used is no part of this step
                started = time.perf_counter()
                groups = await self._rollout.for_training(tasks, self.step + 1, self._position)
                await to_the_end(self._learn(groups, started))
        except (asyncio.CancelledError, Exception) as error:
            if not self._updater.is_midway and not isinstance(error, Diverged):
                with contextlib.suppress(RunError):  # the first failure is the one to report
                    await to_the_end(self._save())
            if self._saved_step:
                log.info("Step %d is saved. The same command continues from there.", self._saved_step)
            raise

    async def _learn(self, groups: Groups, started: float) -> None:
        self._display.begin("training")
        usage = await self._rollout.sampler.release()
        sampled, step, settings = time.perf_counter(), self.step + 1, self._recipe.train
        learnt = await self._updater.step(groups, settings.rate(step, self.last_step))
        trained = time.perf_counter()
        episodes.store(self._folder, "train", step, flat(groups))
        line = {"step": step} | summarize(groups) | learnt
        times = sampled - started, trained - sampled, time.perf_counter() - started
        line |= summarize_costs(*times, usage, learnt["flops/train"], self._peak_flops)
        self._folder.append_metrics(line)
        self.step, self._position = step, self._position + len(groups)
        self._display.step(line)
        self._warn_if_idle(line)
        if step % settings.checkpoint_every_steps == 0 or step == self.last_step:
            await self._save()
        self._updater.is_midway = False

    async def _evaluate_if_due(self) -> None:
        every = self._recipe.eval.every_steps
        is_due = self.step in (0, self.last_step) or (every and self.step % every == 0)
        is_done = any(line["step"] == self.step and "eval/reward/mean" in line for line in self._lines)
        if self._eval_tasks and is_due and not is_done:
            groups, metrics = await self._rollout.evaluate(self._eval_tasks, self.step)
            episodes.store(self._folder, "eval", self.step, flat(groups))
            self._folder.add_metrics(self.step, {f"eval/{name}": value for name, value in metrics.items()})
            self._display.evaluation(metrics, self.step)

    async def _save(self) -> None:
        if self.step > self._saved_step:
            self._display.begin("saving")
            with checkpoints.saving(
                self._folder, self.step, self._position, self._recipe.train.keep_checkpoints
            ) as path:
                await self._updater.learner.save(path)
                self._rollout.setup.tokenizer.save_pretrained(path / "model")
            self._saved_step = self.step

    def _warn_if_idle(self, line: Metrics) -> None:
        self._lines.append(line)
        recent = [each for each in self._lines[-_STEPS_BEFORE_WARNING:] if each["step"]]
        if len(recent) < min(_STEPS_BEFORE_WARNING, self.last_step):
            return
        if self._recipe.tools and not any(each["tools/use_rate"] for each in recent):
            log.warning(
                "NO TOOL HAS RUN in the last %d steps. See what the model is shown with `strop check`; "
                "a worked example in `data.examples` often helps.",
                len(recent),
            )
        if all(each["reward/std"] == 0 for each in recent):
            log.warning(
                "All episodes of the last %d steps got the same reward, so nothing is being learnt.", len(recent)
            )
