"""Selective activation checkpointing on a CPU, which computes no matrix product and no attention twice.

Norms and activation functions are about as quick to compute again as their memory is to get from the system. torch's
own selective checkpointing does the same, but passes every operation through Python.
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
"""Results in the order in which they were made. Each tensor has its version, which an in-place operation raises."""
_to_keep = ContextVar[_Results | None]("to_keep", default=None)
_kept = ContextVar[_Results | None]("kept", default=None)


def checkpoint_selectively(layer: Callable[..., Any], *args: Any) -> Any:
    """Run the layer. The backward pass runs it again, except for what it computed through `compute_once`."""
    results = _Results()
    contexts = _set(_to_keep, results), _set(_kept, results)
    return checkpoint(layer, *args, use_reentrant=False, preserve_rng_state=False, context_fn=lambda: contexts)


def in_selective_checkpoint() -> bool:
    """Return whether the caller is inside `checkpoint_selectively`, in its first run or in the recomputation."""
    return _to_keep.get() is not None or _kept.get() is not None


def compute_once(compute: Callable[[], Sequence[Tensor]]) -> Sequence[Tensor]:
    """Call `compute` from an autograd function's forward pass, or in a recomputation return its earlier results.

    Results that have since been changed in place are computed again.
    """
    if kept := _kept.get():
        earlier = kept.popleft()
        if all(tensor._version == version for tensor, version in earlier):
            return [tensor for tensor, _ in earlier]
    results = compute()
    to_keep = _to_keep.get()
    if to_keep is not None:
        to_keep.append([(tensor.detach(), tensor._version) for tensor in results])
    return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
        attend = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        context.options = {"attn_mask": mask, "scale": scale}
        output, log_sums = compute_once(lambda: attend(query, key, value, **context.options))
        context.save_for_backward(query, key, value, output, log_sums)
        return output

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
        return *backward(gradients[0], *context.saved_tensors, 0.0, False, **context.options), None, None


def attention_once(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Run torch's CPU attention through `compute_once`. Keys and values must have the same head size."""
    output: Tensor = _Attention.apply(query, key, value, mask, scale)
    return output


@contextlib.contextmanager
def _set(variable: ContextVar[_Results | None], results: _Results) -> Iterator[None]:
    token = variable.set(results)
    try:
        yield
    finally:
        variable.reset(token)
