"""The callback that writes checkpoints."""

import asyncio
import contextlib
import logging

from strop.errors import Diverged, RunError
from strop.runs import checkpoints
from strop.runs.folder import step_name
from strop.training.run import Callback, Run, StepResult
from strop.workers.tasks import closed_in_a_thread, uninterrupted

log = logging.getLogger(__name__)


class SaveCheckpoints(Callback):
    """Saves every `train.checkpoint_every_steps`, at the last step, and when a run stops with sound weights."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._saved_step = run.step

    async def on_step(self, result: StepResult) -> None:
        run = self.run
        if run.step % run.plan.recipe.train.checkpoint_every_steps == 0 or run.step == run.last_step:
            await self._save()

    async def on_end(self, failure: BaseException | None) -> None:
        if not failure:
            return
        if not self.run.updater.is_mid_update and not isinstance(failure, Diverged):
            with contextlib.suppress(RunError):  # the first failure is the one to report
                await uninterrupted(self._save())
        if self._saved_step:
            log.info("Step %d is saved. The same command continues from there.", self._saved_step)

    async def _save(self) -> None:
        run = self.run
        if run.step == self._saved_step:
            return
        run.display.begin("saving")
        saving = checkpoints.saving(run.folder, run.progress, run.plan.recipe.train.keep_checkpoints)
        async with closed_in_a_thread(saving) as path:
            await run.updater.save(path)
            await asyncio.to_thread(run.plan.prompts.save, path / "model")
        self._saved_step = run.step
        for callback in run.callbacks:
            await callback.on_checkpoint(run.folder.path / "checkpoints" / step_name(run.step))
