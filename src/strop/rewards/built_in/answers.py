"""Extracts the final answer from a reply: a marked one, a number or a code block."""

import re
from collections.abc import Iterator
from typing import Any

# A minus counts only where it cannot be a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d+)?(?:\s?[/^]\s?-?\d+(?:\.\d+)?)*%?"
)
_HEADING = re.compile(r"\**(?:\d+\.\s+\**)?[^\W\d_]{2,}[\s:]+\S")
_FENCE = re.compile(r"```([\w+#-]*)(?:[ \t]*\r?\n|(?<=\w) )(.*?)(?:^[ \t]*```|```\.?[ \t]*$)", re.S | re.M)


def marked_answer(text: str, skip_headings: bool = False) -> str | None:
    """Return what follows `\\boxed{`, `<answer>` or `####`, whichever comes last and is complete, or else None.

    With `skip_headings`, a `####` that words follow is a Markdown heading, and no mark.
    """
    candidates = list(_boxed(text))  # each is a position and an answer
    end = text.rfind("</answer>")
    start = text.rfind("<answer>", 0, max(end, 0))
    if start >= 0:
        candidates.append((start, text[start + len("<answer>") : end]))
    start = text.rfind("####")
    if start >= 0:
        rest = text[start + len("####") :].lstrip()
        if not (skip_headings and _HEADING.match(rest)):
            candidates.append((start, rest.partition("\n")[0]))
    if not candidates:
        return None
    _, answer = max(candidates)
    return answer.strip()


def accepted_answers(gold: Any) -> list[str]:
    """Return a gold value, or each of a list of them, as text. Of a worked solution, only its marked answer counts."""
    texts = map(str, gold if isinstance(gold, list) else [gold])
    return [marked_answer(text) or text for text in texts]


def numbers(text: str) -> list[str]:
    """Return the numbers in a text as they are written, with any sign, fraction, exponent or percent sign."""
    return _NUMBER.findall(text)


def _boxed(text: str) -> Iterator[tuple[int, str]]:
    """Yield the position and the content of each `\\boxed{...}` whose braces are balanced."""
    open_braces: list[re.Match[str]] = []
    for brace in re.finditer(r"\\boxed\{|(?<!\\)[{}]", text):
        if brace[0] != "}":
            open_braces.append(brace)
        elif open_braces:
            opening = open_braces.pop()
            if opening[0] != "{":
                yield opening.start(), text[opening.end() : brace.start()]


def fenced(text: str, *languages: str) -> str | None:
    """Return the last code block in one of these languages, or else the last that names no language, or else None."""
    blocks = [(language.lower(), code) for language, code in _FENCE.findall(text)]
    named = [code for language, code in blocks if language in languages]
    candidates = named or [code for language, code in blocks if not language]
    return candidates[-1] if candidates else None
