"""The trial of the sampler's fast paths: a prefill and a few decode steps, against the plain path."""

import statistics
from itertools import chain

import numpy as np

from strop.models.fast_paths.trials import Trial
from strop.models.model import Model
from strop.sampling.embedded.engine import Engine
from strop.sampling.embedded.job import Job
from strop.sampling.sampler import SamplingParams

_TOKENS = 4
_CACHE_TOKENS = 8192


def _sample(model: Model) -> list[Job]:
    """Sample one prompt twice, one that departs from it, and an unrelated one. On a GPU they fill more than a page."""
    length = 150 if model.memory.card.is_recent_gpu else 12
    ids = np.random.default_rng(0).integers(model.vocabulary, size=length).tolist()
    requests = [
        (ids, SamplingParams(_TOKENS, seed=1)),
        (ids, SamplingParams(_TOKENS, seed=2, temperature=0.8)),
        (ids[:-5] + ids[:3], SamplingParams(_TOKENS, seed=3)),
        (ids[3:9], SamplingParams(_TOKENS - 1, seed=4, top_p=0.9)),
    ]
    jobs = [Job(list(prompt), len(prompt) - 1, params=params) for prompt, params in requests]
    engine = Engine(model, lambda ids: "", _CACHE_TOKENS, model.memory.prefill_tokens)
    while running := [job for job in jobs if not job.ended_by]:
        engine.advance(running, ())
    return jobs


def _compare(fast: list[Job], plain: list[Job], limit: float) -> str | None:
    """Compare log-probabilities as far as the samples agree.

    Rounding can change a token or an expert, after which two samples differ, but it cannot change most of them.
    """
    differences_by_step: list[list[float]] = [[] for _ in range(_TOKENS)]
    for fast_job, plain_job in zip(fast, plain, strict=True):
        for step, (fast_logprob, plain_logprob) in enumerate(zip(fast_job.logprobs, plain_job.logprobs, strict=True)):
            end = len(fast_job.ids) - len(fast_job.logprobs) + step + 1
            if fast_job.ids[:end] == plain_job.ids[:end]:
                differences_by_step[step].append(abs(fast_logprob - plain_logprob))
    if not all(differences_by_step):
        return "it samples other tokens than the plain path"
    # The first token comes from the prefill and the others from decoding, so neither may hide the other.
    prefill, *decoding = differences_by_step
    mismatch = max(statistics.median(prefill), statistics.median(chain.from_iterable(decoding)))
    return None if mismatch < limit else f"its log-probabilities differ from the plain path's by {mismatch:.2g}"


SAMPLING = Trial(
    "sampling",
    ("cpu_products", "cpu_kernels", "paged_attention", "flex_attention", "compile", "cuda_graphs"),
    _sample,
    _compare,
)
