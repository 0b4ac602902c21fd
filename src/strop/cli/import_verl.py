"""`strop import-verl`."""

from pathlib import Path
from typing import Annotated

import typer


def import_verl(
    words: Annotated[
        list[str], typer.Argument(metavar="SCRIPT [ARGUMENT]... | KEY=VALUE...", help="A launch script, or overrides.")
    ],
    output: Annotated[Path, typer.Option(help="The recipe to write.")],
    accept_unsupported: Annotated[
        bool, typer.Option("--accept-unsupported", help="Write it even if something else will be learned.")
    ] = False,
) -> None:
    """Write a recipe from a launch script of verl or VerlTool, without running the script."""
    from strop.compat.importing.command import import_verl

    import_verl(words, output, accept_unsupported)
