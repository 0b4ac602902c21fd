"""`strop view`."""

from pathlib import Path
from typing import Annotated

import typer

from strop.cli.options import LOOPBACK, Host, Port


def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")], port: Port = 8080, host: Host = LOOPBACK
) -> None:
    """Look at the curves and episodes of runs in a browser, also while they train."""
    from strop.serving.commands import view

    view(runs, host, port)
