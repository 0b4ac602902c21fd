"""What every command that loads a model stands on: a display, a place for the parts, and an event loop."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from functools import partial
from typing import TypeVar

import torch
import transformers

from strop.errors import InputError, RunError
from strop.runs import checkpoints
from strop.runs.checkpoints import Checkpoint
from strop.runs.folder import RunFolder
from strop.training import resume, stopping
from strop.training.display import Display
from strop.training.parts import Parts
from strop.training.recipe import Recipe
from strop.training.setup import Setup

T = TypeVar("T")
MakeParts = Callable[[Setup], Parts]


@contextlib.contextmanager
def session() -> Iterator[Display]:
    bars = transformers.utils.logging
    with contextlib.ExitStack() as stack:
        if bars.is_progress_bar_enabled():  # they would come with every checkpoint
            stack.callback(bars.enable_progress_bar)
            bars.disable_progress_bar()
        try:
            yield stack.enter_context(Display().open())
        except torch.OutOfMemoryError as error:
            cures = "`learner.micro_batch_tokens` or the context, or set `model.lora` or `learner.offload`"
            raise RunError(f"The device ran out of memory. Lower {cures}.\n{error}") from None


@contextlib.contextmanager
def placing(recipe: Recipe) -> Iterator[MakeParts]:
    if not recipe.cluster:
        yield Parts
        return
    try:
        from strop.cluster.connection import Connection
    except ImportError as error:
        raise InputError(f"cluster: it needs the extra `cluster`: pip install '.[cluster]' ({error})") from None
    from strop.training.cluster_parts import ClusterParts

    with contextlib.closing(Connection(recipe.cluster, recipe.device)) as connection:
        yield partial(ClusterParts, connection)


def run_with(parts: Parts, work: Callable[[], Awaitable[T]]) -> T:
    async def main() -> T:
        async with parts.running():
            return await work()

    return stopping.run(main())


def trained_setup(recipe: Recipe, run: RunFolder | None, step: int | None) -> tuple[Setup, Checkpoint | None]:
    """For using the recipe's model, or a run's checkpoint, without training it."""
    if step is not None and not run:
        raise InputError("Only a run folder has steps to choose from, and this is a recipe.")
    checkpoint = checkpoints.choose(run, step) if run else None
    if checkpoint and not recipe.model.lora:  # the model that it started from is not needed, and may be gone
        recipe = recipe.model_copy(update={"model": recipe.model.model_copy(update={"path": str(checkpoint.model)})})
    setup = Setup(recipe, run)
    if run:
        resume.check_base(run, setup)
    return setup, checkpoint
