"""From a step's groups to new weights: credit, the check of the sampler against the learner, and the updates."""

import logging
import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

from strop.algorithms import credit
from strop.algorithms.losses import policy_loss
from strop.algorithms.settings import AlgorithmSettings
from strop.episodes.episode import Episode, scored
from strop.errors import RunError
from strop.learning.learner import Batch, Learner
from strop.runs.folder import Metrics
from strop.sampling.sampler import Sampler
from strop.training.summary import Groups, rewards
from strop.workers.tasks import together

log = logging.getLogger(__name__)

MAX_GAP = {torch.float32: 1e-3, torch.bfloat16: 0.1}
"""The mean difference in log-probability that rounding can explain."""
_MAX_SKIPS_IN_A_ROW = 3


@dataclass
class Updater:
    learner: Learner
    reference: Sampler | None
    algorithm: AlgorithmSettings
    updates_per_step: int
    max_gap: float
    skips_in_a_row: int = 0
    is_midway: bool = False
    """Set when the weights begin to change. Until the loop has recorded the step, they must not be saved."""

    async def step(self, groups: Groups, learning_rate: float) -> Metrics:
        started = time.perf_counter()
        credited = [pair for group in groups for pair in zip(scored(group), credit.grpo(rewards(group)), strict=True)]
        count = min(self.updates_per_step, len(credited))
        shares = [credited[len(credited) * n // count : len(credited) * (n + 1) // count] for n in range(count)]
        batches = [await self._batch(share, after_update=n > 0) for n, share in enumerate(shares)]
        metrics: Metrics = {"groups/tied": sum(len(set(rewards(group))) < 2 for group in groups), "tokens/computed": 0}
        metrics |= {"time/prepare_s": time.perf_counter() - started, "time/optimizer_s": 0.0, "flops/train": 0}
        means, norms = [], []
        for batch in batches:
            output = await self.learner.forward_backward(batch, partial(policy_loss, self.algorithm))
            if batch is batches[0]:
                metrics |= await self._gap(batch, output.logprobs, [episode for episode, _ in credited])
            metrics["tokens/computed"] += output.computed_tokens
            means.append(output.means)
            metrics["flops/train"] += output.flops
            stepping, self.is_midway = time.perf_counter(), True
            norms.append(self._watch(await self.learner.step(learning_rate)))
            metrics["time/optimizer_s"] += time.perf_counter() - stepping
        metrics["time/gradient_s"] = (
            time.perf_counter() - started - metrics["time/prepare_s"] - metrics["time/optimizer_s"]
        )
        sampled = _sampled_logprobs([episode for episode, _ in credited])
        return metrics | {
            **{name: _finite_mean([each.get(name, 0.0) for each in means]) for name in sorted({"loss"}.union(*means))},
            "grad_norm": _finite_mean(norms),
            "updates/skipped": sum(not math.isfinite(norm) for norm in norms),
            "entropy": float(-sampled.mean()) if len(sampled) else None,
            "learning_rate": learning_rate,
        }

    async def _batch(self, share: Sequence[tuple[Episode, float]], after_update: bool) -> Batch:
        # An episode without a gradient is skipped, and still counts in the denominator.
        active = [(episode, advantage) for episode, advantage in share if advantage or self.reference]
        episodes = [episode for episode, _ in active]
        advantages = [advantage for episode, advantage in active for _ in range(episode.sampled_tokens)]
        columns = {"advantage": torch.tensor(advantages)}
        if self.reference:
            columns["reference_logprob"] = await _score(self.reference, episodes)
            await self.reference.release()
        if after_update:
            columns["old_logprob"] = (await self.learner.forward(Batch(episodes))).logprobs
        return Batch(episodes, columns, sum(episode.sampled_tokens for episode, _ in share))

    async def _gap(self, batch: Batch, logprobs: Tensor, all_episodes: Sequence[Episode]) -> Metrics:
        if not len(logprobs):  # nothing to train on, so probe
            batch = Batch([episode for episode in all_episodes if episode.turns][:1])
            logprobs = (await self.learner.forward(batch)).logprobs
        if not len(logprobs):
            raise RunError(
                "No episode of this step sampled a token: each was over `rollout.max_context_tokens` at once."
            )
        gap = (logprobs - _sampled_logprobs(batch.episodes)).abs()
        if not gap.mean() <= self.max_gap:
            raise RunError(
                f"The sampler is not the policy that is being trained: their log-probabilities differ by "
                f"{gap.mean():.2g} on average, and `train.max_logprob_gap` allows {self.max_gap:g}. "
                "This step was not trained on."
            )
        return {"logprob_gap/mean": float(gap.mean()), "logprob_gap/max": float(gap.max())}

    def _watch(self, norm: float) -> float:
        self.skips_in_a_row = 0 if math.isfinite(norm) else self.skips_in_a_row + 1
        if self.skips_in_a_row == _MAX_SKIPS_IN_A_ROW:
            raise RunError(f"{_MAX_SKIPS_IN_A_ROW} gradients in a row were not finite. None was applied.")
        if self.skips_in_a_row:
            log.warning("A gradient was not finite, so its update was skipped.")
        return norm


async def _score(sampler: Sampler, episodes: Sequence[Episode]) -> Tensor:
    turns = [
        (each.ids(index), len(turn.ids))
        for each in episodes
        for index, turn in enumerate(each.segments)
        if turn.logprobs
    ]
    scores = await together(sampler.score(ids, len(ids) - sampled) for ids, sampled in turns)
    return torch.tensor([value for values in scores for value in values])


def _sampled_logprobs(episodes: Sequence[Episode]) -> Tensor:
    return torch.tensor([value for episode in episodes for turn in episode.turns for value in turn.logprobs])


def _finite_mean(values: Sequence[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return statistics.fmean(finite) if finite else None
