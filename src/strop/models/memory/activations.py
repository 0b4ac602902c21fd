"""Activation checkpointing on a CPU that computes no product and no attention twice.

Norms and activations are about as quick to compute again as their memory is to get from the system. torch's own
selective checkpointing does the same, but passes every operation through Python.
"""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

_Results = deque[list[tuple[Tensor, int]]]
"""In the order in which they were made. Each tensor has its version, which an operation in place raises."""
_to_keep = ContextVar[_Results | None]("to_keep", default=None)
_kept = ContextVar[_Results | None]("kept", default=None)


def keeping_only_products(layer: Callable[..., Any], *args: Any) -> Any:
    """Runs the layer. Backward runs it again, but for what it computed through `once`."""
    results = _Results()
    contexts = _set(_to_keep, results), _set(_kept, results)
    return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts)


def is_keeping() -> bool:
    return _to_keep.get() is not None or _kept.get() is not None


def once(compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """For the forward pass of an autograd function."""
    if kept := _kept.get():
        earlier = kept.popleft()
        if all(tensor._version == version for tensor, version in earlier):
            return [tensor for tensor, _ in earlier]
    results = compute()
    if (to_keep := _to_keep.get()) is not None:
        to_keep.append([(tensor.detach(), tensor._version) for tensor in results])
    return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        context.options = {"attn_mask": mask, "scale": scale}
        output, log_sums = once(lambda: attend(query, key, value, **context.options))
        context.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *backward(gradients[0], *context.saved_tensors, 0.0, False, **context.options), None, None


def attention_once(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """torch's own attention for a CPU. Keys and values must have one size."""
    output: Tensor = _Attention.apply(query, key, value, mask, scale)
    return output


@contextlib.contextmanager
def _set(variable: ContextVar[_Results | None], results: _Results) -> Iterator[None]:
    token = variable.set(results)
    try:
        yield
    finally:
        variable.reset(token)
