"""The scoring functions of the rewards `exact_match` and `token_f1`, which compare an answer with a gold text."""

import re
import string
import unicodedata
from collections import Counter
from typing import Any

from strop.rewards.built_in.answers import accepted_answers, marked_answer

_PUNCTUATION = str.maketrans("", "", string.punctuation)


def exact_match(reply: str, gold: Any, normalize: str = "plain") -> dict[str, Any]:
    """Score 1 if the marked answer, or else the whole reply, is the gold text or one of a list of them."""
    answer = _answer_in(reply)
    normalized = _normalize_squad if normalize == "squad" else _normalize_plain
    is_right = bool(answer) and normalized(answer) in map(normalized, accepted_answers(gold))
    return {"score": float(is_right), "answer": answer}


def token_f1(reply: str, gold: Any) -> dict[str, Any]:
    """Score SQuAD's F1 of words between the answer and the nearest gold text. The part `exact` is its exact match."""
    answer = _answer_in(reply)
    words = _word_counts(answer)
    best = max((_f1(words, _word_counts(accepted)) for accepted in accepted_answers(gold)), default=0.0)
    return {"score": best, "exact": exact_match(reply, gold, "squad")["score"], "answer": answer}


def _answer_in(reply: str) -> str:
    marked = marked_answer(reply)
    return reply.strip() if marked is None else marked


def _word_counts(text: str) -> Counter[str]:
    return Counter(_normalize_squad(text).split())


def _f1(given: Counter[str], expected: Counter[str]) -> float:
    if not given:
        return 0.0
    return 2 * (given & expected).total() / (given.total() + expected.total())


def _normalize_squad(text: str) -> str:
    """Remove punctuation and articles, unless nothing else is there: "The The" is a band, and "A" a vitamin."""
    bare = " ".join(re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split())
    return bare or _normalize_plain(text)


def _normalize_plain(text: str) -> str:
    """Even out case, spacing and a closing full stop. Other punctuation stays, since -1.5 is not 15."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
