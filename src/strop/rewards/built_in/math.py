"""The scoring function of the reward `math`. Two different answers never pass as equal, however close they are."""

import re
from fractions import Fraction
from typing import Any

from strop.rewards.built_in.answers import accepted_answers, marked_answer, numbers

_PLAIN = re.compile(r"[-+]?(?:\d{1,3}(?:,\d{3})+|\d*)(?:\.\d+)?(?:[eE][-+]?\d{1,3})?(?:/\d+)?")
# Words that change a number's value, or offer a second answer, when they follow it.
_NOT_A_UNIT = re.compile(
    r"\b(?:hundred|thousand|[mb]illion|trillion|dozen|half|third|quarter|percent|pi|squared|cubed|or|not)s?\b", re.I
)
_WORDS = re.compile(r"(?:\s+[^\W\d_]{2,}[.,!']?(?:\s[aI](?=\s))?)*[.!]?")


def math(reply: str, gold: Any) -> dict[str, Any]:
    """Score 1 if the reply's marked answer, or else its last number, equals the gold value or one of a list of them."""
    answer = marked_answer(reply, skip_headings=True)
    if answer is None:
        in_reply = numbers(reply)
        answer = in_reply[-1] if in_reply else ""
    is_right = bool(answer) and any(_equal(accepted, answer) for accepted in accepted_answers(gold))
    return {"score": float(is_right), "answer": answer}


def _equal(gold: str, answer: str) -> bool:
    """Compare as text, then as plain numbers, and only then symbolically, which is slow."""
    gold, answer = _undecorated(gold), _undecorated(answer)
    if gold == answer:
        return True
    # 9% is how people write the answer 9 to "what percentage", and also the number 0.09: it is neither for certain.
    if gold.endswith("%") != answer.endswith("%"):
        return False
    gold, answer = gold.removesuffix("%").strip(), answer.removesuffix("%").strip()
    expected = _number(gold)
    given = None if expected is None else _number(answer)
    if given is not None:
        units = {_unit(gold), _unit(answer)} - {None}
        return expected == given and len(units) < 2  # a unit may be left out, but not be another
    if _NOT_A_UNIT.findall(gold) != _NOT_A_UNIT.findall(answer):
        return False
    from strop.rewards.built_in.symbolic import same  # sympy takes a second to import, which only a worker should pay

    return same(gold, answer)


def _unit(text: str) -> str | None:
    """Return the first word after a plain number, in the singular, or None if there is none."""
    word = re.search(r"\s(\w+)", text)
    return word[1].lower().removesuffix("s") if word else None


def _undecorated(text: str) -> str:
    """Remove currency signs, maths delimiters, bold marks and a closing full stop."""
    text = text.replace("\u2212", "-").replace("{,}", ",").replace("\\%", "%")
    text = re.sub(r"\\?\$|[\u20ac\u00a3]|\\[()!]", "", text).strip().removesuffix(".")
    return text.removeprefix("**").removesuffix("**").strip()


def _number(text: str) -> Fraction | None:
    """Return the value of a plain number, which words such as a unit may follow, or None for any other text."""
    plain = _PLAIN.match(text)
    if plain is None or not _WORDS.fullmatch(text, plain.end()) or _NOT_A_UNIT.search(text):
        return None
    try:
        return Fraction(plain[0].replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return None
