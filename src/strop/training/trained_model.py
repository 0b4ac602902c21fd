"""A learner in terms of samples: the policy's or the critic's. It counts what its passes cost."""

import logging
import math
import statistics
import time
from collections import Counter, defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from strop.algorithms.objective import denominators
from strop.algorithms.sample import Sample, Tokens, hand_out, joined
from strop.algorithms.settings import AlgorithmSettings
from strop.errors import RunError
from strop.learning.learner import Batch, Learner, Loss
from strop.runs.folder import Metrics

log = logging.getLogger(__name__)

_MAX_SKIPS_IN_A_ROW = 3


class TrainedModel:
    def __init__(self, learner: Learner, algorithm: AlgorithmSettings) -> None:
        self.learner, self._algorithm = learner, algorithm
        self._skips_in_a_row = 0
        self._costs: Counter[str] = Counter()
        self._optimizer_s = 0.0
        self._updates: dict[str, list[float]] = defaultdict(list)
        self._tokens: dict[str, list[Tensor]] = defaultdict(list)

    async def forward(self, samples: Sequence[Sample], *outputs: str) -> Tokens:
        output = await self.learner.forward(Batch([sample.episode for sample in samples]), outputs)
        self._costs["flops"] += output.flops
        return output.values

    async def fill(self, samples: Sequence[Sample], **outputs: str) -> None:
        """Gives the samples that lack them these columns, each from the model's output of that name."""
        if lacking := [sample for sample in samples if outputs.keys() - sample.columns.keys()]:
            values = await self.forward(lacking, *outputs.values())
            for column, output in outputs.items():
                hand_out(lacking, column, values.get(output, torch.empty(0)))

    async def backward(self, update: Sequence[Sample], computed: Sequence[Sample], loss: Loss, more: Tokens) -> Tokens:
        """`computed` are those of the update's samples that have a gradient, and `more` are further columns."""
        divisors = denominators(update, computed, self._algorithm)
        batch = Batch([sample.episode for sample in computed], {**joined(computed), **more}, divisors)
        output = await self.learner.forward_backward(batch, loss)
        self._costs.update(flops=output.flops, tokens=output.computed_tokens)
        self._updates["loss"].append(float((output.values["loss"] / divisors).sum()) if computed else 0.0)
        for name in output.values.keys() - {"loss", "logprob"}:
            self._tokens[name].append(output.values[name])
        return output.values

    async def apply(self, learning_rate: float) -> None:
        started = time.perf_counter()
        self._updates["grad_norm"].append(norm := await self.learner.step(learning_rate))
        self._optimizer_s += time.perf_counter() - started
        self._skips_in_a_row = 0 if math.isfinite(norm) else self._skips_in_a_row + 1
        if self._skips_in_a_row == _MAX_SKIPS_IN_A_ROW:
            raise RunError(f"{_MAX_SKIPS_IN_A_ROW} gradients in a row were not finite. None was applied.")
        if self._skips_in_a_row:
            self._costs["skips"] += 1
            log.warning("A gradient was not finite, so its update was skipped.")

    def report(self) -> Metrics:
        """Of all since the last report: means over updates, means over computed tokens, and costs."""
        means = self._updates | {name: [float(torch.cat(each).mean())] for name, each in self._tokens.items()}
        metrics: Metrics = {name: _finite_mean(means.get(name, ())) for name in sorted({"loss", "grad_norm", *means})}
        metrics |= {"updates/skipped": self._costs["skips"], "tokens/computed": self._costs["tokens"]}
        metrics |= {"flops/train": self._costs["flops"], "time/optimizer_s": self._optimizer_s}
        for record in (self._costs, self._updates, self._tokens):
            record.clear()
        self._optimizer_s = 0.0
        return metrics


def _finite_mean(values: Sequence[float]) -> float | None:
    finite = list(filter(math.isfinite, values))
    return statistics.fmean(finite) if finite else None
