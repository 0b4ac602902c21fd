"""Derives a tool's JSON schema from its function's type hints and docstring, and checks arguments against it.

The schema is part of the prompt. So the docstring and the argument names of a function that is offered as a tool, a
built-in one too, are text that the model is trained on.
"""

import functools
import inspect
import json
import typing
from collections.abc import Callable
from typing import Any

import docstring_parser
import pydantic

from strop.errors import InputError, shorten

Schema = dict[str, Any]


def tool_schema(name: str, description: str, parameters: Schema) -> Schema:
    """Return a tool's description in the form of OpenAI's API, which chat templates expect."""
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


class Signature:
    """A function's tool schema, and a check of the arguments that the policy writes for it."""

    def __init__(self, name: str, function: Callable[..., Any], skip_self: bool = False) -> None:
        try:
            self._model = _arguments_model(function, skip_self)
            parameters = _without_titles(self._model.model_json_schema())
        except (pydantic.PydanticUserError, NameError, TypeError, ValueError) as error:
            raise InputError(f"tools: the arguments of {name} have no JSON schema: {error}") from None
        doc = docstring_parser.parse(inspect.getdoc(_underlying(function)) or "")
        properties = parameters["properties"]
        for described in doc.params:
            if described.arg_name in properties and described.description:
                properties[described.arg_name].setdefault("description", described.description)
        del parameters["additionalProperties"]
        parameters = {"type": "object", **parameters}
        self.schema = tool_schema(name, (doc.description or "").strip(), parameters)

    def problem(self, arguments: dict[str, Any]) -> str | None:
        """Return what is wrong with these arguments, in words for the policy, or None if they fit."""
        try:
            self._model.model_validate_json(json.dumps(arguments))
        except pydantic.ValidationError as error:
            problems = [f"{'.'.join(map(str, detail['loc']))}: {detail['msg']}" for detail in error.errors()[:3]]
            return shorten("; ".join(problems), 400)
        return None


def with_json_arguments(function: Callable[..., Any], **hidden: Any) -> Callable[..., Any]:
    """Wrap a function to take one dict of JSON values, which reach it as its declared types, such as enums or dates.

    The `hidden` arguments are passed on as they are.
    """
    unbound = getattr(function, "__func__", None)
    model = _arguments_model(unbound or function, skip_self=unbound is not None)

    def call(arguments: dict[str, Any]) -> Any:
        values = model.model_validate_json(json.dumps(arguments))
        given = {field.alias or key: getattr(values, key) for key, field in model.model_fields.items()}
        return function(**given, **hidden)

    return call


def _underlying(function: Any) -> Any:
    """Return the function that carries the hints and the docstring of a partial or a callable object."""
    function = getattr(function, "func", function)
    return function if inspect.isroutine(function) else type(function).__call__


_models: dict[int, tuple[Any, type[pydantic.BaseModel]]] = {}
"""Argument models by their function's id, since a callable object need not be hashable. Each is stored with its
function, which keeps the id from being used again."""


def _arguments_model(function: Callable[..., Any], skip_self: bool) -> type[pydantic.BaseModel]:
    if id(function) not in _models:
        _models[id(function)] = function, _new_arguments_model(function, skip_self)
    return _models[id(function)][1]


def _new_arguments_model(function: Callable[..., Any], skip_self: bool) -> type[pydantic.BaseModel]:
    """Return a pydantic model with a field for each parameter, apart from those that a partial has fixed."""
    hints = typing.get_type_hints(_underlying(function), include_extras=True)
    fixed = function.keywords if isinstance(function, functools.partial) else {}
    parameters = list(inspect.signature(function).parameters.values())
    if skip_self:
        parameters = parameters[1:]
    fields: dict[str, Any] = {}
    for index, parameter in enumerate(parameters):
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise TypeError(f"a model can only pass arguments by name, which {parameter} does not allow")
        if parameter.name not in fixed:
            # Aliases let an argument have any name, also one that pydantic keeps for itself, such as `schema`.
            hint = typing.Annotated[hints.get(parameter.name, Any), pydantic.Field(alias=parameter.name)]  # type: ignore[valid-type]
            default = ... if parameter.default is parameter.empty else parameter.default
            fields[f"field_{index}"] = (hint, default)
    config = pydantic.ConfigDict(extra="forbid", coerce_numbers_to_str=True)
    return pydantic.create_model("Arguments", __config__=config, **fields)


def _without_titles(schema: Any) -> Any:
    """Remove pydantic's titles, which only repeat the names and would cost tokens in every prompt."""
    if isinstance(schema, list):
        return [_without_titles(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: value if key in ("default", "const", "enum", "examples") else _without_titles(value)
        for key, value in schema.items()
        if not (key == "title" and isinstance(value, str))
    }
