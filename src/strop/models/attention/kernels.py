"""The Triton kernels of paged attention. `paged.make_plan` describes the plan that they read."""

import triton
import triton.language as tl
from torch import Tensor


def launch(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    plan: Tensor,
    addresses: Tensor,
    outputs: Tensor,
    log_weights: Tensor,
    window: int,
    scale: float,
    max_group: int,
) -> None:
    """Write the new keys and values to the KV cache, and then fill `outputs` and `log_weights` part by part."""
    rows, heads, size = query.shape
    key_heads, splits = key.shape[1], len(outputs) // 2
    group, power_of_2 = heads // key_heads, triton.next_power_of_2
    store[(rows,)](key, value, plan, addresses, rows, WIDTH=key_heads * size, BLOCK=power_of_2(key_heads * size))
    shape = {"KEY_HEADS": key_heads, "GROUP": group, "SIZE": size, "SPLITS": splits, "WINDOW": window}
    blocks = {"BLOCK_M": max(16, power_of_2(max_group * group)), "BLOCK_N": 64, "BLOCK_D": max(16, power_of_2(size))}
    blocks["num_warps"] = 4 if blocks["BLOCK_M"] * blocks["BLOCK_D"] <= 32 * 128 else 8  # or registers would spill
    attend[(rows, key_heads, 2 * splits)](query, plan, addresses, outputs, log_weights, rows, scale, **shape, **blocks)


@triton.jit
def _pointer(address: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Load an address from memory, as a pointer that is aligned to 16 bytes."""
    return tl.multiple_of(tl.load(address).to(tl.pointer_type(dtype)), 16)


@triton.jit(do_not_specialize=["rows"])
def store(
    key: tl.tensor,
    value: tl.tensor,
    plan: tl.tensor,
    addresses: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write one row's new key and value to its slot in the KV cache. A row of length 0 is padding."""
    row = tl.program_id(0)
    length = tl.load(plan + row)
    if length > 0:
        slot = tl.load(_pointer(addresses + 2, tl.int64) + tl.load(plan + 3 * rows + row) + length - 1)
        column = tl.arange(0, BLOCK)
        inside = column < WIDTH
        source, target = row * WIDTH + column, slot * WIDTH + column
        tl.store(_pointer(addresses, key.dtype.element_ty) + target, tl.load(key + source, inside), inside)
        tl.store(_pointer(addresses + 1, key.dtype.element_ty) + target, tl.load(value + source, inside), inside)


@triton.jit(do_not_specialize=["rows"])
def attend(
    query: tl.tensor,
    plan: tl.tensor,
    addresses: tl.tensor,
    outputs: tl.tensor,
    log_weights: tl.tensor,
    rows: tl.int32,
    scale: tl.float32,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Attend over one part of a context, with an online softmax.

    The first SPLITS parts cover a sequence's own keys. The other parts cover the prefix that its group shares, and the
    group's leader computes them for all members.
    """
    first, key_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    is_own = part < SPLITS
    shared = tl.load(plan + rows + first).to(tl.int32)
    members = tl.where(is_own, 1, tl.load(plan + 2 * rows + first).to(tl.int32))
    if members > 0:
        start = tl.where(is_own, shared, 0)
        end = tl.where(is_own, tl.load(plan + first).to(tl.int32), shared)
        share = tl.cdiv(tl.cdiv(end - start, SPLITS), BLOCK_N) * BLOCK_N
        start += part % SPLITS * share
        end = tl.minimum(end, start + share)

        line, column = tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
        row, real = first + line // GROUP, line < members * GROUP
        head = (row * KEY_HEADS + key_head) * GROUP + line % GROUP
        inside = real[:, None] & (column < SIZE)[None, :]
        queries = tl.load(query + head[:, None] * SIZE + column[None, :], inside, 0.0)
        lengths = tl.load(plan + row, real, 0)
        keys, values = _pointer(addresses, query.dtype.element_ty), _pointer(addresses + 1, query.dtype.element_ty)
        table = _pointer(addresses + 2, tl.int64) + tl.load(plan + 3 * rows + first)

        max_score = tl.full([BLOCK_M], -1e30, tl.float32)  # finite, so that a part with no keys has weight 0 and no NaN
        total = tl.zeros([BLOCK_M], tl.float32)
        accumulator = tl.zeros([BLOCK_M, BLOCK_D], tl.float32)
        for tile in range(start, end, BLOCK_N):
            position = tile + tl.arange(0, BLOCK_N)
            slot = tl.load(table + position, position < end, 0)
            place = (slot[:, None] * KEY_HEADS + key_head) * SIZE + column[None, :]
            held = (position < end)[:, None] & (column < SIZE)[None, :]
            scores = tl.dot(queries, tl.trans(tl.load(keys + place, held, 0.0)), input_precision="ieee") * scale
            scores = tl.where((position < end)[None, :], scores, float("-inf"))
            if WINDOW > 0:
                scores = tl.where(position[None, :] >= lengths[:, None] - WINDOW, scores, float("-inf"))
            new_max = tl.maximum(max_score, tl.max(scores, 1))
            weights, rescale = tl.exp(scores - new_max[:, None]), tl.exp(max_score - new_max)
            tile_values = tl.load(values + place, held, 0.0)
            accumulator = accumulator * rescale[:, None] + tl.dot(
                weights.to(tile_values.dtype), tile_values, input_precision="ieee"
            )
            total, max_score = total * rescale + tl.sum(weights, 1), new_max

        total = tl.maximum(total, 1e-30)
        head += part * rows * KEY_HEADS * GROUP
        tl.store(outputs + head[:, None] * SIZE + column[None, :], accumulator / total[:, None], inside)
        tl.store(log_weights + head, max_score + tl.log(total), real)
