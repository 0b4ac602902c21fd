"""STAND-INS that let the GPU path run on a CPU with real numbers.

They replace what only a GPU has: CUDA graphs, FlexAttention's backward pass, and for speed the Triton kernel and the
compiler. All of strop's own code around them is real.
"""

import contextlib
import ctypes
from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from strop.models.attention import flex, kernels
from strop.models.memory.budget import MemoryBudget
from strop.models.memory.cards import Card

COMPILING_MODULES = ("models.layers", "models.attention.flex", "sampling.embedded.token_sampling", "learning.outputs")
_HOST_READS = ("_local_scalar_dense", "nonzero", "masked_select", "lift_fresh", "unique")


class Graph(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the memory that they were recorded with, and runs no Python."""

    def __init__(self):
        super().__init__()
        self._operations = []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if any(word in str(function) for word in _HOST_READS):
            raise RuntimeError(f"{function} is not permitted while a graph is recorded")
        result = function(*args, **kwargs or {})
        self._operations.append((function, *tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs)), result))
        return result

    def replay(self):
        for function, args, kwargs, result in self._operations:
            for kept, new in zip(tree_leaves(result), tree_leaves(function(*args, **kwargs or {})), strict=True):
                if torch.is_tensor(kept) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


class _Stream:
    def wait_stream(self, other):
        pass


def dense(mask, rows, columns):
    """Return what FlexAttention lets each row see: whole tiles, and in partial ones what the mask function allows."""

    def covered(counts, indices):
        is_listed = torch.arange(indices.shape[-1]) < counts[0, 0, :, None]
        tiles = torch.zeros_like(is_listed).scatter(1, indices[0, 0].long(), is_listed)
        return tiles.repeat_interleave(flex.TILE, 0).repeat_interleave(flex.TILE, 1)[:rows, :columns]

    allowed = mask.mask_mod(0, 0, torch.arange(rows)[:, None], torch.arange(columns))
    seen = covered(mask.kv_num_blocks, mask.kv_indices) & allowed
    return seen if mask.full_kv_indices is None else seen | covered(mask.full_kv_num_blocks, mask.full_kv_indices)


def flex_attention(query, key, value, block_mask, scale, enable_gqa):
    seen = dense(block_mask, query.shape[2], key.shape[2])
    return torch.nn.functional.scaled_dot_product_attention(query, key, value, seen, scale=scale, enable_gqa=True)


def launch(query, key, value, plan, addresses, outputs, log_weights, window, scale, group_size):
    """The paged kernel, which finds the cache by its addresses."""

    def at(address, dtype, size):
        return torch.frombuffer((ctypes.c_char * (size * dtype.itemsize)).from_address(int(address)), dtype=dtype)

    outputs.zero_()
    log_weights.fill_(-1e30)
    for row, (length, shared, members, place) in enumerate(plan.T.tolist()):
        if members:
            leaders_place = place
        if not length:
            continue
        table = at(addresses[2], torch.int64, max(place + length, leaders_place + shared))
        slots = torch.cat([table[leaders_place : leaders_place + shared], table[place + shared : place + length]])
        size = (int(slots.max()) + 1) * key[0].numel()
        keys, values = (at(address, key.dtype, size).view(-1, *key.shape[1:]) for address in addresses[:2])
        keys[slots[-1]], values[slots[-1]] = key[row], value[row]
        seen = [each[slots[-window:]].transpose(0, 1) for each in (keys, values)]
        attend = torch.nn.functional.scaled_dot_product_attention
        outputs[0, row], log_weights[0, row] = attend(query[row, :, None], *seen, scale=scale, enable_gqa=True)[:, 0], 0


def install(monkeypatch, real_kernel=False, real_compiler=False):
    """Make models take a GPU's fast paths. Return a list that gets each captured graph's pool and stream."""
    captures = []

    def graph(recorder, pool, stream, **options):
        captures.append(SimpleNamespace(pool=pool, stream=stream))
        return recorder

    card = Card("simulated", 20 * 10**9, is_recent_gpu=True, host_memory=10**11)
    monkeypatch.setattr(Card, "of", lambda device: card)
    monkeypatch.setattr(Card, "dtype_for", lambda card, name: torch.bfloat16 if name == "bfloat16" else torch.float32)
    stand_ins = {"CUDAGraph": Graph, "graph": graph, "graph_pool_handle": object, "Stream": _Stream}
    stand_ins |= {"current_stream": _Stream, "stream": contextlib.nullcontext}
    own_torch = SimpleNamespace(**vars(torch) | {"cuda": SimpleNamespace(**stand_ins)})
    monkeypatch.setattr("strop.sampling.embedded.cuda_graphs.torch", own_torch)
    monkeypatch.setattr(flex, "flex_attention", flex_attention)
    # Smaller than on a GPU.
    monkeypatch.setattr(MemoryBudget, "prefill_tokens", 256)
    monkeypatch.setattr("strop.sampling.embedded.kv_cache._LEAST_COMPILED_SLOTS", 256)
    monkeypatch.setattr("strop.sampling.embedded.cuda_graphs.SAMPLING_HEAD_ROWS", 4)
    for module in ("cuda_graphs", "engine"):
        monkeypatch.setattr(f"strop.sampling.embedded.{module}.MAX_DECODE_ROWS", 8)
    monkeypatch.setattr("strop.sampling.embedded.cuda_graphs.FEW_SPLITS", 1)
    monkeypatch.setattr("strop.sampling.embedded.cuda_graphs.splits_for", lambda paths, key_heads: 1)
    if not real_kernel:
        monkeypatch.setattr(kernels, "launch", launch)
    for module in () if real_compiler else COMPILING_MODULES:
        monkeypatch.setattr(f"strop.{module}.compiled", lambda function, title, any_shape: function)
    return captures
