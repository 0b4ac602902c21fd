"""The kinds of tool in OpenAI's Responses API, as the plain functions that chat templates know."""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import Field

from strop.apis.exchange import Json
from strop.apis.fields import MAX_ITEMS, Function, Part

log = logging.getLogger(__name__)

CUSTOM_ARGUMENT = "input"
"""A custom tool takes free text. The model gives it as a function's one argument, of this name."""


class _FunctionTool(Function):
    type: Literal["function"]


class _CustomTool(Function):
    type: Literal["custom"]
    format: Json | None = None

    def as_function(self) -> Function:
        argument = {"type": "string"}
        if grammar := (self.format or {}).get("definition"):
            argument["description"] = f"Text in this grammar:\n{grammar}"
        parameters = {"type": "object", "properties": {CUSTOM_ARGUMENT: argument}, "required": [CUSTOM_ARGUMENT]}
        # As a strict one, it makes a call without its text a malformed call.
        return Function(name=self.name, description=self.description, parameters=parameters, strict=True)


class _Namespace(Part):
    type: Literal["namespace"]
    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    tools: list[Annotated[_FunctionTool | _CustomTool, Field(discriminator="type")]] = Field(max_length=MAX_ITEMS)


class _WebSearch(Part):
    type: Literal["web_search", "web_search_preview"]


Tool = Annotated[_FunctionTool | _CustomTool | _Namespace | _WebSearch, Field(discriminator="type")]


@dataclass(frozen=True)
class OfferedTool:
    """A tool as the model is shown it, with what it takes to write its calls as the client expects them."""

    function: Function
    name: str
    namespace: str | None
    is_custom: bool

    def call_item(self, arguments: str) -> Json:
        """Return the fields of an output item for a call of this tool."""
        item: Json = {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})
        if self.is_custom:
            return item | {"type": "custom_tool_call", "input": json.loads(arguments)[CUSTOM_ARGUMENT]}
        return item | {"type": "function_call", "arguments": arguments}


def flat_name(namespace: str | None, name: str) -> str:
    """Return the name by which the model knows a tool. `functions` is the namespace of tools that have none."""
    return name if namespace in (None, "functions") else f"{namespace}__{name}"


def offered(tools: Sequence[Tool], namespace: str | None = None) -> Iterator[OfferedTool]:
    """Yield the tools that the client runs, outside their namespaces."""
    for tool in tools:
        if isinstance(tool, _Namespace):
            yield from offered(tool.tools, tool.name)
        elif isinstance(tool, _WebSearch):
            log.warning("A request offers `web_search`, which runs at OpenAI. The model is not shown it.")
        else:
            function = tool.as_function() if isinstance(tool, _CustomTool) else tool
            renamed = function.model_copy(update={"name": flat_name(namespace, tool.name)})
            yield OfferedTool(renamed, tool.name, namespace, isinstance(tool, _CustomTool))
