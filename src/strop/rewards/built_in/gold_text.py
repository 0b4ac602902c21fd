"""The built-in `math`, `exact_match` and `token_f1`, which compare a reply's answer with a gold text or number."""

from functools import partial
from typing import Any, Literal

from strop.episodes.episode import Episode
from strop.errors import InputError
from strop.rewards.built_in.answers import accepted_answers
from strop.rewards.built_in.math import math
from strop.rewards.built_in.text_match import exact_match, token_f1
from strop.rewards.reward import BuiltInReward, Context, RewardSettings
from strop.settings import listed


class _GoldText(BuiltInReward):
    """A reward whose gold answer is a text, a number or a list of accepted ones."""

    def check_row(self, row: dict[str, Any]) -> None:
        for gold in listed(self.context.gold(row)):
            if not isinstance(gold, str | int | float) or gold != gold:  # NaN is how a table marks a missing value
                raise InputError(f"the field {self.context.answer_field!r} must be text, a number or a list of them")

    def right_answers(self, row: dict[str, Any]) -> list[Episode]:
        answer = accepted_answers(self.context.golds(row))[0]
        return [Episode(row, reply=f"<answer>{answer}</answer>")]


class Math(_GoldText):
    """Scores 1 if the answer has the same mathematical value as the gold answer."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        super().__init__(settings, context, math, ["strop.rewards.built_in.symbolic"])


class ExactMatchSettings(RewardSettings):
    """The reward `exact_match`: 1 if the reply's marked answer, or else the whole reply, is the gold text."""

    normalize: Literal["plain", "squad"] = "plain"
    """Which differences do not count. `plain` ignores case, spacing and a closing full stop, and `squad` also
    punctuation and articles."""


class ExactMatch(_GoldText):
    """Scores 1 if the answer is the gold text, once both are normalised."""

    def __init__(self, settings: ExactMatchSettings, context: Context) -> None:
        super().__init__(settings, context, partial(exact_match, normalize=settings.normalize))


class TokenF1(_GoldText):
    """Scores SQuAD's F1 between the words of the answer and those of the gold text."""

    def __init__(self, settings: RewardSettings, context: Context) -> None:
        super().__init__(settings, context, token_f1)
