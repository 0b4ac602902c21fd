"""Checks of `learner.options`, which go to a back end under its own names."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from strop.errors import InputError, did_you_mean
from strop.learning.rank import Job


def check_options(job: Job, takers: Collection[Callable[..., Any]], withheld: Mapping[str, str]) -> None:
    """`takers` are the functions and classes that get them. `withheld` says why some cannot be set."""
    known = {name: each for taker in takers for name, each in arguments(taker).items()}
    for name, value in job.settings.options.items():
        if name in withheld:
            raise InputError(f"learner.options.{name} cannot be set: {withheld[name]}")
        if name not in known:
            hint = did_you_mean(name, known.keys() - withheld.keys())
            raise InputError(f"learner.options: {job.settings.use} has no option {name!r}. {hint}")
        if (kind := type(known[name].default)) in (bool, int, float):
            try:
                TypeAdapter(kind).validate_python(value, strict=True)
            except ValidationError as error:
                raise InputError(f"learner.options.{name}: {error.errors()[0]['msg']}, not {value!r}") from None


def options_for(taker: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    known = arguments(taker)
    return {name: value for name, value in options.items() if name in known}


def because(reason: str, names: str) -> dict[str, str]:
    return dict.fromkeys(names.split(), reason)


def arguments(taker: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    return {name: each for name, each in inspect.signature(taker).parameters.items() if each.kind != each.VAR_KEYWORD}


OURS = "strop sets it, from the model or from the recipe's own keys"
UNTRIED = "strop has not been run with it"
