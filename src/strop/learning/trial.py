"""The start-up trial of the learner's fast paths: a small forward and backward pass must match the plain path's."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from strop.episodes.episode import Episode, Segment
from strop.learning.learner import Batch, LearnerSettings
from strop.learning.packing import pack_cheaply
from strop.learning.passes import Passes
from strop.learning.scoring import Scoring
from strop.models.experts import can_replay, shape_of
from strop.models.fast_paths.switches import FastPath
from strop.models.fast_paths.trials import Trial
from strop.models.model import Model

_Result = tuple[Tensor, dict[str, list[Tensor]]]
"""Log-probabilities, and gradients by the kind of parameter: its name without the layer's number."""

TRAINING_PATHS: tuple[FastPath, ...] = ("cpu_products", "flex_attention", "compile")
"""The fast paths that a learner uses."""

_NORM_FLOOR = 0.01
"""As a share of the largest gradient norm, the least that an error is measured against. A smaller gradient, such as
that of the keys' bias, is mostly rounding."""


def training_trial(settings: LearnerSettings) -> Trial:
    """Return the trial that each fast path must pass on this machine before a learner uses it."""
    return Trial("training", TRAINING_PATHS, partial(_train, settings), _compare)


def _train(settings: LearnerSettings, model: Model) -> _Result:
    """Run three replies to one prompt forward and backward. On a GPU they fill more than one attention tile."""
    size = 100 if model.memory.card.is_recent_gpu else 4
    rng = np.random.default_rng(0)
    prompt, *replies = (tuple(ids) for ids in rng.integers(model.vocabulary, size=(4, size)).tolist())
    start = Segment(None, "prompt", prompt)
    episodes = [Episode({}, segments=[start, Segment(0, "demonstration", reply)]) for reply in replies]
    batch = Batch(episodes, {"weight": torch.from_numpy(rng.normal(size=3 * size)).float()})
    if can_replay(model.network.config):  # whether or not the recipe asks for router replay
        model.experts = shape_of(model.network.config)
    scoring = Scoring(model, 1.0, batch, _loss)
    with torch.enable_grad():
        for micro in pack_cheaply(episodes, [4 * size if model.is_tree else 1]):
            if model.experts:  # they are forced, or rounding would make the two paths choose different ones
                expert_count, top_k = model.experts
                forced = rng.random((len(micro.ids), model.layers, expert_count)).argsort()[..., :top_k]
                micro = replace(micro, experts=forced.astype(np.int16))
            hidden = Passes(model, settings, 1.0).hidden(micro)
            hidden.backward(scoring.add(hidden, micro, model.logits))
    gradients = defaultdict(list)
    for name, parameter in model.network.named_parameters():
        if parameter.grad is not None:
            gradients[re.sub(r"\d+\.", "", name)].append(parameter.grad)
            parameter.grad = None
    return scoring.values["logprob"], gradients


def _loss(tokens: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {"loss": tokens["weight"] * tokens["logprob"], "logprob": tokens["logprob"]}


def _compare(fast: _Result, plain: _Result, limit: float) -> str | None:
    """Return what is wrong with the fast result, if anything. The comparisons are written so that a NaN fails them."""
    fast_logprobs, fast_gradients = fast
    plain_logprobs, plain_gradients = plain
    difference = float((fast_logprobs - plain_logprobs).abs().mean())
    if not difference < limit:
        return f"its log-probabilities differ from the plain path's by {difference:.2g}"
    norms = {kind: _norm(gradients) for kind, gradients in plain_gradients.items()}
    for kind, gradients in plain_gradients.items():
        pairs = zip(fast_gradients[kind], gradients, strict=True)
        distance = math.hypot(*(float(given.dist(expected)) for given, expected in pairs))
        error = distance / max(norms[kind], _NORM_FLOOR * max(norms.values()), 1e-30)
        if not error < limit:
            return f"its gradient of {kind} differs from the plain path's by {error:.0%}"
    return None


def _norm(tensors: list[Tensor]) -> float:
    return math.hypot(*(float(tensor.norm()) for tensor in tensors))
