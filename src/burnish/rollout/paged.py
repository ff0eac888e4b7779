"""A decode step's attention as one Triton kernel, which reads the shared cache in place.

A program serves one row's queries that share a key head. It finds the row's prompt through a table of places in the
tree, and its lengths on the device, so one launch suits every step.
"""
# A kernel's annotations are part of its language.
# mypy: allow-untyped-defs, allow-incomplete-defs

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.rollout.cache import LayerCache

_LEAST = 16  # Triton multiplies no smaller blocks
_BLOCK_BYTES = 2**14  # of the keys that are read at a time


def attend(layer: LayerCache, paths: Tensor, slots: Tensor, positions: Tensor, *heads: Tensor) -> Tensor:
    """`heads` are the new tokens' queries, keys and values, as [heads, rows, dim]. The last two are also stored."""
    query, key, value = (part.transpose(0, 1).contiguous() for part in heads)
    rows, key_heads, dim = key.shape
    output, scoring = value.new_empty(*query.shape[:2], value.shape[2]), layer.scoring
    stored = (layer.prompt_keys, layer.prompt_values, layer.keys, layer.values)
    lengths = (layer.prompt_keys.shape[1], layer.keys.shape[2], paths.shape[1], scoring.window or 2**30)
    sizes = constants(query.shape[1] // key_heads, dim, value.shape[2], key.dtype, scoring.cap)
    _attend[rows, key_heads](
        query, key, value, output, *stored, paths, slots, positions, *lengths, scoring.scale, **sizes, num_stages=2
    )
    return output.transpose(0, 1)


def constants(shared: int, dim: int, value_dim: int, dtype: torch.dtype, cap: float | None) -> dict[str, float]:
    """What the kernel is compiled for. A block's sides are powers of two, and what is spare is masked."""
    sizes = {"SHARED": shared, "DIM": dim, "VALUE_DIM": value_dim}
    padded = {f"PADDED_{name}": max(_LEAST, triton.next_power_of_2(size)) for name, size in sizes.items()}
    tokens = min(64, max(_LEAST, _BLOCK_BYTES // (padded["PADDED_DIM"] * dtype.itemsize)))
    return {**sizes, **padded, "TOKENS": tokens, "CAP": cap or 0.0}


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
def _absorb(queries, keys, values, present, scale, top, total, mixed, CAP: tl.constexpr):
    """Adds a block of tokens to a running softmax."""
    scores = _capped(tl.dot(queries, tl.trans(keys), input_precision="ieee") * scale, CAP)
    scores = tl.where(present[None, :], scores, float("-inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    shrink, weights = tl.exp(top - new_top), tl.exp(scores - new_top[:, None])
    mixed = mixed * shrink[:, None] + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
    return new_top, total * shrink + tl.sum(weights, 1), mixed


# Triton would compile again for each new alignment of these, perhaps in the middle of a run.
@triton.jit(do_not_specialize=["slots", "positions", "prompt_tokens", "new_tokens", "longest_path", "window"])
def _attend(
    query, key, value, output, prompt_keys, prompt_values, keys, values, paths, slots, positions,
    prompt_tokens, new_tokens, longest_path, window, scale,
    SHARED: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    PADDED_SHARED: tl.constexpr, PADDED_DIM: tl.constexpr, PADDED_VALUE_DIM: tl.constexpr,
    TOKENS: tl.constexpr, CAP: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    own, slot, position = row * tl.num_programs(1) + head, tl.load(slots + row), tl.load(positions + row)
    prompt, oldest = position - slot, tl.maximum(position + 1 - window, 0)
    members, dims, value_dims = tl.arange(0, PADDED_SHARED), tl.arange(0, PADDED_DIM), tl.arange(0, PADDED_VALUE_DIM)
    queries = _load(query, own * SHARED + members, members < SHARED, DIM, PADDED_DIM)

    # The softmax starts from the new token, so that nothing is read which this launch has written.
    new_key = tl.load(key + own * DIM + dims, dims < DIM, 0.0)
    new_value = tl.load(value + own * VALUE_DIM + value_dims, value_dims < VALUE_DIM, 0.0)
    tl.store(keys + (own * new_tokens + slot) * DIM + dims, new_key, dims < DIM)
    tl.store(values + (own * new_tokens + slot) * VALUE_DIM + value_dims, new_value, value_dims < VALUE_DIM)
    top = _capped(tl.sum(queries.to(tl.float32) * new_key.to(tl.float32)[None, :], 1) * scale, CAP)
    total = tl.full([PADDED_SHARED], 1.0, tl.float32)
    mixed = total[:, None] * new_value.to(tl.float32)[None, :]

    for first in range(oldest, prompt, TOKENS):
        depths = first + tl.arange(0, TOKENS)
        present = depths < prompt
        places = head * prompt_tokens + tl.load(paths + row * longest_path + depths, present, 0)
        some_keys = _load(prompt_keys, places, present, DIM, PADDED_DIM)
        some_values = _load(prompt_values, places, present, VALUE_DIM, PADDED_VALUE_DIM)
        top, total, mixed = _absorb(queries, some_keys, some_values, present, scale, top, total, mixed, CAP)
    for first in range(tl.maximum(oldest - prompt, 0), slot, TOKENS):
        earlier = first + tl.arange(0, TOKENS)
        present = earlier < slot
        some_keys = _load(keys, own * new_tokens + earlier, present, DIM, PADDED_DIM)
        some_values = _load(values, own * new_tokens + earlier, present, VALUE_DIM, PADDED_VALUE_DIM)
        top, total, mixed = _absorb(queries, some_keys, some_values, present, scale, top, total, mixed, CAP)

    targets = output + (own * SHARED + members[:, None]) * VALUE_DIM + value_dims[None, :]
    inside = (members[:, None] < SHARED) & (value_dims[None, :] < VALUE_DIM)
    tl.store(targets, (mixed / total[:, None]).to(output.dtype.element_ty), inside)
