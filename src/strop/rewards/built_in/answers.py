"""Extracts the final answer from a reply: a marked one, or a code block."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

_HEADING = re.compile(r"\**(?:\d+\.\s+\**)?[^\W\d_]{2,}[\s:]+\S")
_QUOTED = r"'[^']+'|\"[^\"]+\""
_QUOTED_LIST = re.compile(rf"\[(?:{_QUOTED})(?:, ?(?:{_QUOTED}))*\]")
_FENCE = re.compile(r"```([\w+#-]*)(?:[ \t]*\r?\n|(?<=\w) )(.*?)(?:^[ \t]*```|```\.?[ \t]*$)", re.S | re.M)


def marked_answer(text: str, skip_headings: bool = False, join_boxes: bool = False) -> str | None:
    """Return what follows `\\boxed{`, `<answer>` or `####`, whichever comes last and is complete, or else None.

    With `skip_headings`, a `####` that words follow is a Markdown heading, and no mark. With `join_boxes`,
    "\\boxed{2} and \\boxed{9}" is the answer "2, 9".
    """
    boxes = list(_boxed(text))
    if boxes and join_boxes:
        boxes = _joined(text, boxes)
    candidates = [(start, content) for start, _, content in boxes]  # each is a position and an answer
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


def accepted_answers(gold: Any, join_boxes: bool = False) -> list[str]:
    """Return a gold value, or each of a list of them, as text. Of a worked solution, only its marked answer counts."""
    answers = []
    for value in gold if isinstance(gold, list) else [gold]:
        if isinstance(value, float):
            answers += _spellings(value)
        elif marked := marked_answer(str(value), join_boxes=join_boxes):
            answers.append(marked)
        else:
            answers.append(str(value))
    return answers


def quoted_entries(answer: str) -> list[str]:
    """Return the entries of a Python list of strings, which some data sets box in place of the accepted answers."""
    return [quoted[1:-1] for quoted in re.findall(_QUOTED, answer)] if _QUOTED_LIST.fullmatch(answer) else []


def _spellings(number: float) -> list[str]:
    """Return what was written before a table made it a float: 18 for 18.0, and 0.1 for float32's nearest number."""
    if number.is_integer():
        return [str(number), str(number).removesuffix(".0")]
    single = np.float32(number)
    return [str(single), str(number)] if float(single) == number else [str(number)]


def _boxed(text: str) -> Iterator[tuple[int, int, str]]:
    """Yield the start, the end and the content of each `\\boxed{...}` or `\\fbox{...}` whose braces are balanced."""
    open_braces: list[re.Match[str]] = []
    for brace in re.finditer(r"\\(?:boxed|fbox)\s*\{|(?<!\\)[{}]", text):
        if brace[0] != "}":
            open_braces.append(brace)
        elif open_braces:
            opening = open_braces.pop()
            if opening[0] != "{":
                yield opening.start(), brace.end(), text[opening.end() : brace.start()]


def _joined(text: str, boxes: list[tuple[int, int, str]]) -> list[tuple[int, int, str]]:
    """Return the last box as a list with those before it, as far as only "and", "or" or a comma stands between them."""
    start, end, content = boxes[-1]
    contents = [content.strip()]
    for earlier_start, earlier_end, content in reversed(boxes[:-1]):
        between = re.sub(r"\\text|\\q?quad|\\[()\[\], ]|[${}\s]", "", text[earlier_end:start])
        if not re.fullmatch(r"(?:[,;]|,?(?:and|or))(?:\w=)?", between):
            break
        start = earlier_start
        contents.insert(0, content.strip())
    return [(boxes[-1][0], end, ", ".join(dict.fromkeys(contents)))]


def code_blocks(text: str, *languages: str) -> list[str]:
    """Return the code blocks in one of these languages, or if there is none, those that name no language."""
    blocks = [(language.lower(), code) for language, code in _FENCE.findall(text)]
    named = [code for language, code in blocks if language in languages]
    return named or [code for language, code in blocks if not language]
