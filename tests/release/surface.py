"""The public surface of the strop that is imported, as lists of names."""

import dataclasses
import importlib
import inspect
import re
import typing

import pydantic
import typer.main

import strop
from strop.cli.main import app
from strop.config.recipe_files import BUILT_IN, built_in_recipes
from strop.episodes import episode
from strop.settings import ByUse


def surface():
    """All but the metrics and the routes, which take a run and a server."""
    records = (episode.Episode, episode.Segment, episode.Call, strop.ToolResult)
    functions = (strop.train, strop.evaluate, strop.load_episodes, strop.Recipe.load)
    names = {
        "commands": _commands(typer.main.get_command(app), "strop"),
        "recipe keys": _keys(strop.Recipe, ""),
        "recipes": built_in_recipes(),
        "strop.__all__": strop.__all__,
        "arguments": (f"{each.__name__}({name})" for each in functions for name in inspect.signature(each).parameters),
        "fields": (f"{kind.__name__}.{field.name}" for kind in records for field in dataclasses.fields(kind)),
        "recipe code": _recipe_code(),
    }
    return {kind: sorted(set(found)) for kind, found in names.items()}


def _commands(command, name):
    yield name
    for parameter in command.params:
        yield from (f"{name} {flag}" for flag in parameter.opts if flag.startswith("-"))
    for word, subcommand in getattr(command, "commands", {}).items():
        yield from _commands(subcommand, f"{name} {word}")


def _keys(annotation, key):
    """Each key below `key`, and each word that one may be set to."""
    if isinstance(annotation, ByUse):
        yield from _keys(annotation.default, key)
        for use, (section, _) in annotation.built_in.items():
            yield from _keys(section, f"{key}[{use}]")
    elif typing.get_origin(annotation) is typing.Literal:
        yield from (f"{key}={word}" for word in typing.get_args(annotation))
    elif inspect.isclass(annotation) and issubclass(annotation, pydantic.BaseModel):
        old_spellings = getattr(annotation, "old_spellings", {})
        fields = annotation.model_fields | {old: annotation.model_fields[new] for old, new in old_spellings.items()}
        for name, field in fields.items():
            yield (inner := f"{key}.{name}".lstrip("."))
            for part in (field.annotation, *field.metadata):
                yield from _keys(part, inner)
    else:
        for part in typing.get_args(annotation):
            yield from _keys(part, key)


def _recipe_code():
    """The functions that recipes can name, with their arguments."""
    for file in BUILT_IN.glob("[a-z]*.py"):
        module = importlib.import_module(f"strop.recipes.{file.stem}")
        for name, function in inspect.getmembers(module, inspect.isfunction):
            if function.__module__ == module.__name__ and re.match("[a-z]", name):
                yield (path := f"{module.__name__}:{name}")
                yield from (f"{path}({argument})" for argument in inspect.signature(function).parameters)
