"""Writes an answer in other ways that keep its value, as a model would. `strop check` tries them on gold answers."""

import re


def restyled(answer: str) -> list[str]:
    """Return the answer with other spacing or fractions, in scientific notation, or with its sum reversed."""
    styles = [
        re.sub(r"\s*(?<![\d.][eE])([-+=<>])\s*", r" \1 ", answer),
        re.sub(r"(?<![a-zA-Z]) (?!\d)", "", answer),
        answer.replace(r"\frac", r"\dfrac"),
        _in_scientific_notation(answer),
        _with_sum_reversed(answer),
    ]
    return [style for style in dict.fromkeys(styles) if style != answer]


def _in_scientific_notation(answer: str) -> str:
    if written := re.fullmatch(r"(-?[\d.]+)[eE]([-+]?\d+)", answer):
        return rf"{written[1]} \times 10^{{{int(written[2])}}}"
    if plain := re.fullmatch(r"(-?[1-9])(\d+)(?:\.(\d+))?", answer):
        return rf"{plain[1]}.{plain[2]}{plain[3] or ''} \times 10^{{{len(plain[2])}}}"
    return answer


def _with_sum_reversed(answer: str) -> str:
    """Swap the two sides of the last plus that is outside all brackets, if the answer is one expression."""
    if re.search(r"[=<>,&|]|\\(?:[lg]eq?|neq?|in|pm|cup|text)\b|\d[eE]\+", answer):
        return answer
    depth = 0
    split = 0
    for position, character in enumerate(answer):
        if character in "([{":
            depth += 1
        elif character in ")]}":
            depth -= 1
        elif character == "+" and not depth:
            split = position
    if not split:
        return answer
    first, last = answer[:split].strip(), answer[split + 1 :].strip()
    return f"{last} {first}" if first.startswith("-") else f"{last} + {first}"
