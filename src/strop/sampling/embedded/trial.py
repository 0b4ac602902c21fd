"""The trial of the sampler's fast paths: a prefill and a few decode steps, against the plain path."""

import statistics

import numpy as np

from strop.models.fast_paths.trials import Trial
from strop.models.model import Model
from strop.sampling.embedded.engine import Engine
from strop.sampling.embedded.job import Job
from strop.sampling.sampler import SamplingParams

_TOKENS = 4
_CACHE_TOKENS = 8192


def _sample(model: Model) -> list[Job]:
    """Two samples of one prompt, one that departs from it, and one apart. On a GPU, they fill more than a page."""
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
    """Rounding can change a token or an expert, after which two samples differ. It cannot change most."""
    gaps_by_step: list[list[float]] = [[] for _ in range(_TOKENS)]
    for ours, theirs in zip(fast, plain, strict=True):
        for step, (one, other) in enumerate(zip(ours.logprobs, theirs.logprobs, strict=True)):
            end = len(ours.ids) - len(ours.logprobs) + step + 1
            if ours.ids[:end] == theirs.ids[:end]:
                gaps_by_step[step].append(abs(one - other))
    if not all(gaps_by_step):
        return "it samples other tokens than the plain path"
    # The first token comes from the prefill and the others from decoding, so neither may hide the other.
    prefill, *decoding = gaps_by_step
    gap = max(statistics.median(prefill), statistics.median(gap for step in decoding for gap in step))
    return None if gap < limit else f"its log-probabilities differ from the plain path's by {gap:.2g}"


SAMPLING = Trial(
    "sampling",
    ("cpu_products", "cpu_kernels", "paged_attention", "flex_attention", "compile", "cuda_graphs"),
    _sample,
    _compare,
)
