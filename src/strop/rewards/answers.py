"""Finds the final answer in a reply."""

import re

# A minus counts only where it cannot be a hyphen or a subtraction.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\u2212]\$?)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<![\w.])(?=\.\d))(?:\.\d+)?"
    r"(?:[eE][-+]?\d+)?(?:\s?[/^]\s?-?\d+(?:\.\d+)?)*%?"
)


def marked_answer(text: str) -> str | None:
    """What follows the last `\\boxed{`, `<answer>` or `####`, whichever comes last and is complete."""
    found = []
    if (start := text.rfind("\\boxed{")) >= 0 and (inside := _up_to_closing_brace(text[start + 7 :])) is not None:
        found.append((start, inside))
    if (end := text.rfind("</answer>")) >= 0 and (start := text.rfind("<answer>", 0, end)) >= 0:
        found.append((start, text[start + 8 : end]))
    if (start := text.rfind("####")) >= 0:
        found.append((start, text[start + 4 :].lstrip().partition("\n")[0]))
    return max(found)[1].strip() if found else None


def numbers(text: str) -> list[str]:
    return _NUMBER.findall(text)


def _up_to_closing_brace(text: str) -> str | None:
    depth = 0
    for brace in re.finditer(r"(?<!\\)[{}]", text):
        depth += 1 if brace[0] == "{" else -1
        if depth < 0:
            return text[: brace.start()]
    return None
