"""Runs requests through the model, and turns its outputs into tokens and scores."""

import logging
import math
import time
from collections import Counter
from collections.abc import Collection, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch import Tensor

from strop.episodes.routes import tidy
from strop.errors import Diverged
from strop.models.attention.flex import TILE
from strop.models.attention.prefill import PagedPrefill
from strop.models.experts import Routing
from strop.models.fast_paths.switches import ON_CPU, ON_GPU
from strop.models.memory.budget import MAX_DECODE_ROWS, SAMPLING_HEAD_ROWS
from strop.models.model import Model
from strop.sampling.embedded import cuda_graphs as graphs
from strop.sampling.embedded.job import Job
from strop.sampling.embedded.kv_cache import SPARE_STATES, PrefixCache
from strop.sampling.embedded.scheduler import Pass, Request, preempt, schedule
from strop.sampling.embedded.token_sampling import RowParams, any_truncates, choose
from strop.sampling.sampler import Decode, Usage

log = logging.getLogger(__name__)

_BURST_STEPS = 16
_PAGE_SIZE = 16
"""Unless FlexAttention reads the cache: a page is then one of its tiles."""
_LEAST_BATCH_TOKENS = 256


class Engine:
    """The model runner: prefill in passes, and decoding in passes or, with the paged kernel, in bursts."""

    def __init__(self, model: Model, decode: Decode, capacity: int, max_batch_tokens: int) -> None:
        self._model, self._decode, self._capacity = model, decode, capacity
        # Without a tree, it computes any chunk from the root, and only one token from a state.
        self._max_batch_tokens = max_batch_tokens if model.is_tree else capacity
        self._decoder: graphs.Decoder | None = None
        self._may_end = cache(self._may_end_one_of)
        self._has_borrowed, self._may_borrow = False, True
        self.cache = self._new_cache()
        self.version = 0
        self.usage = Usage()

    def _new_cache(self) -> PrefixCache:
        model, is_tiled = self._model, "flex_attention" in self._model.fast
        spare_states = 0 if not model.is_tree else SPARE_STATES if model.recurrent else None
        return PrefixCache(self._capacity, TILE if is_tiled else _PAGE_SIZE, spare_states, is_compiled=is_tiled)

    def restart(self, requests: Collection[Request], version: int) -> None:
        """Empties the KV cache. The requests compute their tokens again."""
        for request in requests:
            request.release(self.cache)
        self.cache, self.version, self._has_borrowed = self._new_cache(), version, False
        self._model.forget_copies()

    @property
    def can_borrow(self) -> bool:
        return bool(self._model.lend_memory) and self._may_borrow and not self._has_borrowed

    def borrow(self) -> None:
        """Adds what the learner can spare to the cache, until the next restart."""
        assert self._model.lend_memory
        self._has_borrowed = True
        self.cache.enlarge(self._model.lend_memory() // self._model.footprint.cache_per_token)

    def step(self, jobs: Sequence[Job], paused: Collection[Request]) -> None:
        """`advance`, which after a failure is tried again without a fast path, or in less memory."""
        started = time.perf_counter()

        def start_over() -> None:
            self.restart([*jobs, *paused], self.version)

        def work() -> None:
            self.advance([job for job in jobs if not job.ended_by], paused)

        while True:
            try:
                self._model.fast.attempt(work, start_over, ON_CPU + ON_GPU)
                break
            except torch.OutOfMemoryError:
                if not self._shrink():
                    raise
            start_over()  # only here is the failed pass's memory free
        self.usage.seconds += time.perf_counter() - started

    def _shrink(self) -> bool:
        """Whether anything was left to make smaller."""
        before = self._capacity, self._max_batch_tokens, self._may_borrow and self._has_borrowed
        self._may_borrow &= not self._has_borrowed
        self._capacity = max(self._capacity * 3 // 4, min(self._model.memory.context_tokens, self._capacity))
        if self._model.is_tree:
            self._max_batch_tokens = max(self._max_batch_tokens // 2, min(_LEAST_BATCH_TOKENS, self._max_batch_tokens))
        if (self._capacity, self._max_batch_tokens, False) == before:
            return False
        log.warning("The sampler ran out of memory, and goes on with a smaller KV cache and smaller passes.")
        return True

    @torch.inference_mode()
    def advance(self, jobs: Sequence[Job], paused: Collection[Request]) -> None:
        """One pass for the jobs that have tokens to read, and then a burst for those that only decode."""
        bursts = "paged_attention" in self._model.fast
        others = [job for job in jobs if not (bursts and job.only_decodes)]
        passed = {job.path.slots[-1] for job in others if job.path and job.logprobs}
        batch = schedule(others, self.cache, self._max_batch_tokens, paused, len(jobs) - len(others))
        if batch.ids:
            self._pass(batch, others)
            self.cache.thin_states(passed, {each.path.slots[-1] for each in (*jobs, *paused) if each.path})
        # After a full pass more is to be read, and those jobs should not miss a burst.
        has_decoded = bursts and len(batch.ids) < self._max_batch_tokens and self._burst(jobs, paused)
        if jobs and not (batch.ids or has_decoded):  # one sequence fills the cache, in pages that others began
            self.restart([*jobs, *paused], self.version)

    def _pass(self, batch: Pass, jobs: Sequence[Job]) -> None:
        model, cache = self._model, self.cache
        store, routing = partial(cache.store, model.tensor(batch.slots)), model.experts and Routing(model.experts)
        layout = (
            PagedPrefill(batch.branches, self._max_batch_tokens, model.device, store)
            if "flex_attention" in model.fast
            else model.layout(batch.branches, store, cache.states)
        )
        hidden = model.hidden(batch.ids, layout, routing=routing)
        if routing:
            cache.store_experts(np.array(batch.slots), tidy(routing.choices(model.layers).cpu().numpy()))
        served = [(job, row) for job in jobs for row in batch.outputs.get(job, ())]
        for use, scores in ((self._sample, False), (self._score, True)):
            wanted = [(job, row) for job, row in served if bool(job.targets) == scores]
            for start in range(0, len(wanted), SAMPLING_HEAD_ROWS):
                owners, rows = zip(*wanted[start : start + SAMPLING_HEAD_ROWS], strict=True)
                distinct, way_back = np.unique(rows, return_inverse=True)
                logits = model.logits(hidden[model.tensor(distinct)])
                use(owners, logits if tuple(distinct) == rows else logits.index_select(0, model.tensor(way_back)))
        self.usage.recomputed_tokens += batch.recomputed
        pairs = int(layout.positions.sum()) + len(batch.ids)
        self.usage.flops += model.footprint.flops(len(batch.ids), pairs, len({row for _, row in served}))

    def _burst(self, jobs: Sequence[Job], paused: Collection[Request]) -> bool:
        """Whether any job was left to decode, once there was room."""
        cache, decoding = self.cache, [job for job in jobs if job.only_decodes][:MAX_DECODE_ROWS]
        steps = min(_BURST_STEPS, max((job.params.max_tokens - len(job.logprobs) for job in decoding), default=0))
        preempt(decoding, steps, jobs, cache, paused)
        # Those with a common start side by side.
        decoding = sorted((job for job in decoding if job.path), key=lambda job: job.path.slots.tobytes())
        if not decoding:
            return False
        if not self._decoder or self._decoder.paths != self._model.fast.on:
            self._decoder = graphs.Decoder(self._model)
        spare, pages = cache.reserve([job.path for job in decoding], steps)
        paths, ids = [np.array(job.path.slots) for job in decoding], [job.ids[-1] for job in decoding]
        results = self._decoder.burst(cache.tensors(), paths, ids, [job.params for job in decoding], spare)
        try:
            for slots, step in zip(spare.T, results, strict=True):
                if step.experts is not None:
                    cache.store_experts(slots, tidy(step.experts))
                for job, token, logprob in zip(decoding, step.tokens, step.logprobs, strict=True):
                    if not job.ended_by:  # the GPU goes on regardless
                        self._append(job, token, logprob)
        finally:
            for job, own in zip(decoding, pages, strict=True):
                self._settle(job, own)
        return True

    def _settle(self, job: Job, pages: Sequence[int]) -> None:
        """Enters the tokens that a burst has read into the cache's tree."""
        read = job.ids[len(job.path) : -1]
        self.cache.append(job.path, read, pages)
        job.wanted += len(read)
        pairs = sum(range(len(job.ids) - len(read), len(job.ids)))
        self.usage.flops += self._model.footprint.flops(len(read), pairs, len(read))
        if job.ended_by:
            job.note_route(self.cache)

    def _sample(self, jobs: Sequence[Job], logits: Tensor) -> None:
        model, params = self._model, [job.params for job in jobs]
        positions = model.tensor([len(job.ids) for job in jobs])
        tokens, logprobs = choose(model, logits, RowParams.of(params, model.device), positions, any_truncates(params))
        for job, token, logprob in zip(jobs, tokens.tolist(), logprobs.tolist(), strict=True):
            self._append(job, token, logprob)
            if job.ended_by:
                job.note_route(self.cache)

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
