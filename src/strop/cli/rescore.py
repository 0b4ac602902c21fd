"""`strop rescore`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from strop.cli.options import AsJson, Overrides, prints_to_stderr


def rescore(
    run: Path,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(help="Only this step's episodes.")] = None,
    evaluation: Annotated[bool, typer.Option("--eval", help="Those of evaluations, and not of training.")] = False,
    as_json: AsJson = False,
) -> None:
    """Grade a run's stored episodes again, and list the verdicts that change. The run stays as it is."""
    from strop.evaluation.rescore import describe, rescore

    with prints_to_stderr():
        report = rescore(run, overrides or (), evaluation, step)
    print(json.dumps(report) if as_json else describe(report))
