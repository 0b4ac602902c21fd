"""Bash's expansions. What cannot be known without running something stays in the text, as a mark that says why."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable
from typing import Any

from tree_sitter import Node

_MARK = re.compile("\0([^\0]*)\0")
_UNSET = re.compile("\0[^\0]*\2is\2not\2set[^\0]*\0")
_BREAK = "\1"
"""Between two words."""
_QUOTED = "\3"
"""In a word that counts even if it is empty."""
_SPACE = "\4"
"""One that parts no words."""
_UNQUOTED = str.maketrans({_QUOTED: None, _SPACE: " "})
_REPLACEMENT = re.compile(r"""\$\{\w+//?((?:\\.|[^/\\$"'*?[#%])+)(?:/((?:\\.|[^\\$"'&])*))?\}""")
_LIST = re.compile(r'"\$(@|\{@\}|\{\w+\[@\]\})"')
_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda one, other: int(one / other),
    ast.Mod: operator.mod,
    ast.Pow: lambda one, other: one ** min(other, 64),
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}


def text_of(node: Node) -> str:
    return (node.text or b"").decode()


def unknown(node: Node, why: str) -> str:
    """It has no spaces, so that it stays within its word."""
    return "\0" + "\2".join(f"line {node.start_point.row + 1}: {why}".split()) + "\0"


def why_unknown(text: str) -> str | None:
    return found[1].replace("\2", " ") if (found := _MARK.search(text)) else None


def as_if_empty(text: str) -> str:
    """With nothing in the place of a variable that is not set."""
    return _UNSET.sub("", text)


def readable(text: str) -> str:
    return _MARK.sub("?", text)


class Words:
    def __init__(self, variables: dict[str, list[str]], output_of: Callable[[Node], str]) -> None:
        self.variables, self._output_of = variables, output_of

    def split(self, nodes: list[Node]) -> list[str]:
        """A command's arguments, or an array's elements."""
        words = (word for node in nodes if node.type != "comment" for word in self._expanded(node, True).split(_BREAK))
        return [word.translate(_UNQUOTED) for word in words if as_if_empty(word)]

    def whole(self, node: Node | None) -> str:
        return self._expanded(node, splits=False).replace(_BREAK, " ").translate(_UNQUOTED) if node else ""

    def _expanded(self, node: Node, splits: bool) -> str:
        text = text_of(node)
        match node.type:
            case "raw_string":
                return _QUOTED + text[1:-1].replace(" ", _SPACE)
            case "ansi_c_string":
                return escapes(text[2:-1])
            case "string":
                inside = self._joined(node, node.named_children, False, 1, r'\\([$`"\\])|\\\n')
                if _LIST.fullmatch(text):
                    return inside and _QUOTED + inside.replace(_BREAK, _BREAK + _QUOTED)
                return _QUOTED + inside.replace(" ", _SPACE)
            case "concatenation" | "command_name":
                return self._joined(node, node.children, splits, 0, r"\\(.)|\\\n")
            case "simple_expansion" | "expansion" | "command_substitution":
                value = self._output_of(node).rstrip("\n") if node.type[0] == "c" else self._parameter(node)
                return re.sub(r"\s+", _BREAK, value) if splits else value
            case "arithmetic_expansion":
                return self.arithmetic(node)
            case "process_substitution" | "brace_expression":
                return unknown(node, f"`{text}` is not understood")
        home = (self.variables.get("HOME") or ["~"])[0]
        return re.sub(r"\\(.)|\\\n", lambda found: found[1] or "", re.sub("^~(?=/|$)", lambda _: home, text))

    def _joined(self, node: Node, parts: list[Node], splits: bool, trim: int, escape: str) -> str:
        """Text between the expansions is taken from the source, since the parser leaves some of it out."""
        source, place, joined = node.text or b"", trim, ""
        for part in [*(each for each in parts if each.type != "string_content"), None]:
            start = part.start_byte - node.start_byte if part else len(source) - trim
            joined += re.sub(escape, lambda found: found[1] or "", source[place:start].decode())
            if part:
                space = re.match(r"\s*", text_of(part))[0] if trim else ""  # type: ignore[index]
                joined, place = joined + space + self._expanded(part, splits), part.end_byte - node.start_byte
        return joined

    def _parameter(self, node: Node) -> str:
        _, *parts = node.children[: -1 if node.type == "expansion" else None]
        is_length = len(parts) > 1 and parts[0].type == "#"
        named, *rest = parts[is_length:]
        name, _, index = text_of(named).removesuffix("]").partition("[")
        values = self._values(name, index)
        value = _BREAK.join(values or ()) if "@" in (name, index) else " ".join(values or ())
        if is_length:
            return str(len(values or ()) if index in ("@", "*") else len(value))
        if not rest:
            is_list = {name, index} & {"@", "*"}
            return value if values is not None or is_list else unknown(node, f"${name} is not set. Export it first")
        how, *given = rest
        if (kind := text_of(how)).removeprefix(":") in ("-", "=", "+", "?"):
            is_set = bool(as_if_empty(value)) if kind[0] == ":" else values is not None
            if is_set != (kind[-1] == "+"):
                return value
            other = self._joined_parts(node, given)
            if kind[-1] == "=":
                self.variables[name] = [other.translate(_UNQUOTED)]
            return unknown(node, f"${name} is not set. Export it first") if kind[-1] == "?" else other
        if kind[-1] == "+" or why_unknown(value := as_if_empty(value)):
            return value
        return self._edited(node, value, kind, given)

    def _values(self, name: str, index: str) -> list[str] | None:
        if name in ("@", "*", "#") or (name.isdecimal() and name != "0"):
            given = self.variables["@"]
            if name.isdecimal():
                return given[int(name) - 1 : int(name)] or None
            return [str(len(given))] if name == "#" else given
        values = self.variables.get(name)
        if values is None or index in ("@", "*"):
            return values
        return values[int(index or 0) :][:1] if re.fullmatch(r"-?\d*", index) else None

    def _joined_parts(self, node: Node, parts: list[Node]) -> str:
        if not parts:
            return ""
        source, place, joined = node.text or b"", parts[0].start_byte, ""
        for part in parts:
            gap = source[place - node.start_byte : part.start_byte - node.start_byte].decode()
            joined, place = joined + gap + self._expanded(part, False), part.end_byte
        return joined

    def _edited(self, node: Node, value: str, kind: str, given: list[Node]) -> str:
        pattern = self._joined_parts(node, given).translate(_UNQUOTED)
        cuts = range(len(value) + 1)
        if kind in ("#", "##"):
            fitting = [each for each in cuts if fnmatch.fnmatchcase(value[:each], pattern)] or [0]
            return value[fitting[-(kind == "##")] :]
        if kind in ("%", "%%"):
            fitting = [each for each in cuts if fnmatch.fnmatchcase(value[each:], pattern)] or [len(value)]
            return value[: fitting[-(kind == "%")]]
        if plain := _REPLACEMENT.fullmatch(text_of(node)):
            old, new = (re.sub(r"\\(.)", r"\1", each or "") for each in plain.groups())
            return value.replace(old, new, -1 if kind == "//" else 1)
        if kind in (",,", "^^"):
            return value.lower() if kind == ",," else value.upper()
        return unknown(node, f"`{text_of(node)}` is not understood")

    def arithmetic(self, node: Node) -> str:
        def flat(part: Node) -> str:
            if part.type == "variable_name":
                return f"({as_if_empty(''.join(self._values(text_of(part), '') or ())) or 0})"
            if part.type in ("simple_expansion", "expansion", "command_substitution"):
                return f"({self.whole(part)})"
            return " ".join(map(flat, part.children)) if part.children else text_of(part).removeprefix("$")

        def value(part: ast.AST) -> int:
            match part:
                case ast.Constant(int(number)):
                    return number
                case ast.UnaryOp(ast.USub(), operand):
                    return -value(operand)
                case ast.BinOp(left, how, right) | ast.Compare(left, [how], [right]):
                    return int(_OPERATORS[type(how)](value(left), value(right)))
            raise ValueError

        if why_unknown(source := flat(node)):
            return source
        try:
            return str(value(ast.parse(source, mode="eval").body))
        except (SyntaxError, ValueError, KeyError, ArithmeticError):
            return unknown(node, f"`{text_of(node)}` is not understood")


def escapes(text: str) -> str:
    return re.sub(r"\\([nt\\'])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)
