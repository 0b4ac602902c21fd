"""Turns rows into whole conversations, for supervised training."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from strop.data.images import illustrated
from strop.data.tasks import DataSettings, Task, tool_names, with_preamble
from strop.data.values import optional, required
from strop.errors import InputError, shorten


@dataclass(frozen=True)
class Conversation(Task):
    """Its `prompt` is all of its messages."""

    trained: list[int]
    """Which of them."""
    schemas: list[dict[str, Any]] | None
    """The row's own tools, in place of the recipe's."""
    thinking: bool | None


def conversation(row: dict[str, Any], origin: str, settings: DataSettings, folder: Path | None = None) -> Conversation:
    own = illustrated(
        _unpacked(required(row, settings.messages_field, "data.messages_field")), row, settings.images_field, folder
    )
    if any(message.get("weight", 1) not in (0, 1) for message in own):
        raise InputError("a message's weight must be 0 or 1")
    messages = with_preamble(own, settings)
    first = len(messages) - len(own) + (own[0]["role"] == "system")  # after the recipe's examples
    trained = [
        n for n, each in enumerate(messages) if n >= first and each["role"] == "assistant" and each.get("weight", 1)
    ]
    if not trained:
        raise InputError("it has no assistant's message to train on")
    if not trained[0]:
        raise InputError("it begins with the assistant's message, which answers nothing")
    tools = _unpacked(optional(row, settings.tools_field, "data.tools_field"))
    are_schemas = isinstance(tools, list) and any(isinstance(each, dict) for each in tools)
    schemas = [_schema(each) for each in tools or ()] if are_schemas else None
    names = None if are_schemas else tool_names(tools, settings)
    return Conversation(row, origin, messages, names, trained, schemas, _thinking(row, settings.thinking_field))


def _unpacked(value: Any) -> Any:
    """CSV cells, and many datasets, hold lists as JSON text."""
    if not (isinstance(value, str) and value.lstrip().startswith("[")):
        return value
    try:
        return json.loads(value)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{shorten(repr(value), 60)} is not valid JSON: {error}") from None


def _schema(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        parameters = function.get("parameters") or {"type": "object", "properties": {}}
        properties = parameters.get("properties", {}) if isinstance(parameters, dict) else None
        if isinstance(properties, dict) and all(isinstance(each, dict) for each in properties.values()):
            described = {"name": function["name"], "description": function.get("description") or ""}
            return {"type": "function", "function": described | {"parameters": parameters}}
    raise InputError(f"a tool needs a name, and its parameters as a JSON schema: {shorten(repr(tool))}")


def _thinking(row: dict[str, Any], field: str | None) -> bool | None:
    text = str(optional(row, field, "data.thinking_field")).lower()
    if text not in ("true", "false", "none", ""):
        raise InputError(f"the field {field!r} must be true or false")
    return {"true": True, "false": False}.get(text)
