"""The `strop` command. Each subcommand imports what it needs, so that `--help` answers at once."""

import contextlib
import json
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from strop.errors import InputError, Outage, RunError

if TYPE_CHECKING:
    from strop.config.recipe import Recipe
    from strop.runs.folder import RunFolder

app = typer.Typer(
    help="Train language models to use tools, by reinforcement learning.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

tools_app = typer.Typer(help="Tools on their own.", no_args_is_help=True, rich_markup_mode=None)
app.add_typer(tools_app, name="tools")

_RECIPE = typer.Argument(metavar="RECIPE", help="A YAML file, or a built-in name such as `calculator`.")
RecipeName = Annotated[str, _RECIPE]
Overrides = Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as train.steps=5.")]
Step = Annotated[int | None, typer.Option(help="The checkpoint's step. By default the last.")]
RecipeOrRun = Annotated[str, typer.Argument(metavar="RECIPE_OR_RUN", help="A recipe, or a run folder.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print everything, as JSON.")]
Port = Annotated[int, typer.Option(help="0 takes any that is free.")]
Host = Annotated[str, typer.Option(help="Any but loopback needs a secret in STROP_TOKEN.")]
_LOOPBACK = "127.0.0.1"


@app.command()
def train(recipe: Annotated[str | None, _RECIPE] = None, overrides: Overrides = None) -> None:
    """Train. The same command resumes. Without a recipe, list the built-in ones."""
    if recipe is None:
        return _list_recipes()
    from strop.config.recipe import Recipe

    _train(Recipe.load(recipe, *overrides or ()))


def _list_recipes() -> None:
    from strop.config.recipe_files import BUILT_IN, built_in_recipes

    for name, path in built_in_recipes().items():
        print(f"{name:16}{path.read_text(encoding='utf-8').splitlines()[0].removeprefix('# ')}")
    print("\n`calculator` and `pictures` have been trained to their ends. The others run, but have not been trained to")
    print(f"the published scores that they follow. Start one with `strop train NAME`, or copy it from {BUILT_IN}")


@app.command()
def sft(recipe: RecipeName, overrides: Overrides = None) -> None:
    """Train on conversations. The same command resumes."""
    from strop.config import recipe_files
    from strop.config.recipe import Recipe

    loaded = recipe_files.load(Recipe, recipe, overrides or (), algorithm="sft")
    if not loaded.algorithm.is_supervised:
        raise InputError(f"The recipe's algorithm is {loaded.algorithm.use}. Remove that key, or use `strop train`.")
    _train(loaded)


def _train(recipe: "Recipe") -> None:
    from strop import api
    from strop.runtime import stopping

    try:
        api.train(recipe)
    except stopping.Stopped as stopped:
        raise typer.Exit(128 + stopped.signal_number) from None


@app.command()
def check(
    recipe: RecipeName,
    overrides: Overrides = None,
    gpu: Annotated[
        str | None, typer.Option(help="Plan for this card: h100, rtx4090, t4, or a size such as 24gb.")
    ] = None,
) -> None:
    """Validate a recipe and print its plan, without loading weights."""
    from strop.config.recipe import Recipe

    loaded = Recipe.load(recipe, *overrides or ())
    from strop.runtime.check import check

    check(loaded, gpu)


@app.command()
def doctor(as_json: AsJson = False) -> None:
    """Try the fast paths, the sandbox and the optional parts on this machine, and print the cure for what fails."""
    from strop.doctor.report import as_text, examine

    with contextlib.redirect_stdout(sys.stderr):
        report = examine()
    print(json.dumps(report) if as_json else as_text(report))


@app.command("eval")
def evaluate(
    recipe: RecipeOrRun,
    overrides: Overrides = None,
    step: Step = None,
    against: Annotated[str | None, typer.Option(help="Another run or recipe, to compare with task by task.")] = None,
    against_step: Step = None,
    output: Annotated[Path | None, typer.Option(help="A new folder for the episodes, to view or compare.")] = None,
    as_json: AsJson = False,
) -> None:
    """Evaluate a recipe's model, a run's checkpoint or an API. The same command resumes."""
    from strop.reporting.terminal import describe_comparison, describe_evaluation, printable
    from strop.runs.folder import RunFolder
    from strop.runtime import stopping

    if against_step is not None and not against:
        raise InputError("--against-step needs --against.")
    is_stored = RunFolder(Path(recipe)).is_evaluation
    sides = [(*_source(recipe, () if is_stored else overrides or ()), step)]
    if against:
        shared = [each for each in overrides or () if not each.startswith(("eval.endpoint", "model=", "model."))]
        is_stored = RunFolder(Path(against)).is_evaluation
        sides.append((*_source(against, [] if is_stored else shared), against_step))
    if overrides and all(run and run.is_evaluation for _, run, _ in sides):
        raise InputError("A stored evaluation is not played again, so it takes no overrides.")
    from strop.evaluation.evaluate import evaluate_all

    with contextlib.redirect_stdout(sys.stderr):  # what the user's code prints must not spoil the JSON
        try:
            metrics = evaluate_all(sides, output)
        except stopping.Stopped as stopped:
            raise typer.Exit(128 + stopped.signal_number) from None
    print(
        json.dumps(metrics)
        if as_json
        else printable((describe_comparison if against else describe_evaluation)(metrics))
    )


def _source(name: str, overrides: Sequence[str], to_serve: bool = False) -> tuple["Recipe", "RunFolder | None"]:
    from strop.config.recipe import Recipe, ServedRecipe
    from strop.runs.folder import RunFolder

    run, loaded = RunFolder(Path(name)), (ServedRecipe if to_serve else Recipe).load(name, *overrides)
    if run.exists and any(each.partition("=")[0] in ("model", "model.path") for each in overrides):
        raise InputError("A run folder has its own weights. For another model, give the run's recipe.yaml.")
    return loaded, run if run.exists else None


@app.command()
def rescore(
    run: Path,
    overrides: Overrides = None,
    step: Annotated[int | None, typer.Option(help="Only this step's episodes.")] = None,
    evaluation: Annotated[bool, typer.Option("--eval", help="Those of evaluations, and not of training.")] = False,
    as_json: AsJson = False,
) -> None:
    """Grade a run's stored episodes again, and list the verdicts that change. The run stays as it is."""
    from strop.evaluation.rescore import describe, rescore

    with contextlib.redirect_stdout(sys.stderr):
        report = rescore(run, overrides or (), evaluation, step)
    print(json.dumps(report) if as_json else describe(report))


@app.command()
def view(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...")], port: Port = 8080, host: Host = _LOOPBACK
) -> None:
    """Look at the curves and episodes of runs in a browser, also while they train."""
    from strop.serving.commands import view

    view(runs, host, port)


@app.command()
def serve(
    recipe: RecipeOrRun, overrides: Overrides = None, step: Step = None, port: Port = 8000, host: Host = _LOOPBACK
) -> None:
    """Serve the agent, with its tools, behind an OpenAI-compatible API."""
    loaded, run = _source(recipe, overrides or (), to_serve=True)
    from strop.serving.commands import serve_agent

    serve_agent(loaded, run, step, host, port)


@app.command()
def export(run: Path, folder: Path, step: Step = None) -> None:
    """Write a run's checkpoint as a plain Hugging Face model folder."""
    from strop.runs import checkpoints
    from strop.runs.folder import RunFolder

    checkpoint = checkpoints.choose(RunFolder(run), step)
    from strop.runs.export import export

    export(checkpoint, folder)
    print(f"Exported step {checkpoint.step} of {run} to {folder}, and verified it by reloading.")


@app.command()
def init(folder: Path) -> None:
    """Write a starter project: a recipe, data, a tool and a reward."""
    from strop.config.recipe_files import BUILT_IN
    from strop.durable import writing

    files = sorted(path for path in (BUILT_IN / "starter").iterdir() if path.is_file())
    if taken := [path.name for path in files if (folder / path.name).exists()]:
        raise InputError(f"{folder} already has {', '.join(taken)}. Choose a new folder.")
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for path in files:
            shutil.copyfile(path, folder / path.name)
    print(f"Wrote {', '.join(path.name for path in files)}. Next:\n  strop check {folder / 'recipe.yaml'}")


@app.command("import-verl")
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


@tools_app.command("serve")
def serve_tools(
    words: Annotated[
        list[str],
        typer.Argument(metavar="NAME... [KEY=VALUE]...", help="Built-in tools, file.py:name, or a recipe's YAML file."),
    ],
    port: Port = 5000,
    host: Host = _LOOPBACK,
) -> None:
    """Serve tools over HTTP, for strop, VerlTool, Search-R1 and SandboxFusion clients."""
    from strop.serving.commands import serve_tools

    serve_tools([word for word in words if "=" not in word], [word for word in words if "=" in word], host, port)


def main() -> None:
    try:
        app()
    except (InputError, RunError, Outage) as error:
        from strop.reporting.terminal import printable

        print(f"Error: {printable(str(error))}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
