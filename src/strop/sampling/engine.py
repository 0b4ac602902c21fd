"""Runs the scheduler's passes through the model, and turns their outputs into tokens and scores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from strop.errors import RunError
from strop.models.attention import Tree
from strop.models.model import Model
from strop.sampling.cache import PrefixCache
from strop.sampling.choice import choose
from strop.sampling.sampler import Params
from strop.sampling.scheduler import Request, schedule

_HEAD_ROWS = 256

Decode = Callable[[Sequence[int]], str]


@dataclass(eq=False, kw_only=True)
class Job(Request):
    """Samples with `params`, or else scores `targets`."""

    params: Params | None = None
    targets: Sequence[int] = ()
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    ended_by: Literal["stop_id", "stop_string", "length"] | None = None


class Engine:
    def __init__(self, model: Model, decode: Decode, capacity: int, max_batch_tokens: int) -> None:
        self._model, self._decode, self._max_batch_tokens = model, decode, max_batch_tokens
        self.cache = PrefixCache(capacity)
        self.version = 0

    def restart(self, jobs: Sequence[Job], version: int) -> None:
        """Forgets all attention state. The jobs compute theirs again."""
        for job in jobs:
            job.release(self.cache)
        self._model.forget_copies()
        self.cache, self.version = PrefixCache(self.cache.capacity), version

    @torch.inference_mode()
    def step(self, jobs: Sequence[Job]) -> None:
        model = self._model
        batch = schedule(jobs, self.cache, self._max_batch_tokens)
        tree = Tree(batch.branches, model.device, partial(self.cache.store, model.tensor(batch.slots)))
        hidden = model.hidden(batch.ids, tree)
        served = [(job, row) for job in jobs for row in batch.outputs.get(job, ())]
        for use, samples in ((self._sample, True), (self._score, False)):
            wanted = [(job, row) for job, row in served if bool(job.params) == samples]
            for start in range(0, len(wanted), _HEAD_ROWS):
                owners, rows = zip(*wanted[start : start + _HEAD_ROWS], strict=True)
                use(owners, model.logits(hidden[model.tensor(rows)]))

    def _sample(self, jobs: Sequence[Job], logits: Tensor) -> None:
        params = [job.params for job in jobs if job.params]
        temperatures = logits.new_tensor([each.temperature or 1.0 for each in params])
        logprobs = self._model.sampling_logprobs(logits, temperatures[:, None])
        tokens = choose(logprobs, params, [len(job.ids) for job in jobs])
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        if not chosen.isfinite().all():
            raise RunError("The model's output is not finite: its weights are damaged, or training has diverged.")
        for job, each, token, logprob in zip(jobs, params, tokens.tolist(), chosen.tolist(), strict=True):
            job.ids.append(token)
            job.logprobs.append(logprob)
            job.versions.append(self.version)
            if token in each.stop_ids:
                job.ended_by = "stop_id"
            elif each.stop_strings and self._wrote_one_of(each.stop_strings, job):
                job.ended_by = "stop_string"
            elif len(job.logprobs) == each.max_tokens:
                job.ended_by = "length"

    def _wrote_one_of(self, stops: Sequence[str], job: Job) -> bool:
        reach = max(len(stop.encode()) for stop in stops)  # a token is at least one byte
        tail = self._decode(job.ids[-min(reach, len(job.logprobs)) :])
        return any(stop in tail for stop in stops)

    def _score(self, jobs: Sequence[Job], logits: Tensor) -> None:
        for job, logprobs in zip(jobs, logits.log_softmax(-1), strict=True):
            job.logprobs.append(float(logprobs[job.targets[len(job.logprobs)]]))
            if len(job.logprobs) == len(job.targets):
                job.ended_by = "length"
