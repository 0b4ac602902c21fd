"""From a step's episodes to samples that have their advantages, and what other models make of them."""

import asyncio
import statistics
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from strop.agents.rules import Rules
from strop.algorithms import importance_sampling as correction
from strop.algorithms.divergences import kl
from strop.algorithms.overlong import overrun
from strop.algorithms.sample import Sample, hand_out, joined
from strop.algorithms.settings import TOKEN_BASELINES, AlgorithmSettings
from strop.algorithms.user_code import find_credit
from strop.episodes.episode import Episode, scored
from strop.errors import RunError
from strop.reporting.metrics import Groups
from strop.runs.folder import Metrics
from strop.sampling.sampler import Sampler, Scores
from strop.training.trained_model import TrainedModel
from strop.workers.tasks import together


@dataclass
class Preparer:
    """A model makes a pass only if the algorithm reads its result."""

    algorithm: AlgorithmSettings
    rules: Rules
    policy: TrainedModel
    critic: TrainedModel | None = None
    reference: Sampler | None = None
    teacher_of: Callable[[Episode], Sampler] | None = None
    stands_alone: Callable[[Sampler], bool] = lambda scorer: False
    """Whether a scorer has a device of its own, and so can work while the learner does."""

    def __post_init__(self) -> None:
        self._credit = find_credit(self.algorithm)
        self._top_k = self.algorithm.distill_top_k if self.algorithm.distill == "forward_kl" else 0
        self._scored: dict[tuple[int, str], list[Scores]] = {}

    async def score_ahead(self, group: Sequence[Episode]) -> None:
        async def score(episode: Episode, name: str, scorer: Sampler | None) -> None:
            if scorer and self.stands_alone(scorer):
                self._scored[key := (id(episode), name)] = await self._scores(scorer, episode, name)
                weakref.finalize(episode, self._scored.pop, key)

        await together(
            score(episode, name, scorer)
            for episode in scored(group)
            for name, scorer in (
                ("reference", self.reference),
                ("teacher", self.teacher_of and self.teacher_of(episode)),
            )
        )

    async def credited(self, played: Groups, kl_weight: float) -> tuple[list[Sample], Metrics]:
        """Every episode that has a reward and a token."""
        groups = [[Sample.of(episode) for episode in episodes] for episodes in map(scored, played) if episodes]
        samples, settings = [sample for group in groups for sample in group], self.algorithm
        if not any(sample.length for sample in samples):
            raise RunError(
                "No episode of this step sampled a token: each was over `rollout.max_context_tokens` at once."
            )
        metrics = await self._penalize(samples, kl_weight)
        if self.critic:
            await self.critic.fill(samples, old_value="value")
        if settings.credit in TOKEN_BASELINES:
            await self.policy.fill(samples, old_logprob="logprob", collision="collision")
            if settings.correction == "token" or correction.needs_a_pass(settings):
                await self._weigh(samples)
        for sample, advantage in zip(samples, await asyncio.to_thread(self._credit, groups, settings), strict=True):
            sample.columns["advantage"] = torch.as_tensor(advantage).float().expand(sample.length)
            sample.episode.advantages = sample.columns["advantage"].tolist()
        return [sample for sample in samples if sample.length], metrics

    async def complete(self, samples: Sequence[Sample]) -> None:
        """Adds what the loss reads besides the advantage."""
        settings = self.algorithm
        if self.reference and settings.kl_in == "loss":
            await self._score(self.reference, samples, "reference")
        if teacher_of := self.teacher_of:
            for teacher in dict.fromkeys(teacher_of(sample.episode) for sample in samples):
                await self._score(teacher, [each for each in samples if teacher_of(each.episode) is teacher], "teacher")
        if samples and correction.needs_a_pass(settings):
            await self._weigh(samples)

    async def _penalize(self, samples: Sequence[Sample], kl_weight: float) -> Metrics:
        settings, metrics = self.algorithm, {}
        if settings.overlong_penalty:
            limits = self.rules.params.max_tokens, self.rules.max_context_tokens, settings.overlong_share
            penalties = [settings.overlong_penalty * overrun(sample.episode, *limits) for sample in samples]
            for sample, penalty in zip(samples, penalties, strict=True):
                sample.penalize(penalty)
            metrics["overlong_penalty"] = statistics.fmean(penalties)
        if self.reference and settings.kl_in == "reward":
            assert settings.kl_estimator
            await self.policy.fill(samples, old_logprob="logprob", old_raw_logprob="raw_logprob")
            await self._score(self.reference, samples, "reference")
            tokens = joined(samples)
            divergence = kl(tokens["old_raw_logprob"], tokens["reference_logprob"], settings.kl_estimator)
            for sample, own in zip(samples, divergence.split([each.length for each in samples]), strict=True):
                sample.penalize(kl_weight * own)
            metrics["kl"] = float(divergence.mean())
        return metrics

    async def _weigh(self, samples: Sequence[Sample]) -> None:
        await self.policy.fill(samples, old_logprob="logprob")
        hand_out(samples, "importance", correction.importance(joined(samples), self.algorithm))

    async def _scores(self, scorer: Sampler, episode: Episode, name: str) -> list[Scores]:
        top_k = self._top_k if name == "teacher" else 0
        return self._scored.get((id(episode), name)) or await together(
            scorer.score(ids, len(ids) - len(turn.ids), top_k) for ids, turn in episode.turns_in_context()
        )

    async def _score(self, scorer: Sampler, samples: Sequence[Sample], name: str) -> None:
        by_episode = await together(self._scores(scorer, sample.episode, name) for sample in samples)
        scores = [each for own in by_episode for each in own]
        await scorer.release()
        hand_out(samples, f"{name}_logprob", torch.tensor([value for each in scores for value in each.logprobs]))
        if name == "teacher" and self._top_k:
            hand_out(samples, "top_ids", torch.tensor([row for each in scores for row in each.top_ids]))
            hand_out(
                samples, "teacher_top_logprobs", torch.tensor([row for each in scores for row in each.top_logprobs])
            )
