"""Runs requests through the model, and turns its outputs into tokens and scores."""

import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from strop.episodes.routes import Choices, tidy
from strop.errors import Diverged
from strop.models.experts import Routing
from strop.models.layers import fast_kernels
from strop.models.model import Model, policy_logprobs
from strop.sampling import graphs
from strop.sampling.cache import SPARE_STATES, PrefixCache
from strop.sampling.choice import draw, truncated
from strop.sampling.sampler import Decode, Params, Usage
from strop.sampling.scheduler import Request, schedule

_HEAD_ROWS = 256
_BURST_STEPS = 16


@dataclass(eq=False, kw_only=True)
class Job(Request):
    """Samples with `params`, or else scores `targets` and notes the `top_k` at each."""

    params: Params
    targets: Sequence[int] = ()
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_ids: list[list[int]] = field(default_factory=list)
    top_logprobs: list[list[float]] = field(default_factory=list)
    ended_by: Literal["stop_id", "stop_string", "length"] | None = None
    routes: list[Choices] = field(default_factory=list)
    is_noted: bool = True
    """Whether `routes` cover all that it has sampled."""

    def note_route(self, cache: PrefixCache) -> None:
        if cache.experts and not self.is_noted:
            self.routes.append(np.stack([cache.experts[slot] for slot in self.slots[: len(self.ids) - 1]]))
        self.is_noted = True

    def release(self, cache: PrefixCache) -> None:
        self.note_route(cache)
        super().release(cache)


class Engine:
    def __init__(self, model: Model, decode: Decode, capacity: int, max_batch_tokens: int) -> None:
        self._model, self._decode, self._max_batch_tokens = model, decode, max_batch_tokens
        self._decoder = graphs.Decoder(model) if model.fast else None
        self._may_end = cache(self._may_end_one_of)
        spare_states = SPARE_STATES if model.recurrent else None
        if not model.is_tree:  # it computes any chunk from the root, and only one token from a state
            spare_states, self._max_batch_tokens = 0, capacity
        self._new_cache = partial(PrefixCache, capacity, spare_states)
        self.cache = self._new_cache()
        self.version = 0
        self.usage = Usage()

    def restart(self, requests: Collection[Request], version: int) -> None:
        """Forgets all attention state. The requests compute theirs again."""
        for request in requests:
            request.release(self.cache)
        self.cache, self.version = self._new_cache(), version
        self._model.forget_copies()

    @torch.inference_mode()
    def step(self, jobs: Sequence[Job], paused: Collection[Request]) -> None:
        started = time.perf_counter()
        decoding = [job for job in jobs if _only_decodes(job)] if self._decoder else []
        others = [job for job in jobs if not _only_decodes(job)] if decoding else jobs
        if self.cache.room < len(decoding) + sum(len(job.ids) - len(job.slots) for job in others):
            decoding, others = [], jobs  # an ordinary pass decides who gives way
        if others:
            self._pass(others, paused)
        if decoding:
            with fast_kernels():
                self._burst(decoding[: graphs.MAX_ROWS])
        self.usage.seconds += time.perf_counter() - started

    def _pass(self, jobs: Sequence[Job], paused: Collection[Request]) -> None:
        model, cache = self._model, self.cache
        passed = {job.slots[-1] for job in jobs if job.slots and job.logprobs}
        batch = schedule(jobs, cache, self._max_batch_tokens, paused)
        layout = model.layout(batch.branches, partial(cache.store, model.tensor(batch.slots)), cache.states)
        hidden = model.hidden(batch.ids, layout, routing=(routing := model.experts and Routing(model.experts)))
        if routing:
            cache.experts.update(zip(batch.slots, tidy(routing.choices(model.layers)), strict=True))
        cache.thin_states(passed, {each.slots[-1] for each in (*jobs, *paused) if each.slots})
        served = [(job, row) for job in jobs for row in batch.outputs.get(job, ())]
        for use, scores in ((self._sample, False), (self._score, True)):
            wanted = [(job, row) for job, row in served if bool(job.targets) == scores]
            for start in range(0, len(wanted), _HEAD_ROWS):
                owners, rows = zip(*wanted[start : start + _HEAD_ROWS], strict=True)
                distinct, way_back = np.unique(rows, return_inverse=True)
                logits = model.logits(hidden[model.tensor(distinct)])
                use(owners, logits if tuple(distinct) == rows else logits[model.tensor(way_back)])
        self.usage.recomputed_tokens += batch.recomputed
        pairs = int(layout.positions.sum()) + len(batch.ids)
        self.usage.flops += model.footprint.flops(len(batch.ids), pairs, len({row for _, row in served}))

    def _burst(self, jobs: list[Job]) -> None:
        assert self._decoder
        cache = self.cache
        jobs.sort(key=lambda job: job.slots.tobytes())  # those with a common start side by side
        longest = max(job.params.max_tokens - len(job.logprobs) for job in jobs)
        steps = min(_BURST_STEPS, longest, cache.room // len(jobs))
        spare = np.array(cache.take(len(jobs) * steps)).reshape(len(jobs), steps)
        paths, ids = [np.array(job.slots) for job in jobs], [job.ids[-1] for job in jobs]
        results = self._decoder.burst(cache.tensors(), paths, ids, [job.params for job in jobs], spare)
        tokens = pairs = 0
        for slots, (sampled, logprobs) in zip(spare.T.tolist(), results, strict=True):
            for job, slot, token, logprob in zip(jobs, slots, sampled, logprobs, strict=True):
                if job.ended_by:  # the GPU went on regardless
                    cache.give_back(slot)
                    continue
                job.advance(cache, slot)
                job.wanted += 1
                tokens, pairs = tokens + 1, pairs + len(job.ids)
                self._append(job, token, logprob)
        self.usage.flops += self._model.footprint.flops(tokens, pairs, tokens)

    def _sample(self, jobs: Sequence[Job], logits: Tensor) -> None:
        model, params = self._model, [job.params for job in jobs]
        temperatures = [each.temperature or 1.0 for each in params]
        tempered = 1.0 if set(temperatures) == {1.0} else torch.tensor(temperatures, device=model.device)[:, None]
        logprobs = policy_logprobs(logits, model.vocabulary, tempered)
        weights = logprobs.exp()
        for row, each in enumerate(params):
            if each.temperature == 0 or each.top_k or each.top_p < 1:
                weights[row] = truncated(weights[row], each.top_k if each.temperature else 1, each.top_p)
        tokens = draw(
            weights, model.tensor([each.seed for each in params]), model.tensor([len(job.ids) for job in jobs])
        )
        chosen = logprobs.gather(1, tokens[:, None])[:, 0]
        for job, token, logprob in zip(jobs, tokens.tolist(), chosen.tolist(), strict=True):
            self._append(job, token, logprob)

    def _append(self, job: Job, token: int, logprob: float) -> None:
        if not math.isfinite(logprob):
            raise Diverged("The model's output is not finite: its weights are damaged, or training has diverged.")
        params = job.params
        job.ids.append(token)
        job.logprobs.append(logprob)
        job.versions.append(self.version)
        if token in params.stop_ids:
            job.ended_by = "stop_id"
        elif params.stop_strings and self._may_end(token, params.stop_strings) and self._wrote_a_stop(job):
            job.ended_by = "stop_string"
        elif len(job.logprobs) == params.max_tokens:
            job.ended_by = "length"
        job.is_noted = False
        if job.ended_by:
            job.note_route(self.cache)

    def _may_end_one_of(self, token: int, stops: Sequence[str]) -> bool:
        # Decoded alone, a token may lose a space, or be part of a character.
        text = self._decode([token])
        return any(stop[-1] in text or stop[-1].isspace() or not stop[-1].isascii() for stop in stops)

    def _wrote_a_stop(self, job: Job) -> bool:
        stops = job.params.stop_strings
        reach = max(len(stop.encode()) for stop in stops)  # a token is at least one byte
        tail = self._decode(job.ids[-min(reach, len(job.logprobs)) :])
        return any(stop in tail for stop in stops)

    def _score(self, jobs: Sequence[Job], logits: Tensor) -> None:
        seen: Counter[Job] = Counter()
        targets = []
        for job in jobs:
            targets.append(job.targets[len(job.logprobs) + seen[job]])
            seen[job] += 1
        logprobs = logits.float().log_softmax(-1)
        chosen = logprobs.gather(1, self._model.tensor(targets)[:, None])[:, 0]
        vocabulary = self._model.vocabulary
        top = logprobs[:, :vocabulary].topk(min(max(job.params.top_k for job in jobs), vocabulary))
        for job, logprob, ids, values in zip(jobs, chosen.tolist(), top[1].tolist(), top[0].tolist(), strict=True):
            job.logprobs.append(logprob)
            job.top_ids.append(ids[: job.params.top_k])
            job.top_logprobs.append(values[: job.params.top_k])
            if len(job.logprobs) == len(job.targets):
                job.ended_by = "length"


def _only_decodes(job: Job) -> bool:
    is_plain = not job.targets and not job.params.top_k and job.params.top_p == 1
    return is_plain and bool(job.logprobs) and len(job.slots) == len(job.ids) - 1
