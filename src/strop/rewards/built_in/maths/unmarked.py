"""Finds the answer of a reply that marks none: its last number, unless that is only a piece of a formula."""

import re

from strop.rewards.built_in.maths.notation import SCALE_WORD, plain_signs, without_fonts
from strop.rewards.built_in.maths.units import is_known

_DIGITS = r"(?:\d{1,3}(?:(?:,|\{,\}|\\,|,\\!)\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
_POWER = r"\s?\^\s?(?:-?\d+(?:\.\d+)?|\{-?\d+\})"
_DECIMAL = rf"{_DIGITS}(?:[eE][-+]?\d+|\s?(?:\\times|\\cdot|[x*])\s*10{_POWER})?(?:{_POWER}|\s?/\s?-?\d+(?:\.\d+)?)*"
_CONSTANT = r"(?:\\sqrt\s?(?:\{\d+\}|\d+)|\\pi\b)"
_TERM = rf"(?:{_DECIMAL}(?:\s?{_CONSTANT})?|{_CONSTANT})"
_FRACTION = rf"\\[dt]?frac\s?(?:\{{-?{_TERM}\}}\s?\{{{_TERM}\}}|\d\d)(?:\s?{_CONSTANT})?"
# A minus counts only where it cannot be a hyphen or a subtraction.
_NUMBER = re.compile(
    rf"(?:(?<![\w)}}])-\\?\$?)?(?:\d{{1,2}}:[0-5]\d(?!\d)|(?:\d+ ?)?{_FRACTION}|\d+ \d+/\d+|{_TERM})"
    rf"(?:\\?%| {SCALE_WORD}\b)?"
)
_UNIT = re.compile(r" ?([a-zA-Z]+)(?:/[a-z]+)?(?:\^(?:[23]|\{[23]\}))?(?![\w'])")
_OPERAND = r"(?:[\d)}%]|\b[a-zA-Z]\b)"
_OPERATOR = r"(?:[-+*/]|\\(?:times|cdot|div|pm|[lg]eq?|neq?)\b|(?<= )[<>x](?= ))"
_FORMULA_BEFORE = re.compile(
    rf"(?:{_OPERAND} *{_OPERATOR} *(?:\\?\$|\()?|[\^_{{]|(?:\\[a-z]+|\b[a-z]|sqrt)\(|\\(?:sin|cos|tan|ln|log) ?)$"
)
_FORMULA_AFTER = re.compile(rf"[a-z]? *{_OPERATOR} *(?:[a-z]\b|\\|\()|\^(?!\{{?\\circ)|[xyz]\b|\}}")
_BETWEEN_ENTRIES = re.compile(r"\$?(?:,? (?:and|or)| [a-z]+ or|,|;) ?(?:[a-z] ?= ?)?\\?\$?")
_CONTEXT = 24
"""How many characters on each side of a number show what it is part of."""


def last_number(reply: str) -> str:
    """Return the last number with its unit, or the whole list that it ends. For a piece of a formula, return "".

    A formula is not worked out, since a reply that only repeats "What is 2 + 3?" has not answered it.
    """
    text = without_fonts(plain_signs(reply))
    spans = _numbers_with_units(text)
    if not spans:
        return ""
    start, end = spans.pop()
    after = text[end : end + _CONTEXT]
    ends_a_clause = not re.match(r"\$? +[a-zA-Z]", after)  # unlike the 18 of "On day 3, 18 eggs are left"
    while spans:
        between = text[spans[-1][1] : start]
        if not _BETWEEN_ENTRIES.fullmatch(between) or not (ends_a_clause or re.search(r"\bor\b", between)):
            break
        start, _ = spans.pop()
    is_a_piece = _FORMULA_BEFORE.search(text[max(start - _CONTEXT, 0) : start]) or _FORMULA_AFTER.match(after)
    return "" if is_a_piece else text[start:end]


def _numbers_with_units(text: str) -> list[tuple[int, int]]:
    spans = []
    end = 0
    while number := _NUMBER.search(text, end):
        end = number.end()
        unit = _UNIT.match(text, end)
        if unit and is_known(unit[1]) and unit[1] != "in" and (len(unit[1]) > 1 or unit[0].startswith((" m", " g"))):
            end = unit.end()
        spans.append((number.start(), end))
    return spans
