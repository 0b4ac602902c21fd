"""`strop check`."""

from typing import Annotated

import typer

import strop
from strop.cli.options import Overrides, RecipeName

Gpu = Annotated[str | None, typer.Option(help="Plan for this card: h100, rtx4090, t4, or a size such as 24gb.")]


def check(recipe: RecipeName, overrides: Overrides = None, gpu: Gpu = None) -> None:
    """Validate a recipe and print its plan, without loading weights."""
    loaded = strop.Recipe.load(recipe, *overrides or ())
    from strop.runtime.check import check

    check(loaded, gpu)
