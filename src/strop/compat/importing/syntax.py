"""A bash script as a tree."""

import re
from pathlib import Path

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from strop.errors import InputError, shorten


def read(path: Path) -> Node:
    try:
        text = path.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise InputError(f"cannot read {path}: {error}") from None
    node = root = _parsed(text)
    while node.has_error and (inner := next((each for each in node.children if each.has_error), None)):
        node = inner
    if root.has_error:
        line = text.split("\n")[node.start_point.row].strip()
        raise InputError(f"{path.name} line {node.start_point.row + 1}: `{shorten(line, 80)}` is not understood")
    return root


def _parsed(text: str) -> Node:
    """The parser ends a word too early in two cases, which are spelt otherwise for it. Lines keep their numbers."""
    parser = Parser(Language(tree_sitter_bash.language()))
    source = re.sub(r"(?m)^[^#\n]*\S\\\n\S(?:.*\S\\\n\S)*.*", _unwrapped, text).encode()
    root = parser.parse(source).root_node

    def braced(found: re.Match[bytes]) -> bytes:
        node = root.descendant_for_byte_range(found.start(), found.start() + 1)
        return b"${%s}" % found[1] if node and node.type == "$" else found[0]

    return parser.parse(re.sub(rb"\$([A-Za-z_]\w*)", braced, source)).root_node


def _unwrapped(found: re.Match[str]) -> str:
    text, joins = re.subn(r"(?<=\S)\\\n(?=\S)", "", found[0])
    return text[:-1] + "\\\n " * joins + "\\" if text.endswith(" \\") else text + "\n" * joins
