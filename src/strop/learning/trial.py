"""The trial of the learner's fast paths: a small forward and backward pass, against the plain path."""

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
"""Log-probabilities, and gradients by the kind of parameter."""

PATHS: tuple[FastPath, ...] = ("cpu_products", "flex_attention", "compile")
"""Those that a learner uses."""

_FLOOR = 0.01
"""Of the largest gradient. A smaller one, such as that of the keys' bias, is mostly rounding."""


def training_trial(settings: LearnerSettings) -> Trial:
    return Trial("training", PATHS, partial(_train, settings), _compare)


def _train(settings: LearnerSettings, model: Model) -> _Result:
    """Three replies to one prompt. On a GPU, they fill more than a tile."""
    size, rng = 100 if model.memory.card.is_recent_gpu else 4, np.random.default_rng(0)
    prompt, *replies = (tuple(ids) for ids in rng.integers(model.vocabulary, size=(4, size)).tolist())
    start = Segment(None, "prompt", prompt)
    episodes = [Episode({}, segments=[start, Segment(0, "demonstration", reply)]) for reply in replies]
    batch = Batch(episodes, {"weight": torch.from_numpy(rng.normal(size=3 * size)).float()})
    if can_replay(config := model.network.config):  # whatever the recipe says
        model.experts = shape_of(config)
    scoring = Scoring(model, 1.0, batch, _loss)
    with torch.enable_grad():
        for micro in pack_cheaply(episodes, [4 * size if model.is_tree else 1]):
            if model.experts:  # or rounding would choose others
                experts, chosen = model.experts
                forced = rng.random((len(micro.ids), model.layers, experts)).argsort()[..., :chosen]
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
    if not (gap := float((fast[0] - plain[0]).abs().mean())) < limit:
        return f"its log-probabilities differ from the plain path's by {gap:.2g}"
    norms = {kind: math.hypot(*(float(each.norm()) for each in own)) for kind, own in plain[1].items()}
    for kind, expected in plain[1].items():
        distance = math.hypot(*(float(one.dist(other)) for one, other in zip(fast[1][kind], expected, strict=True)))
        if not (error := distance / max(norms[kind], _FLOOR * max(norms.values()), 1e-30)) < limit:
            return f"its gradient of {kind} differs from the plain path's by {error:.0%}"
    return None
