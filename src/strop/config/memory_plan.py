"""What a recipe puts on a device, whether that can fit, and which settings would make it fit."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import psutil
import torch

from strop.config.cluster import ClusterSettings
from strop.config.recipe import Recipe
from strop.errors import InputError
from strop.learning.passes import micro_batch_sizes, recomputes
from strop.learning.rank import Job
from strop.learning.registry import find_backend
from strop.models.memory.budget import MemoryBudget
from strop.models.memory.cards import Card
from strop.models.memory.footprint import Footprint
from strop.models.settings import LoraSettings
from strop.sampling.embedded.sampler import cache_capacity

log = logging.getLogger(__name__)

_RANK_COUNTS = (2, 4, 8, 16, 32, 64, 128, 256)


@dataclass(frozen=True)
class MemoryPlan:
    """For the device that has the policy: the only one, or on a cluster each learner's."""

    recipe: Recipe
    config: Any
    card: Card
    context_tokens: int
    learns: bool = True
    teachers: tuple[Any, ...] = ()
    """The configurations of those that no server has."""
    has_reference: bool = False
    """One that no server has."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the models compute in on this card."""
        return self.card.dtype_for(self.recipe.model.dtype)

    @cached_property
    def footprint(self) -> Footprint:
        return Footprint.of(self.config, self.recipe.model, self.dtype)

    @cached_property
    def budget(self) -> MemoryBudget:
        recipe, footprint = self.recipe, self.footprint
        budget = replace(
            MemoryBudget.of(footprint, self.card, self.learns),
            context_tokens=self.context_tokens,
            offloads=recipe.learner.offload,
            is_fast=self.card.is_recent_gpu and recipe.model.kernels == "auto" and footprint.is_dense_text,
        )
        if not self.learns and (recipe.cluster or recipe.sampler.use != "embedded"):
            # A learner checks the replicas' weights. It has any master weights, and never gets Adam's moments.
            budget = replace(budget, optimizer=footprint.optimizer - 8 * footprint.trained)
        if recipe.cluster:
            budget = self._sharded(budget, recipe.cluster.learners)
        others = footprint.weights if recipe.cluster and self._samples_here == "embedded" else 0
        if self.learns:
            others += self._frozen_bytes + (sum(budget.resident.values()) if self._has_critic else 0)
        return replace(budget, other_models=others)

    @property
    def server_share(self) -> float:
        """Of the card, for a server that takes turns with the learner."""
        return self.budget.server_bytes / self.card.memory

    def require_fit(self) -> None:
        """Raises an InputError if the weights and the optimizer alone are too much."""
        if not (problem := self._problem()):
            return
        cures = "".join(f"\n  {cure}" for cure in self._cures()) or "\n  a smaller model, or a device with more memory"
        advice = "\nTo plan for a GPU from here: strop check RECIPE --gpu h100" if self.card.is_cpu else ""
        raise InputError(f"model: {problem} It would fit with:{cures}{advice}")

    def peak(self, played_tokens: int, longest: int, step_tokens: int) -> dict[str, dict[str, int]]:
        """By phase, the parts of the most that it takes, if episodes of `longest` tokens share nothing."""
        recipe, budget, phases = self.recipe, self.budget, {}
        if self._samples_here == "embedded":
            own = self.beside_the_learner if recipe.cluster else budget
            phases["sampling"] = own.sampling(min(played_tokens, cache_capacity(recipe.sampler, own)))
        elif self._samples_here:
            least = self.footprint.weights + self.context_tokens * self.footprint.cache_per_token
            phases["sampling"] = budget.resident | {"server": max(budget.server_bytes, least)}
        if self.learns:
            longest = -(-longest // recipe.learner.max_context_ranks)
            tokens = min(max(micro_batch_sizes(recipe.learner, budget)[-1], longest), step_tokens)
            phases["training"] = budget.training(tokens, recomputes(recipe.learner, tokens, budget))
        return {phase: {name: size for name, size in parts.items() if size} for phase, parts in phases.items()}

    def warn_if_tight(self, phases: dict[str, dict[str, int]]) -> None:
        if any(sum(parts.values()) > self.card.memory for parts in phases.values()):
            log.warning(
                "The weights and the optimizer fit, but the longest episodes may not. These lower the need: "
                "`rollout.max_context_tokens`, `model.lora` and `learner.offload`."
            )

    @property
    def beside_the_learner(self) -> MemoryBudget:
        """That of an embedded replica in a learner's worker."""
        learner, weights = self.budget, self.footprint.weights
        others = sum(learner.resident.values()) - weights
        return replace(learner, weights=weights, gradients=0, optimizer=0, other_models=others, offloads=False)

    @property
    def host_bytes(self) -> int:
        """What stays in main memory: offloaded state, and the weights of a sleeping server."""
        offloaded = self.budget.optimizer * (1 + self._has_critic) if self.budget.offloads else 0
        return offloaded + (self.footprint.weights if self._samples_here not in (None, "embedded") else 0)

    @property
    def _has_critic(self) -> bool:
        return self.recipe.algorithm.needs.critic

    @property
    def _samples_here(self) -> str | None:
        """Which sampler is on this device, if any."""
        sampler, cluster = self.recipe.sampler, self.recipe.cluster
        is_elsewhere = sampler.is_running or (cluster and not cluster.colocates)
        return None if is_elsewhere or (self.learns and not self.recipe.plays) else sampler.use

    @property
    def _frozen_bytes(self) -> int:
        """Of the teachers and the reference. On a cluster they are dealt out to the learners, or have workers."""
        model, cluster = self.recipe.model, self.recipe.cluster
        frozen, dtype = model.model_copy(update={"lora": None}), self.card.dtype_for(model.dtype)
        sizes = [Footprint.of(config, frozen, dtype).weights for config in self.teachers]
        if self.has_reference and (cluster or not model.lora):
            sizes.append(self.footprint.weights)
        if not cluster:
            return sum(sizes)
        return 0 if cluster.scorers else sum(sorted(sizes, reverse=True)[:: cluster.learners])

    def _sharded(self, whole: MemoryBudget, ranks: int) -> MemoryBudget:
        settings, footprint = self.recipe.learner, self.footprint
        held = find_backend(settings.use).bytes_held(Job(settings, self.recipe.model, self.config, ranks), footprint)
        sizes = whole.weights, whole.gradients, whole.optimizer
        weights, gradients, optimizer = (size * held // footprint.training_state for size in sizes)
        if settings.offload:  # FSDP keeps all three in main memory
            return replace(whole, weights=0, gradients=0, optimizer=weights + gradients + optimizer)
        return replace(whole, weights=weights, gradients=gradients, optimizer=optimizer)

    def _problem(self) -> str | None:
        card, budget = self.card, self.budget
        need, has = budget.state, card.memory + (psutil.swap_memory().total if card.is_cpu else 0)
        if self._samples_here not in (None, "embedded"):
            need = max(need, sum(budget.resident.values()) + self.footprint.weights)
        if need > has:
            what = "weights, gradients and optimizer" if self.learns else "weights"
            others = ", with the other models beside them," if budget.other_models else ""
            return f"its {what}{others} take {gigabytes(need)}, and {card.name} has {gigabytes(has)}."
        if card.host_memory is not None and not card.is_cpu and self.host_bytes > card.host_memory:
            return f"it takes {gigabytes(self.host_bytes)} of main memory, of {gigabytes(card.host_memory)}."
        return None

    def _cures(self) -> Iterator[str]:
        """Overrides with which there is also room for a short batch."""
        recipe, cluster = self.recipe, self.recipe.cluster or ClusterSettings()

        def fits(**sections: Any) -> bool:
            plan = replace(self, recipe=recipe.model_copy(update=sections))
            least = sum(plan.budget.training(1024, recomputes=True).values())
            return not plan._problem() and (least if self.learns else plan.budget.state) <= self.card.memory

        if self.learns and fits(model=recipe.model.model_copy(update={"lora": LoraSettings(rank=32)})):
            yield "model.lora.rank=32"
        if self.learns and fits(learner=recipe.learner.model_copy(update={"offload": True})):
            yield "learner.offload=true"
        if fits(model=recipe.model.model_copy(update={"dtype": "bfloat16"})):
            yield "model.dtype=bfloat16, which is slow on this device"
        for ranks in _RANK_COUNTS if self.learns and not self.card.is_cpu else ():
            if fits(cluster=cluster.model_copy(update={"learners": ranks})):
                yield f"cluster.learners={ranks}, on so many of these GPUs"
                break


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.1f} GB"
