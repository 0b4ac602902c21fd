"""The scoring function of the reward `math`. Two different answers never pass as equal, however close they are."""

import re
from fractions import Fraction
from itertools import product
from math import gcd
from typing import Any

from strop.rewards.built_in.answers import accepted_answers, marked_answer, quoted_entries
from strop.rewards.built_in.maths.notation import tidy, without_fonts
from strop.rewards.built_in.maths.units import Quantity, conflict, is_known, readings
from strop.rewards.built_in.maths.unmarked import last_number

_PLAIN_NUMBER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3})+|\d{0,99})(?:\.\d{1,99})?(?:[eE][-+]?\d{1,3})?(?:/\d+)?")
_CLOCK = re.compile(r"(\d{1,2}) ?: ?([0-5]\d)")
_WORDS = re.compile(r"\(([a-zA-Z])\)|([a-zA-Z])\)?|([^\W\d_]{2,}(?:[ '-][^\W\d_]+)*)")


def math(reply: str, gold: Any, lenient: bool = False) -> dict[str, Any]:
    """Score 1 if the reply's marked answer, or else its last number, equals the gold value or one of a list of them."""
    answer = marked_answer(reply, skip_headings=True, join_boxes=lenient)
    if answer is None:
        answer = last_number(reply)
    golds = accepted_answers(gold, join_boxes=lenient)
    golds += [entry for accepted in golds for entry in quoted_entries(accepted)]
    is_right = bool(answer) and any(_equal(accepted, answer, lenient) for accepted in golds)
    return {"score": float(is_right), "answer": answer}


def _equal(gold: str, answer: str, lenient: bool) -> bool:
    for expected, given in product(readings(tidy(gold)), readings(tidy(answer))):
        if conflict(_unit(expected, gold, given), _unit(given, answer, expected)):
            continue
        # 9% is how people write the answer 9 to "what percentage", and also the number 0.09: it is neither for certain.
        if expected.value.endswith("%") != given.value.endswith("%") and not lenient:
            continue
        if _same_value(expected.value.removesuffix("%").strip(), given.value.removesuffix("%").strip()):
            return True
    return False


def _unit(quantity: Quantity, written: str, other: Quantity) -> str | None:
    """Return the quantity's unit, as far as it can differ from the other's. $5 is not 5 cents, but is 5 "per day"."""
    if quantity.value.endswith("%"):
        return "percent"
    if not quantity.unit and r"\$" in written and other.unit and is_known(other.unit.partition("^")[0]):
        return other.unit if other.unit.startswith("dollar") else "dollar"
    return quantity.unit


def _same_value(gold: str, answer: str) -> bool:
    """Compare as text, as words, as times and as plain numbers, and only then symbolically, which is slow."""
    if not gold or not answer:
        return False
    if _without_spaces(gold) == _without_spaces(answer):
        return True
    gold_words, words = _words(gold), _words(answer)
    # A few letters, such as xy, may be a product. More are a word, which the parser would take for one as well.
    if gold_words and words and (gold_words == words or not _may_be_a_product(gold_words)):
        return gold_words == words
    if _time(gold) or _time(answer):
        return _time(gold) == _time(answer)
    expected, given = _number(gold), _number(answer)
    if expected is not None and given is not None:
        return expected == given
    from strop.rewards.built_in.maths.symbolic import same  # sympy takes a second to import, which only a worker pays

    return same(gold, answer)


def _without_spaces(text: str) -> str:
    """Remove every space but those between two digits, since 3 1/2 is not 31/2."""
    return re.sub(r"(?<!\d) | (?!\d)", "", text)


def _words(text: str) -> str | None:
    """Return an answer that is only words, or the letter of a choice, in lower case."""
    words = _WORDS.fullmatch(without_fonts(text).strip())
    return "".join(words.groups("")).casefold() if words else None


def _may_be_a_product(letters: str) -> bool:
    return bool(re.fullmatch("[a-z]{2}|[^aeiou ]{3,}|abcd?", letters))


def _time(text: str) -> tuple[int, int] | None:
    """Return the hour and minute of a time of day. In lowest terms, such as 1:10, it is read as a ratio instead."""
    clock = _CLOCK.fullmatch(text)
    if not clock:
        return None
    hour, minute = int(clock[1]), int(clock[2])
    return (hour, minute) if gcd(hour, minute) > 1 or minute < 10 else None


def _number(text: str) -> Fraction | None:
    """Return the value of a plain number, or None for any other text."""
    if not _PLAIN_NUMBER.fullmatch(text):
        return None
    try:
        return Fraction(text.replace(",", ""))
    except (ValueError, ZeroDivisionError):
        return None
