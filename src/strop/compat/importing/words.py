"""Bash's expansions: quotes, variables, command substitution, arithmetic and word splitting.

What cannot be known without running something stays in the text as a marker. See `unknowns.py`.
"""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable
from typing import Any

from tree_sitter import Node

from strop.compat.importing.syntax import text_of
from strop.compat.importing.unknowns import unknown, unset, unset_as_empty, why_unknown

# While a word is being expanded, these control characters remember how its parts were quoted.
_BREAK = "\1"
"""The boundary between two words."""
_QUOTED = "\3"
"""Marks a word that was quoted, and so counts even if it is empty."""
_SPACE = "\4"
"""A quoted space, at which words are not split."""
_UNQUOTED = str.maketrans({_QUOTED: None, _SPACE: " "})

_ESCAPE = r"\\(.)|\\\n"
_ESCAPE_IN_QUOTES = r'\\([$`"\\])|\\\n'
_LITERAL_REPLACEMENT = re.compile(r"""\$\{\w+//?((?:\\.|[^/\\$"'*?[#%])+)(?:/((?:\\.|[^\\$"'&])*))?\}""")
"""`${name/old/new}` or `${name//old/new}`, without wildcards or expansions inside."""
_QUOTED_LIST = re.compile(r'"\$(@|\{@\}|\{\w+\[@\]\})"')
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution")
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda left, right: int(left / right),
    ast.Mod: operator.mod,
    ast.Pow: lambda base, exponent: base ** min(exponent, 64),
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


class Expander:
    """Turns the words of a syntax tree into the text that bash would make of them.

    Every variable is a list, with one element unless it is an array. `output_of` interprets a `$(...)`.
    """

    def __init__(self, variables: dict[str, list[str]], output_of: Callable[[Node], str]) -> None:
        self._variables = variables
        self._output_of = output_of

    def split(self, nodes: list[Node]) -> list[str]:
        """Expand with word splitting, as for a command's arguments or an array's elements."""
        words = []
        for node in nodes:
            if node.type != "comment":
                words += self._expanded(node, splits=True).split(_BREAK)
        return [word.translate(_UNQUOTED) for word in words if unset_as_empty(word)]

    def expand(self, node: Node | None) -> str:
        """Expand without word splitting, as for the value of an assignment."""
        if not node:
            return ""
        return self._expanded(node, splits=False).replace(_BREAK, " ").translate(_UNQUOTED)

    def arithmetic(self, node: Node) -> str:
        """Return the value of a `$((...))` or `((...))`."""
        source = self._as_python(node)
        if why_unknown(source):
            return source
        try:
            return str(_evaluate(ast.parse(source, mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            return _not_understood(node)

    def _expanded(self, node: Node, splits: bool) -> str:
        """Expand one node, and leave the control characters in."""
        text = text_of(node)
        match node.type:
            case "raw_string":
                return _QUOTED + text[1:-1].replace(" ", _SPACE)
            case "ansi_c_string":
                return unescape(text[2:-1])
            case "string":
                inside = self._concatenated(node, splits=False)
                if _QUOTED_LIST.fullmatch(text):  # a word for each element, and no word if there are none
                    return _QUOTED + inside.replace(_BREAK, _BREAK + _QUOTED) if inside else ""
                return _QUOTED + inside.replace(" ", _SPACE)
            case "concatenation" | "command_name":
                return self._concatenated(node, splits)
            case kind if kind in _EXPANSIONS:
                value = self._output_of(node).rstrip("\n") if kind == "command_substitution" else self._parameter(node)
                return re.sub(r"\s+", _BREAK, value) if splits else value
            case "arithmetic_expansion":
                return self.arithmetic(node)
            case "process_substitution" | "brace_expression":
                return _not_understood(node)
        home = (self._variables.get("HOME") or ["~"])[0]
        text = re.sub("^~(?=/|$)", lambda _: home, text)
        return _without_backslashes(text, _ESCAPE)

    def _concatenated(self, node: Node, splits: bool) -> str:
        """Expand a word of several parts, or the inside of double quotes.

        The text between the expansions is taken from the source, since the parser leaves some of it out.
        """
        is_quoted = node.type == "string"
        escape = _ESCAPE_IN_QUOTES if is_quoted else _ESCAPE
        source = node.text or b""
        position, end = (1, len(source) - 1) if is_quoted else (0, len(source))
        joined = ""
        for part in node.named_children if is_quoted else node.children:
            if part.type == "string_content":
                continue
            joined += _without_backslashes(source[position : part.start_byte - node.start_byte].decode(), escape)
            if is_quoted:  # the parser counts the space before an expansion as part of it
                text = text_of(part)
                joined += text.removesuffix(text.lstrip())
            joined += self._expanded(part, splits)
            position = part.end_byte - node.start_byte
        return joined + _without_backslashes(source[position:end].decode(), escape)

    def _parameter(self, node: Node) -> str:
        """Expand a `$name` or a `${...}`."""
        parts = node.children[1:-1] if node.type == "expansion" else node.children[1:]
        is_length = len(parts) > 1 and parts[0].type == "#"
        variable, *modifier = parts[1:] if is_length else parts
        name, _, index = text_of(variable).removesuffix("]").partition("[")
        values = self._values(name, index)
        separator = _BREAK if "@" in (name, index) else " "
        value = separator.join(values or ())
        if is_length:
            return str(len(values or ()) if index in ("@", "*") else len(value))
        if not modifier:
            is_list = bool({name, index} & {"@", "*"})
            return value if values is not None or is_list else unset(node, name)
        sign = text_of(modifier[0])
        operand = modifier[1:]
        if sign.removeprefix(":") in ("-", "=", "+", "?"):
            # With a colon, an empty variable counts as one that is not set.
            is_set = bool(unset_as_empty(value)) if sign.startswith(":") else values is not None
            uses_operand = is_set if sign.endswith("+") else not is_set
            if not uses_operand:
                return value
            alternative = self._operand(node, operand)
            if sign.endswith("="):
                self._variables[name] = [alternative.translate(_UNQUOTED)]
            return unset(node, name) if sign.endswith("?") else alternative
        value = unset_as_empty(value)
        return value if why_unknown(value) else self._edited(node, value, sign, operand)

    def _values(self, name: str, index: str) -> list[str] | None:
        """Return the elements that `name[index]` stands for, or None if it is not set."""
        if name in ("@", "*"):
            return self._variables["@"]
        if name == "#":
            return [str(len(self._variables["@"]))]
        if name.isdecimal() and name != "0":
            return self._variables["@"][int(name) - 1 : int(name)] or None
        values = self._variables.get(name)
        if values is None or index in ("@", "*"):
            return values
        if not re.fullmatch(r"-?\d*", index):
            return None
        return values[int(index or 0) :][:1]

    def _operand(self, node: Node, parts: list[Node]) -> str:
        """Expand what follows the sign in a `${...}`, such as a default or a pattern."""
        if not parts:
            return ""
        source = node.text or b""
        position = parts[0].start_byte
        joined = ""
        for part in parts:
            joined += source[position - node.start_byte : part.start_byte - node.start_byte].decode()
            joined += self._expanded(part, splits=False)
            position = part.end_byte
        return joined

    def _edited(self, node: Node, value: str, sign: str, operand: list[Node]) -> str:
        """Apply a `${...}` that removes a prefix or suffix, replaces text or changes case."""
        pattern = self._operand(node, operand).translate(_UNQUOTED)
        cuts = range(len(value) + 1)
        if sign in ("#", "##"):
            prefix_ends = [cut for cut in cuts if fnmatch.fnmatchcase(value[:cut], pattern)] or [0]
            return value[max(prefix_ends) :] if sign == "##" else value[min(prefix_ends) :]
        if sign in ("%", "%%"):
            suffix_starts = [cut for cut in cuts if fnmatch.fnmatchcase(value[cut:], pattern)] or [len(value)]
            return value[: min(suffix_starts)] if sign == "%%" else value[: max(suffix_starts)]
        if replacement := _LITERAL_REPLACEMENT.fullmatch(text_of(node)):
            old, new = (re.sub(r"\\(.)", r"\1", text or "") for text in replacement.groups())
            return value.replace(old, new, -1 if sign == "//" else 1)
        if sign in (",,", "^^"):
            return value.lower() if sign == ",," else value.upper()
        return _not_understood(node)

    def _as_python(self, node: Node) -> str:
        """Return an arithmetic expression as Python source, with the values of its variables filled in."""
        if node.type == "variable_name":
            value = "".join(self._values(text_of(node), "") or ())
            return f"({unset_as_empty(value) or 0})"
        if node.type in _EXPANSIONS:
            return f"({self.expand(node)})"
        if node.children:
            return " ".join(map(self._as_python, node.children))
        return text_of(node).removeprefix("$")


def unescape(text: str) -> str:
    """Resolve the commonest backslash escapes of `$'...'` and `echo -e`."""
    return re.sub(r"\\([nt\\'])", lambda escape: {"n": "\n", "t": "\t"}.get(escape[1], escape[1]), text)


def _without_backslashes(text: str, escape: str) -> str:
    return re.sub(escape, lambda found: found[1] or "", text)


def _not_understood(node: Node) -> str:
    return unknown(node, f"`{text_of(node)}` is not understood")


def _evaluate(expression: ast.AST) -> int:
    """Compute with integers as bash does. Anything but numbers and operators raises a ValueError."""
    match expression:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return -_evaluate(operand)
        case ast.BinOp(left, operation, right) | ast.Compare(left, [operation], [right]):
            return int(_OPERATORS[type(operation)](_evaluate(left), _evaluate(right)))
    raise ValueError
