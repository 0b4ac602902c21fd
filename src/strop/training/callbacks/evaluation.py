"""The callback that evaluates during training."""

import asyncio

from strop.reporting.metrics import eval_names, flat
from strop.runs import episodes
from strop.training.run import Callback, Run


class Evaluate(Callback):
    """Plays the held-out tasks before the first step, every `eval.every_steps`, and after the last step."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._done_before = {line["step"] for line in run.folder.metrics() if "eval/episodes" in line}

    async def on_weight_sync(self) -> None:
        run, recipe = self.run, self.run.plan.recipe
        every = recipe.eval.every_steps
        is_due = run.step in (0, run.last_step) or (every and run.step % every == 0)
        if not run.plan.eval_tasks or not is_due or run.step in self._done_before:
            return
        groups, metrics = await run.rollout.evaluate(run.plan.eval_tasks)
        if not recipe.reward:
            metrics |= await run.updater.held_out_loss(flat(groups))
        await asyncio.to_thread(episodes.store, run.folder, "eval", run.step, flat(groups))
        run.folder.add_metrics(run.step, eval_names(metrics))
        for callback in run.callbacks:
            await callback.on_eval(metrics)
        await run.sampler.release()  # what evaluation used is no part of the next step
