"""Bash's `[ ... ]` and `[[ ... ]]`, as far as they look only at text."""

import fnmatch
import operator
import re

from tree_sitter import Node

from strop.compat.importing.words import Words, as_if_empty, text_of, why_unknown

_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}

Status = bool | None
"""Whether a command succeeds. None if only running it would tell."""


def holds(node: Node, expander: Words) -> Status:
    kinds = [text_of(each) for each in node.children]
    if node.type == "parenthesized_expression":
        return holds(node.named_children[0], expander)
    if node.type == "unary_expression" and kinds[0] == "!":
        return None if (status := holds(node.children[1], expander)) is None else not status
    if node.type == "binary_expression" and kinds[1] in ("&&", "||", "-a", "-o"):
        statuses, decisive = [holds(each, expander) for each in node.children[::2]], kinds[1] in ("||", "-o")
        return decisive if decisive in statuses else None if None in statuses else not decisive
    is_plain = not node.type.endswith("_expression")
    words = [as_if_empty(expander.whole(each)) for each in ([node] if is_plain else node.children)]
    match [] if any(map(why_unknown, words)) else words:
        case [value] | ["-n", value]:
            return bool(value)
        case ["-z", value]:
            return not value
        case [value, "=" | "==" | "!=" as how, pattern]:
            return (value == pattern or fnmatch.fnmatchcase(value, pattern)) != (how == "!=")
        case [one, how, other] if how in _COMPARISONS and all(re.fullmatch(r"-?\d+", each) for each in (one, other)):
            return bool(_COMPARISONS[how](int(one), int(other)))
    return None  # such as whether a file is there, which must not matter
