"""`strop check`: tries all that a recipe names, with a scripted reply in place of the model."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass

from strop.data.conversations import Conversation
from strop.data.tasks import Task
from strop.episodes.episode import Episode
from strop.errors import InputError, RunError, shorten
from strop.runs.trackers import check_installed
from strop.sampling.sampler import Generate, Generation, Params
from strop.settings import listed
from strop.training import stopping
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


def check(recipe: Recipe) -> None:
    with Display().open():
        setup = Setup(recipe)
        setup.get_ready_to_train()
        train, held_out = load_split(setup, "train"), load_split(setup, "eval")
        show_plan(setup, train, held_out, for_evaluation(held_out, recipe.eval.max_tasks))
        for tracker in recipe.trackers:
            check_installed(tracker)
        if isinstance(task := train.all[0], Conversation):
            _show_conversation(setup.demonstrate(task))
        if played := [each for each in (task, *held_out.all[:1]) if not isinstance(each, Conversation)]:
            _try_task(setup, played[0])
        log.info("The recipe is ready.")


def _show_conversation(episode: Episode) -> None:
    for leaf in episode.leaves:
        text = "".join(f"⟦{each.text}⟧" if each.is_turn else each.text for each in episode.path(leaf))
        log.info("\n%s, as the model sees it. It is trained on what is in ⟦ ⟧:\n%s\n", episode.origin, text)


def _try_task(setup: Setup, task: Task) -> None:
    ids = setup.prompt_ids(task)
    log.info("\n%s, as the model sees it (%d tokens):\n%s", task.origin, len(ids), setup.chat.codec.decode(ids))
    reply = str(next(iter(listed(task.row.get(setup.recipe.data.answer_field))), "I do not know."))
    try:
        episode = stopping.run(_rehearse(setup, task, reply))
    except RunError as error:
        raise InputError(str(error)) from None
    if episode.reward is None:
        raise RunError(f"A trial episode ended in an outage: {episode.notes['outage']}")
    if setup.recipe.reward:
        log.info("\nThe reply %r would get a reward of %g.", shorten(reply, 80), episode.reward)


async def _rehearse(setup: Setup, task: Task, reply: str) -> Episode:
    codec = setup.chat.codec
    sampler = _Scripted(tuple(codec.encode(codec.escape(reply, untrusted=True) + setup.chat.template.end_of_turn)))
    async with setup.runner.workers():
        return (await setup.runner.group(sampler, task, setup.recipe.rollout.samples_per_task, setup.rules))[0]
