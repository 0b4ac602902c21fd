"""`strop check`: tries all that a recipe names, with a scripted reply in place of the model."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from strop.data.conversations import Conversation
from strop.data.tasks import Tasks
from strop.episodes.episode import Episode
from strop.errors import InputError, Outage, RunError
from strop.models.cards import Card
from strop.runs.trackers import check_installed
from strop.sampling.sampler import Generate, Generation, Params
from strop.training import probe, stopping
from strop.training.display import Display
from strop.training.plan import show_plan
from strop.training.recipe import Recipe
from strop.training.setup import Setup
from strop.training.splits import for_evaluation, load_split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Scripted:
    """A sampler that always gives the same reply."""

    reply: tuple[int, ...]

    async def generate(self, ids: Sequence[int], params: Params) -> Generation:
        return Generation(self.reply, (0.0,) * len(self.reply), (0,) * len(self.reply), "stop_id")

    def session(self, most_sampled: int) -> contextlib.nullcontext[Generate]:
        return contextlib.nullcontext(self.generate)


def check(recipe: Recipe, gpu: str | None = None) -> None:
    with Display().open():
        setup = Setup(recipe, gpu=Card.named(gpu) if gpu is not None else None)
        setup.get_ready_to_train()
        train, held_out = load_split(setup, "train"), load_split(setup, "eval")
        show_plan(setup, train, held_out, for_evaluation(held_out, recipe.eval.max_tasks))
        for tracker in recipe.trackers:
            check_installed(tracker)
        if isinstance(task := train.all[0], Conversation):
            _show_conversation(setup.demonstrate(task))
        if played := [tasks for tasks in (train, held_out) if tasks.all and not isinstance(tasks.all[0], Conversation)]:
            try:
                stopping.run(_try_out(setup, played))
            except RunError as error:
                raise InputError(str(error)) from None
        log.info("The recipe is ready.")


def _show_conversation(episode: Episode) -> None:
    for leaf in episode.leaves:
        text = "".join(f"⟦{each.text}⟧" if each.is_turn else each.text for each in episode.path(leaf))
        log.info("\n%s, as the model sees it. It is trained on what is in ⟦ ⟧:\n%s\n", episode.origin, text)


async def _try_out(setup: Setup, splits: Sequence[Tasks]) -> None:
    task, codec, runner = splits[0].all[0], setup.chat.codec, setup.runner
    ids = setup.prompt_ids(task)
    log.info("\n%s, as the model sees it (%d tokens):\n%s\n", task.origin, len(ids), codec.decode(ids))
    sampler = _Scripted(tuple(codec.encode("I do not know." + setup.chat.template.end_of_turn)))
    is_outside = setup.recipe.agent.use == "outside"
    async with runner.grader.running() if is_outside else runner.workers():
        if is_outside:
            log.info("The agent is outside, so no episode is tried.")
        else:
            episode, *_ = await runner.group(sampler, task, setup.recipe.rollout.samples_per_task, setup.rules)
            if episode.reward is None:
                raise Outage(f"A trial episode ended in an outage: {episode.notes['outage']}")
        tasks = [each for split in splits for each in for_evaluation(split, probe.ROWS // len(splits))]
        for reward in (each for each in runner.grader.rewards if each.judges_answers):
            await probe.probe(reward, tasks, codec, setup.recipe.eval.pass_reward)
