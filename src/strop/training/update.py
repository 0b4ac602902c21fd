"""From a step's groups to new weights, for the policy and for any critic."""

import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

from strop.algorithms.divergences import adapted_weight
from strop.algorithms.objective import anchored, policy_objective, value_objective
from strop.algorithms.sample import Sample, Tokens, hand_out, joined
from strop.algorithms.user_code import find_loss
from strop.config.recipe import TrainSettings
from strop.episodes.episode import Episode
from strop.learning.learner import Batch
from strop.reporting.metrics import Groups
from strop.runs.checkpoints import Checkpoint
from strop.runs.folder import Metrics
from strop.training.prepare import Preparer
from strop.training.staleness import check_gap, check_lag

_COSTS = ("flops/train", "time/optimizer_s", "updates/skipped")


class Updater:
    def __init__(self, preparer: Preparer, settings: TrainSettings, max_lag: int, max_gap: float) -> None:
        self._preparer, self._settings, self._max_lag, self._max_gap = preparer, settings, max_lag, max_gap
        self.algorithm, self._policy, self._critic = preparer.algorithm, preparer.policy, preparer.critic
        self.score_ahead = preparer.score_ahead
        self._loss = find_loss(self.algorithm)
        self.kl_weight = self.algorithm.kl_weight
        self.is_midway = False
        """Set when the weights begin to change. Until the loop has recorded the step, they must not be saved."""

    async def step(self, groups: Groups, step: int, learning_rate: float, probes: Sequence[Episode] = ()) -> Metrics:
        started, was_sampled = time.perf_counter(), not self.algorithm.is_supervised
        samples, metrics = await self._preparer.credited(groups, self.kl_weight)
        if was_sampled:
            metrics |= check_lag(samples, step - 1, self._max_lag)
            metrics["entropy"] = float(-joined(samples)["sampler_logprob"].mean())
        count = min(self._settings.updates_per_step, len(samples))
        shares = [samples[len(samples) * n // count : len(samples) * (n + 1) // count] for n in range(count)]
        # An episode without a gradient is skipped, and still counts in the denominators.
        is_warming_up = step <= self.algorithm.critic.warmup_steps
        computed = [[each for each in share if self._has_gradient(each) and not is_warming_up] for share in shares]
        await self._preparer.complete([sample for share in computed for sample in share])
        await self._policy.fill([sample for share in computed[1:] for sample in share], old_logprob="logprob")
        metrics["time/prepare_s"] = time.perf_counter() - started

        objective = partial(policy_objective, self._loss, self.algorithm, self.kl_weight)
        updates = list(zip(shares, computed, strict=True)) * self._settings.epochs_per_step
        for number, (share, own) in enumerate(updates):
            more = await self._statistics(own, is_unchanged=not number and not metrics.get("lag/max"))
            values = await self._policy.backward(share, own, objective, more)
            if own and not number:
                hand_out(own, "old_logprob", values["logprob"])
            if was_sampled and not number:
                metrics |= await check_gap(self._policy, [*samples, *map(Sample.of, probes)], step - 1, self._max_gap)
            self.is_midway = True
            if not is_warming_up:
                await self._policy.apply(learning_rate)
        metrics |= self._policy.report() | {"learning_rate": learning_rate}
        if self._critic:
            learnt = await self._train_critic(samples, [share for share, _ in updates])
            metrics |= {name: metrics[name] + learnt.pop(name) for name in _COSTS}
            metrics |= {f"critic/{name}": value for name, value in learnt.items()}
        if self.algorithm.kl_target and metrics.get("kl") is not None:
            metrics["kl_weight"] = self.kl_weight
            self.kl_weight = adapted_weight(self.kl_weight, metrics["kl"], len(samples), self.algorithm)
        spent = time.perf_counter() - started
        return metrics | {"time/gradient_s": spent - metrics["time/prepare_s"] - metrics["time/optimizer_s"]}

    async def held_out_loss(self, episodes: Sequence[Episode]) -> Metrics:
        return {"loss": float(-(await self._policy.learner.forward(Batch(episodes))).values["logprob"].mean())}

    async def peak_memory(self) -> dict[str, int]:
        return await self._policy.learner.peak_memory()

    async def save(self, folder: Path) -> None:
        await self._policy.learner.save(folder)
        if self._critic:
            await self._critic.learner.save(folder / "critic")

    async def load(self, checkpoint: Checkpoint) -> None:
        self.kl_weight = checkpoint.progress.kl_weight or self.kl_weight
        await self._policy.learner.load(checkpoint.path)
        if self._critic:
            await self._critic.learner.load(checkpoint.path / "critic")

    def _has_gradient(self, sample: Sample) -> bool:
        own = self.algorithm
        has_other_terms = own.teacher or own.entropy_weight or (own.kl_weight and own.kl_in == "loss")
        return bool(has_other_terms or self._loss.needs_all or sample.columns["advantage"].any())

    async def _statistics(self, samples: Sequence[Sample], is_unchanged: bool) -> Tokens:
        """While the weights are those that sampled, the sampler's log-probabilities save a pass."""
        if not (self._loss.statistics and samples):
            return {}
        tokens = joined(samples)
        if is_unchanged:
            tokens["logprob"] = tokens["old_logprob"] = tokens["sampler_logprob"]
        else:
            tokens["logprob"] = (await self._policy.forward(samples, "logprob"))["logprob"]
            tokens.setdefault("old_logprob", tokens["logprob"])
        return self._loss.statistics(anchored(tokens, self.algorithm), self.algorithm)

    async def _train_critic(self, samples: Sequence[Sample], shares: Sequence[Sequence[Sample]]) -> Metrics:
        assert self._critic
        settings, tokens = self.algorithm.critic, joined(samples)
        for share in shares:
            await self._critic.backward(share, share, partial(value_objective, settings.clip), {})
            await self._critic.apply(settings.learning_rate)
        error, spread = (
            float(each.var(correction=0)) for each in (tokens["return"] - tokens["old_value"], tokens["return"])
        )
        return self._critic.report() | {"explained_variance": 1 - error / spread if spread else None}
