"""A decode step's attention as two Triton kernels, which read the KV cache in place.

The first attends to parts of each row's context: a few of its prompt, and as many of its completion. The second adds
the new token and merges the parts. Both find the rows' lengths on the device, so one launch suits every step.
"""
# A kernel's annotations are part of its language.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.sampling.kv_cache import LayerKVCache

_LEAST = 16  # Triton multiplies no smaller blocks
_BLOCK_BYTES = 2**14  # of the keys that are read at a time
_PROGRAMS = 512  # about this many keep a large GPU busy, so the contexts of fewer rows are split
_MOST_SPLITS = 16
_LAUNCH = {"num_stages": 2}


def attend(layer: LayerKVCache, paths: Tensor, table: Tensor, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """The new tokens' queries, keys and values are [heads, rows, dim]. The last two are also stored.

    `table` has four numbers for each row: its slot, its position, its row in the cache, and its prompt's row in
    `paths`. A row at position 0 is a graph's spare one, and stores nothing.
    """
    query, key = (part.transpose(0, 1).contiguous() for part in (query, key))
    (rows, heads, dim), (key_heads, _, value_dim), scoring = query.shape, value.shape, layer.scoring
    splits = min(_MOST_SPLITS, max(1, _PROGRAMS // (rows * key_heads)))
    parts = value.new_empty(rows, heads, 2 * splits, value_dim, dtype=torch.float32)
    log_weights, output = parts.new_empty(parts.shape[:3]), value.new_empty(rows, heads, value_dim)
    sizes = constants(heads // key_heads, dim, value_dim, key.dtype, scoring.cap)
    _attend_to_parts[rows, key_heads, 2 * splits](
        *(query, layer.prompt_keys, layer.prompt_values, layer.keys, layer.values, parts, log_weights, paths, table),
        *(layer.prompt_keys.shape[1], layer.keys.shape[2], paths.shape[1], scoring.window or 2**30, scoring.scale),
        **sizes,
        **_LAUNCH,
    )
    _merge[rows, heads](
        *(query, key, value, layer.keys, layer.values, parts, log_weights, output, table),
        *(*value.stride(), layer.keys.shape[2], 2 * splits, scoring.scale),
        **{name: size for name, size in sizes.items() if name not in ("LANES", "TOKENS")},
        PADDED_PARTS=triton.next_power_of_2(2 * splits),
        num_warps=1,
    )
    return output.transpose(0, 1)


def constants(shared: int, dim: int, value_dim: int, dtype: torch.dtype, cap: float | None) -> dict[str, float]:
    """What the kernels are compiled for. A block's sides are powers of two, and what is spare is masked."""
    lanes, padded, padded_value = (max(_LEAST, triton.next_power_of_2(size)) for size in (shared, dim, value_dim))
    tokens = min(64, max(_LEAST, _BLOCK_BYTES // (padded * dtype.itemsize)))
    blocks = {"LANES": lanes, "PADDED_DIM": padded, "PADDED_VALUE_DIM": padded_value, "TOKENS": tokens}
    return {"SHARED": shared, "DIM": dim, "VALUE_DIM": value_dim, "CAP": cap or 0.0, **blocks}


@triton.jit
def _load(base, rows, present, DIM: tl.constexpr, PADDED: tl.constexpr):
    dims = tl.arange(0, PADDED)[None, :]
    return tl.load(base + rows[:, None] * DIM + dims, present[:, None] & (dims < DIM), 0.0)


@triton.jit
def _capped(scores, CAP: tl.constexpr):
    if CAP > 0:
        scores = CAP * (2 * tl.sigmoid(2 * scores / CAP) - 1)  # tanh
    return scores


@triton.jit
def _absorb(queries, keys, values, visible, scale, top, total, mixed, CAP: tl.constexpr):
    """Adds a block of tokens to a running softmax."""
    scores = _capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, CAP)
    scores = tl.where(visible, scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
    mixed = mixed * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), mixed


# Triton would compile again for each new alignment of these, perhaps in the middle of a run.
@triton.jit(do_not_specialize=["prompt_tokens", "new_tokens", "longest_path", "window"])
def _attend_to_parts(
    query, prompt_keys, prompt_values, keys, values, parts, log_weights, paths, table,
    prompt_tokens, new_tokens, longest_path, window, scale,
    SHARED: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAP: tl.constexpr,
    LANES: tl.constexpr, PADDED_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, TOKENS: tl.constexpr,
):  # fmt: skip
    row, head, part = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.program_id(2)
    key_heads, splits = tl.num_programs(1), tl.num_programs(2) // 2
    slot, position = tl.load(table + 4 * row).to(tl.int32), tl.load(table + 4 * row + 1).to(tl.int32)
    home, path = tl.load(table + 4 * row + 2), tl.load(table + 4 * row + 3)

    # A block has lanes for the queries of several neighbouring rows. Of those that continue one prompt, the first
    # reads it for all.
    lanes, neighbours = tl.arange(0, LANES), LANES // SHARED
    lane_rows = row - row % neighbours + lanes // SHARED
    real = (lanes < neighbours * SHARED) & (lane_rows < tl.num_programs(0))
    lane_positions = tl.load(table + 4 * lane_rows + 1, real, 0).to(tl.int32)
    same_prompt = (tl.load(table + 4 * lane_rows + 3, real, 0) == path) & ((lane_positions > 0) == (position > 0))
    served = real & ((lane_rows == row) | (same_prompt & (part < splits)))
    if tl.min(tl.where(served, lane_rows, row)) == row:
        members = (lane_rows * key_heads + head) * SHARED + lanes % SHARED
        queries = _load(query, members, served, DIM, PADDED_DIM)
        top, total = tl.full([LANES], -1e30, tl.float32), tl.zeros([LANES], tl.float32)
        mixed = tl.zeros([LANES, PADDED_VALUE_DIM], tl.float32)
        prompt, oldest = position - slot, tl.maximum(lane_positions + 1 - window, 0)
        start, offset = tl.min(tl.where(served, oldest, position)), part % splits * TOKENS
        if part < splits:
            for first in range(start + offset, prompt, splits * TOKENS):
                depths = first + tl.arange(0, TOKENS)
                present = depths < prompt
                places = head * prompt_tokens + tl.load(paths + path * longest_path + depths, present, 0)
                some_keys = _load(prompt_keys, places, present, DIM, PADDED_DIM)
                some_values = _load(prompt_values, places, present, VALUE_DIM, PADDED_VALUE_DIM)
                visible = present[None, :] & (depths[None, :] >= oldest[:, None])
                top, total, mixed = _absorb(queries, some_keys, some_values, visible, scale, top, total, mixed, CAP)
        else:
            for first in range(tl.maximum(start - prompt, 0) + offset, slot, splits * TOKENS):
                earlier = first + tl.arange(0, TOKENS)
                present = earlier < slot
                places = (home * key_heads + head) * new_tokens + earlier
                some_keys = _load(keys, places, present, DIM, PADDED_DIM)
                some_values = _load(values, places, present, VALUE_DIM, PADDED_VALUE_DIM)
                top, total, mixed = _absorb(
                    queries, some_keys, some_values, present[None, :], scale, top, total, mixed, CAP
                )

        total = tl.maximum(total, 1.0)  # it is less only in a part with no tokens, whose `top` gives it no weight
        targets, dims = members * 2 * splits + part, tl.arange(0, PADDED_VALUE_DIM)[None, :]
        tl.store(log_weights + targets, top + tl.log(total), served)
        inside = served[:, None] & (dims < VALUE_DIM)
        tl.store(parts + targets[:, None] * VALUE_DIM + dims, mixed / total[:, None], inside)


@triton.jit(do_not_specialize=["head_stride", "row_stride", "new_tokens", "part_count"])
def _merge(
    query, key, value, keys, values, parts, log_weights, output, table,
    head_stride, row_stride, dim_stride, new_tokens, part_count, scale,
    SHARED: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr, CAP: tl.constexpr,
    PADDED_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr, PADDED_PARTS: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    member, key_head, key_heads = row * tl.num_programs(1) + head, head // SHARED, tl.num_programs(1) // SHARED
    dims, value_dims, some = tl.arange(0, PADDED_DIM), tl.arange(0, PADDED_VALUE_DIM), tl.arange(0, PADDED_PARTS)
    new_query = tl.load(query + member * DIM + dims, dims < DIM, 0.0)
    new_key = tl.load(key + (row * key_heads + key_head) * DIM + dims, dims < DIM, 0.0)
    value += key_head * head_stride + row * row_stride
    new_value = tl.load(value + value_dims * dim_stride, value_dims < VALUE_DIM, 0.0)
    scores = tl.load(log_weights + member * part_count + some, some < part_count, float("-inf"))
    mixtures = _load(parts, member * part_count + some, some < part_count, VALUE_DIM, PADDED_VALUE_DIM)
    slot, position, home = tl.load(table + 4 * row), tl.load(table + 4 * row + 1), tl.load(table + 4 * row + 2)

    new_score = _capped(tl.sum(new_query.to(tl.float32) * new_key.to(tl.float32)) * scale, CAP)
    top = tl.maximum(tl.max(scores), new_score)
    weights, new_weight = tl.exp(scores - top), tl.exp(new_score - top)
    mixed = tl.sum(weights[:, None] * mixtures, 0) + new_weight * new_value.to(tl.float32)
    mixed /= tl.sum(weights) + new_weight
    tl.store(output + member * VALUE_DIM + value_dims, mixed.to(output.dtype.element_ty), value_dims < VALUE_DIM)

    place, stores = (home * key_heads + key_head) * new_tokens + slot, (position > 0) & (head % SHARED == 0)
    tl.store(keys + place * DIM + dims, new_key, stores & (dims < DIM))
    tl.store(values + place * VALUE_DIM + value_dims, new_value, stores & (value_dims < VALUE_DIM))
