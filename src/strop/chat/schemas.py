"""Writes a tool's schema out without `$ref`, which neither chat templates nor parsers of bare arguments follow."""

from typing import Any

_DEFINITIONS = ("$defs", "definitions")
_MAX_REFERENCES = 1000
"""A schema with more stays as it is: references to references can make a short one enormous."""


class _CannotInline(Exception):
    """The schema refers to itself, to another document, or too often."""


def without_references(parameters: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with each definition in the place of its references. A recursive one keeps them."""
    definitions = {
        f"#/{section}/{name}": definition
        for section in _DEFINITIONS
        if isinstance(parameters.get(section), dict)
        for name, definition in parameters[section].items()
    }
    if not definitions:
        return parameters
    followed: list[str] = []

    def inline(node: Any, enclosing: tuple[str, ...]) -> Any:
        if isinstance(node, list):
            return [inline(item, enclosing) for item in node]
        if not isinstance(node, dict):
            return node
        reference = node.get("$ref")
        if not isinstance(reference, str):
            return {key: inline(value, enclosing) for key, value in node.items()}
        followed.append(reference)
        if (
            not isinstance(definitions.get(reference), dict)
            or reference in enclosing
            or len(followed) > _MAX_REFERENCES
        ):
            raise _CannotInline
        beside = {key: value for key, value in node.items() if key != "$ref"}
        return inline(definitions[reference] | beside, (*enclosing, reference))

    try:
        inlined: dict[str, Any] = inline({key: parameters[key] for key in parameters if key not in _DEFINITIONS}, ())
    except (_CannotInline, RecursionError):
        return parameters
    return inlined


def as_shown(tool: dict[str, Any]) -> dict[str, Any]:
    """Return a tool as the model is shown it."""
    function = tool["function"]
    return tool | {"function": function | {"parameters": without_references(function["parameters"])}}
