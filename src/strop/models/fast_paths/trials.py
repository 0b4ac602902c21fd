"""A fast path proves itself on this machine before it is trusted: its results must be those of the plain path.

Trials run on the first layers of the model itself. Those have its shapes, so the run needs the same compiled programs.
And rounding has not added up over its depth, so the limits can be tight in bf16 too.
"""

import copy
import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from strop.models import experts, layers
from strop.models.attention.hybrid import mixer_of
from strop.models.attention.layout import Branch
from strop.models.fast_paths import linear
from strop.models.fast_paths.switches import NEEDS, FastPath, FastPaths, describe
from strop.models.model import Model
from strop.models.vision.tower import Vision

LIMITS = {torch.float32: 1e-3, torch.bfloat16: 0.08}
"""Of a difference in log-probability, and of a gradient's relative error."""


@dataclass(frozen=True)
class Trial:
    """A small piece of work, to be done with fast paths and without."""

    name: str
    paths: tuple[FastPath, ...]
    """Those that it uses. Each comes after any that it needs."""
    run: Callable[[Model], Any]
    compare: Callable[[Any, Any, float], str | None]
    """From the fast result, the plain one and the limit, to what is wrong, if anything."""


@dataclass(frozen=True)
class Verdict:
    """Of a trial with one path on, beside those that passed before it."""

    path: FastPath
    problem: str | None
    first_s: float = 0.0
    """With any compilation."""


def prove(model: Model, trial: Trial) -> None:
    """Turns off each of the model's paths that fails the trial, with one warning."""
    paths = [path for path in trial.paths if path in model.fast]
    if paths and trial.name not in model.fast.proven:
        model.fast.proven.add(trial.name)
        model.fast.turn_off(model.run_now(_failures, model, trial, paths))


def _failures(model: Model, trial: Trial, paths: Sequence[FastPath]) -> dict[FastPath, str]:
    try:
        bench = Bench(model, trial)
    except Exception as error:
        failures = dict.fromkeys(paths, f"its trial could not be set up: {describe(error)}")
    else:
        # Usually all pass together, which spares compiling for each alone.
        verdicts = bench.one_by_one(paths) if bench.problem_with(paths) else []
        failures = {verdict.path: verdict.problem for verdict in verdicts if verdict.problem}
        del bench
    _collect(model)
    model.forget_copies()
    return failures


def _collect(model: Model) -> None:
    """A trial's graphs and layers are held in cycles. They take memory, and must not be freed during a capture."""
    if model.device.type != "cpu":
        gc.collect()


class Bench:
    """Runs one trial on a model's first layers, with whichever paths are asked for."""

    def __init__(self, model: Model, trial: Trial) -> None:
        self._trial, self._model = trial, _first_layers(model)
        self._expected = self.run_with(())

    def run_with(self, paths: Sequence[FastPath]) -> Any:
        _collect(self._model)
        self._model.fast.on = frozenset(paths)
        return self._trial.run(self._model)

    def problem_with(self, paths: Sequence[FastPath]) -> str | None:
        try:
            return self._trial.compare(self.run_with(paths), self._expected, LIMITS[self._model.dtype])
        except Exception as error:  # a compiler or a driver can fail in any way
            return describe(error)

    def one_by_one(self, paths: Sequence[FastPath]) -> list[Verdict]:
        """One whose need has failed is left out."""
        verdicts, passed = [], list[FastPath]()
        for path in paths:
            if path in NEEDS and NEEDS[path] not in passed:
                continue
            started = time.perf_counter()
            problem = self.problem_with([*passed, path])
            verdicts.append(Verdict(path, problem, time.perf_counter() - started))
            if not problem:
                passed.append(path)
        return verdicts


def _first_layers(model: Model) -> Model:
    """A model with paths and gradients of its own. It shares the tensors that are already on the device."""
    small, network = copy.copy(model), model.network
    small.fast, small.masters, small.lend_memory = FastPaths(), {}, None
    small.layers = _layers_of_every_kind(model)
    dropped = set(model.decoder_layers[small.layers :])
    shared: dict[int, Any] = {id(model.fast): small.fast} | {id(layer): nn.Identity() for layer in dropped}
    shared |= {id(config): config for config in (network.config, network.config.get_text_config())}
    unused = {parameter for layer in dropped for parameter in layer.parameters()}
    for parameter in set(network.parameters()) - unused:
        value = parameter.data.to(model.device, model.dtype)
        # Some models have biases and norms in the hundreds, where bf16's rounding alone would pass the limits.
        shared[id(parameter)] = nn.Parameter(value.clamp(-1, 1) if value.ndim == 1 else value, parameter.requires_grad)
    linear.drop_packed(network)
    small.network = copy.deepcopy(network, shared)
    for stack in small.network.modules():
        if isinstance(stack, nn.ModuleList) and len(stack) == model.layers and dropped:
            del stack[small.layers : len(stack) if isinstance(stack[-1], nn.Identity) else 0]
    small.network.to(model.device)
    small.decoder_layers = layers.of_decoder(small.network)
    small.recurrent = {index for index in model.recurrent if index < small.layers}
    small.vision = model.vision and Vision(small.network, model.vision.processor)
    small.project = _neutral_head(small)
    return small


def _layers_of_every_kind(model: Model) -> int:
    """How many layers it takes to have two, and each kind of attention and of feed-forward."""
    if not model.is_tree:  # its own cache expects them all
        return model.layers
    types = getattr(model.network.config.get_text_config(), "layer_types", None) or [None] * model.layers
    kinds = [
        (kind, bool(mixer_of(layer)), experts.is_routed(layer))
        for kind, layer in zip(types, model.decoder_layers, strict=False)
    ]
    return min(max(2, 1 + max(map(kinds.index, kinds))), model.layers)


@torch.no_grad()
def _neutral_head(model: Model) -> Callable[[Tensor], Tensor]:
    """The model's head on reversed features, scaled to logits of about 1.

    After a few layers, a tied head is so sure of the last token that no fault would move its log-probability.
    """
    head = model.network.get_output_embeddings()
    ids = np.random.default_rng(0).integers(model.vocabulary, size=8).tolist()
    hidden = model.hidden(ids, model.layout([Branch(np.arange(8), 8, ids)]))
    spread = float(head(hidden.flip(-1)).float().std(1).mean()) or 1.0
    return lambda states: head(states.flip(-1) / spread)
