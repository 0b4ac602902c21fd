"""Router replay for mixtures of experts: records which experts the routers choose, or forces given ones on them.

Routers differ in their scores, groups and weights, but each ends in a top-k over the experts. Only the ids of that
top-k are replaced. Its values are read from the router's own scores, so the router still gets its gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

ForcedExperts = NDArray[np.int16]
"""The experts that a pass must use, with shape [rows, layers, experts per token]."""
FREE = -1
"""Stands in `ForcedExperts` for a token whose experts are left to the router."""


def shape_of(config: Any) -> tuple[int, int] | None:
    """Return how many experts a layer has and how many a token gets, or None for a dense model."""
    config = config.get_text_config()
    counts = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    per_layer = next(filter(None, counts), None)
    per_token = getattr(config, "num_experts_per_tok", None)
    if isinstance(per_layer, int) and isinstance(per_token, int):
        return per_layer, per_token
    return None


def is_routed(layer: torch.nn.Module) -> bool:
    """Return whether a decoder layer has routed experts."""
    return any("experts" in name for name, _ in layer.named_parameters())


def use_grouped_products(network: Any) -> None:
    """Compute all of a layer's experts in one grouped matrix product.

    Inside a CUDA graph, transformers' own choice would copy an expert's weights for each token.
    """
    if network.config.get_text_config()._experts_implementation == "auto":
        network.set_experts_implementation("grouped_mm")


def can_replay(config: Any) -> bool:
    """Return whether the model has routers that can be replayed.

    DeepSeek-V2's cannot: it zeroes the scores of the other expert groups, so a replayed expert might get no weight.
    """
    return bool(shape_of(config)) and vars(config.get_text_config()).get("topk_method") != "group_limited_greedy"


class Routing:
    """The experts of one forward pass: those that were chosen, and any that are `forced`.

    `shape` is the result of `shape_of`, by which a router's top-k is recognised. `forced` has shape [rows, layers,
    experts per token].
    """

    def __init__(self, shape: tuple[int, int], forced: Tensor | None = None) -> None:
        self.shape, self.forced = shape, forced
        self.chosen: dict[int, Tensor] = {}
        """The experts of each row, by layer."""

    def run(self, layer: int, work: Callable[..., Any], *args: Any) -> Any:
        """Call `work`, which runs this layer, while its router is being intercepted."""
        with _RouterHook(self, layer):
            return work(*args)

    def choices(self, layers: int) -> Tensor:
        """Return the chosen experts as [rows, layers, experts per token]. Dense layers get 0, as in vLLM and SGLang."""
        zeros = torch.zeros_like(next(iter(self.chosen.values())))
        return torch.stack([self.chosen.get(layer, zeros) for layer in range(layers)], 1)


class _RouterHook(TorchFunctionMode):
    """Intercepts the top-k of one layer's router."""

    def __init__(self, routing: Routing, layer: int) -> None:
        super().__init__()
        self._routing, self._layer = routing, layer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, routing = func(*args, **kwargs or {}), self._routing
        if func not in (torch.topk, Tensor.topk) or (args[0].shape[-1], result[1].shape[-1]) != routing.shape:
            return result
        if routing.forced is not None:
            forced = routing.forced[:, self._layer].long().view_as(result[1])
            ids = torch.where(forced == FREE, result[1], forced)
            result = type(result)((args[0].gather(-1, ids), ids))
        routing.chosen[self._layer] = result[1].flatten(0, -2)
        return result
