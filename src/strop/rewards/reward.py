"""One entry of the recipe's `reward`: its code, what that is given, and what comes of a failure."""

import copy
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from strop.data.values import required
from strop.episodes.episode import Episode
from strop.episodes.messages import text_of
from strop.errors import InputError, RewardError, shorten
from strop.rewards.verdict import Verdict, one_verdict, verdicts
from strop.settings import listed
from strop.shared_services import Services
from strop.workers.code import UserCode, is_async
from strop.workers.host import Job
from strop.workers.pool import CodeSettings, Pool

log = logging.getLogger(__name__)

_PLACES = {"url", "api_key_env", "databases", "device"}
"""Settings that may change when a run moves, without its becoming another experiment."""


class RewardSettings(CodeSettings):
    weight: float = 1.0
    per: Literal["episode", "group"] = "episode"
    max_concurrent: PositiveInt = 8
    timeout_score: float = 0.0


@dataclass(frozen=True)
class Context:
    """What a reward is made with, besides its own settings."""

    services: Services
    prompt_field: str = "prompt"
    answer_field: str = "answer"
    special_tokens: Callable[[], Sequence[str]] = tuple

    def gold(self, row: dict[str, Any]) -> Any:
        return required(row, self.answer_field, "data.answer_field")

    def golds(self, row: dict[str, Any]) -> Sequence[Any]:
        """None, if the row has no gold answer."""
        try:
            return list(listed(self.gold(row)))
        except InputError:
            return []

    def question(self, row: dict[str, Any]) -> str:
        """From the row, since an agent may have rewritten the episode's messages."""
        prompt = required(row, self.prompt_field, "data.prompt_field")
        return prompt if isinstance(prompt, str) else text_of(prompt[-1])


class Reward:
    """As it stands, the user's own: it is given the episode."""

    judges_answers: ClassVar[bool] = True
    """Whether it should tell a right answer from none. A term for format or length does not."""
    is_required = False
    """Whether a score below 0 keeps the other rewards from counting."""

    def __init__(self, settings: RewardSettings, context: Context, code: UserCode, imports: Sequence[str] = ()) -> None:
        self.settings, self.context, self.code, self.name = settings, context, code, code.name
        self.pool = Pool(
            code,
            settings,
            is_async=is_async(code.load()),
            keeps_state=False,
            main_thread=True,
            imports=[one_verdict.__module__, *imports],
        )

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        # A reward in our own process must no more be able to change the record than one in a worker.
        return (replace(copy.deepcopy(replace(episode, segments=[])), segments=list(episode.segments)),)

    def check_row(self, row: dict[str, Any]) -> None:
        """Raises an InputError if no episode on this row could be graded."""

    def identity(self) -> dict[str, Any]:
        """What a run cannot change and still resume."""
        return {"use": self.code.fingerprint(), "weight": self.settings.weight, "per": self.settings.per}

    def right_answers(self, row: dict[str, Any]) -> list[Episode]:
        """Episodes of which at least one should pass."""
        forms = ("{}", "\\boxed{{{}}}", "<answer>{}</answer>", "#### {}")
        return [Episode(row, reply=form.format(gold)) for gold in self.context.golds(row)[:1] for form in forms]

    async def judge(self, episodes: list[Episode]) -> list[Verdict]:
        """Verdicts for one episode, or for a whole group. An outage marks the episodes, and its verdicts are void."""
        first = episodes[0]
        if self.settings.per == "group":
            job = Job(None, ([self.arguments(episode)[0] for episode in episodes],), finish=verdicts)
        else:
            job = Job(None, self.arguments(first), finish=one_verdict)
        outcome = await self.pool.call(job)
        if outcome.status == "ok" and len(outcome.value) == len(episodes):
            return list(outcome.value)
        if outcome.status == "outage":
            for episode in episodes:
                episode.mark_outage(f"{self.name}: {outcome.cause}")
            return [Verdict(0.0)] * len(episodes)
        if outcome.status in ("timeout", "memory"):
            limit = "timeout_s" if outcome.status == "timeout" else "max_memory_mb"
            score = self.settings.timeout_score
            log.warning("The reward %s ran past its %s. Such episodes score %g.", self.name, limit, score)
            return [Verdict(score, notes={"timeout": f"{self.name} ran past its {limit}"})] * len(episodes)
        problem = outcome.traceback or outcome.cause or f"{len(outcome.value)} scores for {len(episodes)} episodes"
        raise RewardError(
            f"The reward {self.name} failed on {first.origin}:\n{problem}\n"
            f"Row: {shorten(repr(first.task), 500)}\nReply: {shorten(repr(first.reply), 500)}"
        )


class BuiltIn(Reward):
    """Its function is given what the policy wrote, so it cannot read the prompt or a tool's output by mistake."""

    def __init__(self, settings: RewardSettings, context: Context, function: Any, imports: Sequence[str] = ()) -> None:
        if settings.per == "group":
            raise InputError(f"reward: {settings.use} grades one episode at a time; remove `per: group`")
        super().__init__(settings, context, UserCode(str(settings.use), function), imports)

    def arguments(self, episode: Episode) -> tuple[Any, ...]:
        return episode.reply, self.context.gold(episode.task)

    def check_row(self, row: dict[str, Any]) -> None:
        self.arguments(Episode(row))

    def identity(self) -> dict[str, Any]:
        own = self.settings.model_dump(mode="json", exclude={*RewardSettings.model_fields, *_PLACES})
        fields = {"answer_field": self.context.answer_field} if self.judges_answers else {}
        return {"use": self.settings.use, "weight": self.settings.weight, "per": self.settings.per, **fields, **own}
