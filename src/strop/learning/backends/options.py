"""Checks `learner.options`, which go to a back end's package under its own names, against that package's signatures."""

import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from strop.errors import InputError, did_you_mean
from strop.learning.backend import Job

SET_BY_STROP = "strop sets it, from the model or from the recipe's own keys"
UNTRIED = "strop has not been run with it"


def check_options(job: Job, receivers: Collection[Callable[..., Any]], refused: Mapping[str, str]) -> None:
    """Raise an InputError for an option that is refused, unknown or of the wrong type.

    `receivers` are the functions and classes that get the options. `refused` maps those that cannot be set to why not.
    """
    known: dict[str, inspect.Parameter] = {}
    for receiver in receivers:
        known |= parameters_of(receiver)
    for name, value in job.settings.options.items():
        if name in refused:
            raise InputError(f"learner.options.{name} cannot be set: {refused[name]}")
        if name not in known:
            hint = did_you_mean(name, known.keys() - refused.keys())
            raise InputError(f"learner.options: {job.settings.use} has no option {name!r}. {hint}")
        default_type = type(known[name].default)
        if default_type in (bool, int, float):
            try:
                TypeAdapter(default_type).validate_python(value, strict=True)
            except ValidationError as error:
                raise InputError(f"learner.options.{name}: {error.errors()[0]['msg']}, not {value!r}") from None


def options_for(receiver: Callable[..., Any], options: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of the options that this function or class takes."""
    known = parameters_of(receiver)
    return {name: value for name, value in options.items() if name in known}


def because(reason: str, names: str) -> dict[str, str]:
    """Return entries for a table of refused options: one reason for all of these space-separated names."""
    return dict.fromkeys(names.split(), reason)


def parameters_of(receiver: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """Return the parameters of a function or class by name, without any `**kwargs`."""
    parameters = inspect.signature(receiver).parameters
    return {name: parameter for name, parameter in parameters.items() if parameter.kind != parameter.VAR_KEYWORD}
