"""What the Triton kernel computes, one row at a time. It finds the KV cache by its addresses, as the kernel does."""

import ctypes

import torch
from torch.utils._python_dispatch import _disable_current_modes


def _at(address, dtype, *shape):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(address), dtype=dtype).view(shape)


def attend_by_hand(addresses, table, query, key, value, scoring, prefill=False):
    output = value.repeat_interleave(len(query) // len(key), 0)
    with _disable_current_modes():
        (keys_at, values_at, pages_at, capacity), rows = addresses.tolist(), table.tolist()
        for row, (start, position, shared, group) in enumerate(rows):
            if not position:
                continue
            keys = _at(keys_at, key.dtype, len(key), capacity, key.shape[2])
            values = _at(values_at, key.dtype, len(key), capacity, value.shape[2])
            pages = _at(pages_at + 8 * start, torch.int64, position + 1).clone()
            pages[:shared] = _at(pages_at + 8 * rows[group][0], torch.int64, shared)
            keys[:, pages[-1]], values[:, pages[-1]] = key[:, row], value[:, row]
            seen = pages[position // scoring.chunk * scoring.chunk :] if scoring.chunk else pages
            seen = seen[-scoring.window :] if scoring.window else seen
            keys, values = (part[:, seen].repeat_interleave(len(query) // len(key), 0) for part in (keys, values))
            scores = (keys.double() @ query[:, row, :, None].double())[..., 0] * scoring.scale
            scores = scoring.cap * (scores / scoring.cap).tanh() if scoring.cap else scores
            scores = scores if scoring.sinks is None else torch.column_stack([scores, scoring.sinks])
            output[:, row] = (scores.softmax(-1)[:, None, : len(seen)] @ values.double())[:, 0]
    return output
