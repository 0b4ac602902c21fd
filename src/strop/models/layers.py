"""Runs a model's own decoder layers with a pass's attention: as they are, compiled, or recomputed in backward."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from transformers.modeling_layers import GradientCheckpointingLayer

from strop.errors import RunError, shorten
from strop.models.attention import hybrid
from strop.models.attention.layout import Layout
from strop.models.experts import Routing

_aten = torch.ops.aten
_COSTLY = [_aten.mm.default, _aten.addmm.default, _aten._scaled_dot_product_flash_attention_for_cpu.default]


def of_decoder(network: Any) -> list[nn.Module]:
    """Not those of a vision tower."""
    decoder = network if network.config.get_text_config() is network.config else network.get_decoder()
    return [each for each in decoder.modules() if isinstance(each, GradientCheckpointingLayer)]


def take_over(layers: Sequence[nn.Module]) -> None:
    """From now on the network's forward pass needs the arguments `layout`, `recompute` and `routing`."""
    for index, layer in enumerate(layers):
        layer.forward = partial(_run, layer, index)
        if mixer := hybrid.mixer_of(layer):
            mixer.forward = partial(hybrid.mix, mixer)


def hand_back(layers: Sequence[nn.Module]) -> None:
    for module in filter(None, [*layers, *map(hybrid.mixer_of, layers)]):
        vars(module).pop("forward", None)


@contextlib.contextmanager
def recomputed(layers: Sequence[nn.Module]) -> Iterator[None]:
    """For layers that have not been taken over."""
    for layer in layers:
        layer.forward = partial(checkpoint, _forward, layer, use_reentrant=False)
    try:
        yield
    finally:
        hand_back(layers)


def _run(
    layer: nn.Module, index: int, *args: Any, layout: Layout, recompute: bool, routing: Routing | None, **kwargs: Any
) -> Any:
    # A layer is told nothing that depends on its number, so all of them share one compiled program.
    forward = _forward if layout.compiled == "no" else compiled(_forward, any_shape=layout.compiled == "any_shape")
    call = partial(forward, layer, attend=layout.at(index), **kwargs)
    if routing:
        call = partial(routing.run, index, call)
    if recompute:
        return checkpoint(call, *args, use_reentrant=False)
    if layout.compiled == "no" and layout.positions.is_cpu and torch.is_grad_enabled():
        # Norms and activations are quicker to compute again than their memory is to get from the system.
        keep_costly = partial(create_selective_checkpoint_contexts, _COSTLY)
        return checkpoint(call, *args, use_reentrant=False, context_fn=keep_costly)
    return call(*args)


def _forward(layer: nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@cache
def compiled(function: Callable[..., Any], any_shape: bool) -> Callable[..., Any]:
    program = torch.compile(function, fullgraph=True, dynamic=None if any_shape else False)

    def call(*args: Any, **kwargs: Any) -> Any:
        with torch._dynamo.config.patch(recompile_limit=256):
            return program(*args, **kwargs)

    return call


@contextlib.contextmanager
def fast_kernels() -> Iterator[None]:
    """They depend on a compiler and a driver, which can fail in many ways. All have the same cure."""
    try:
        yield
    except (torch.OutOfMemoryError, RunError):
        raise
    except Exception as error:
        cause = shorten(f"{type(error).__name__}: {error}", 1500)
        raise RunError(f"The GPU's fast path failed. `model.kernels: plain` avoids it.\n{cause}") from error
