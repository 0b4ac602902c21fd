"""Router replay: notes which experts a model's own routers choose, or makes them choose given ones.

Routers differ in their scores, groups and weights, but each ends in a top-k over the experts. Only the ids of that are
replaced. Its values are read from the router's own scores, so the router still gets its gradient.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.overrides import TorchFunctionMode

Forced = NDArray[np.int16]
FREE = -1
"""In place of a token's experts: it is left to the router."""


def shape_of(config: Any) -> tuple[int, int] | None:
    """How many experts a layer has, and how many a token gets. None for a dense model."""
    config = config.get_text_config()
    counts = (getattr(config, name, None) for name in ("num_experts", "num_local_experts", "n_routed_experts"))
    experts, chosen = next(filter(None, counts), None), getattr(config, "num_experts_per_tok", None)
    return (experts, chosen) if isinstance(experts, int) and isinstance(chosen, int) else None


def is_routed(layer: torch.nn.Module) -> bool:
    return any("experts" in name for name, _ in layer.named_parameters())


def use_grouped_products(network: Any) -> None:
    """One product for all experts. transformers' own choice would copy an expert for each token in a CUDA graph."""
    if network.config.get_text_config()._experts_implementation == "auto":
        network.set_experts_implementation("grouped_mm")


def can_replay(config: Any) -> bool:
    """DeepSeek-V2's router zeroes the scores of other groups, so a replayed expert might get no weight."""
    return bool(shape_of(config)) and vars(config.get_text_config()).get("topk_method") != "group_limited_greedy"


class Routing:
    """Of one pass. `forced` is (rows, layers, choices)."""

    def __init__(self, shape: tuple[int, int], forced: Tensor | None = None) -> None:
        self.shape, self.forced = shape, forced
        self.chosen: dict[int, Tensor] = {}
        """By layer."""

    def run(self, layer: int, work: Callable[..., Any], *args: Any) -> Any:
        with _Router(self, layer):
            return work(*args)

    def choices(self, layers: int) -> Tensor:
        """(rows, layers, choices). A dense layer has zeros, as in vLLM and SGLang."""
        none = torch.zeros_like(next(iter(self.chosen.values())))
        return torch.stack([self.chosen.get(layer, none) for layer in range(layers)], 1)


class _Router(TorchFunctionMode):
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
