"""`strop check`: tries all that a recipe names, with a scripted reply in place of the model."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from strop.config.describe import show_plan
from strop.config.plan import Plan
from strop.config.recipe import Recipe
from strop.config.resolve import resolve
from strop.config.splits import fair_sample
from strop.data.conversations import Conversation
from strop.data.tasks import Tasks
from strop.episodes.episode import Episode
from strop.errors import InputError, Outage, RunError
from strop.models.memory.cards import Card
from strop.reporting.terminal import Display
from strop.reporting.trackers import check_installed
from strop.runtime import reward_check, stopping
from strop.sampling.sampler import Generate, Generation, SamplingParams

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scripted:
    """A sampler that always gives the same reply."""

    reply: tuple[int, ...]

    async def generate(self, ids: Sequence[int], params: SamplingParams) -> Generation:
        return Generation(self.reply, (0.0,) * len(self.reply), (0,) * len(self.reply), "stop_id")

    def session(self, most_sampled: int) -> contextlib.nullcontext[Generate]:
        return contextlib.nullcontext(self.generate)


def check(recipe: Recipe, gpu: str | None = None) -> None:
    with Display().open():
        plan = resolve(recipe, gpu=Card.named(gpu) if gpu is not None else None)
        train, held_out = plan.train_tasks, plan.held_out
        show_plan(plan)
        for tracker in recipe.trackers:
            check_installed(tracker)
        if isinstance(task := train.all[0], Conversation):
            _show_conversation(plan.prompts.demonstrate(task))
        if played := [tasks for tasks in (train, held_out) if tasks.all and not isinstance(tasks.all[0], Conversation)]:
            try:
                stopping.run(_try_out(plan, played))
            except RunError as error:
                raise InputError(str(error)) from None
        log.info("The recipe is ready.")


def _show_conversation(episode: Episode) -> None:
    for leaf in episode.leaves:
        text = "".join(f"⟦{each.text}⟧" if each.is_turn else each.text for each in episode.path(leaf))
        log.info("\n%s, as the model sees it. It is trained on what is in ⟦ ⟧:\n%s\n", episode.origin, text)


async def _try_out(plan: Plan, splits: Sequence[Tasks]) -> None:
    task, codec, runner = splits[0].all[0], plan.prompts.chat.codec, plan.runner
    ids = plan.prompts.prompt_ids(task)
    log.info("\n%s, as the model sees it (%d tokens):\n%s\n", task.origin, len(ids), codec.decode(ids))
    sampler = _Scripted(tuple(codec.encode("I do not know." + plan.prompts.chat.template.end_of_turn)))
    is_outside = plan.recipe.agent.use == "outside"
    async with runner.grader.running() if is_outside else runner.workers():
        if is_outside:
            log.info("The agent is outside, so no episode is tried.")
        else:
            episode, *_ = await runner.group(sampler, task, plan.recipe.rollout.samples_per_task, plan.rules)
            if episode.reward is None:
                raise Outage(f"A trial episode ended in an outage: {episode.notes['outage']}")
        tasks = [each for split in splits for each in fair_sample(split, reward_check.ROWS // len(splits))]
        for reward in (each for each in runner.grader.rewards if each.judges_answers):
            await reward_check.probe(reward, tasks, codec, plan.recipe.eval.pass_reward)
