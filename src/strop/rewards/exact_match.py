"""The built-in `exact_match` reward."""

import unicodedata
from typing import Any

from strop.rewards.answers import marked_answer


def exact_match(reply: str, gold: Any) -> dict[str, Any]:
    """1 if the marked answer, or else the whole reply, is the gold text or one of a list of them."""
    marked = marked_answer(reply)
    answer = reply.strip() if marked is None else marked
    accepted = gold if isinstance(gold, list) else [gold]
    right = _normal(answer) in {_normal(marked_answer(str(each)) or str(each)) for each in accepted}
    return {"score": float(right and bool(answer)), "answer": answer}


def _normal(text: str) -> str:
    """Case, spacing and a closing full stop do not count. Other punctuation does: -1.5 is not 15."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
