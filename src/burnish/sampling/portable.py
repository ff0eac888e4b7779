"""Attention over the KV cache's pages in plain PyTorch, for any device and any scoring."""

from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from burnish.model.attention import Scoring
from burnish.objectives.transfer import sent
from burnish.sampling.kv_cache import KVCache, Rows

# Neighbouring rows attend together to the union of their pages. More rows mean fewer calls and more masked work.
_FEWEST_ROWS = {"cpu": 8, "cuda": 64}
_MOST_ROWS = 256


class _Span(NamedTuple):
    rows: slice
    pages: Tensor  # that any of them sees, so that a shared prompt is read once
    visible: Tensor  # [rows, pages]


class PortableAttention:
    """For one forward pass. It stores the rows' keys and values too."""

    def __init__(self, cache: KVCache, rows: Rows) -> None:
        self._cache, self._rows, self._calls = cache, rows, count()
        self._targets = sent(rows.targets, cache.device)
        self._spans: dict[tuple[int | None, int | None], list[_Span]] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        layer = self._cache.store(next(self._calls), self._targets, key, value, scoring)
        if (reach := (scoring.window, scoring.chunk)) not in self._spans:
            self._spans[reach] = [self._span(rows, scoring) for rows in self._parts()]
        parts = []
        for rows, pages, visible in self._spans[reach]:
            keys, values = layer.keys.index_select(1, pages), layer.values.index_select(1, pages)
            parts.append(_attend(query[:, rows], keys, values, visible, scoring))
        return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

    def _parts(self) -> Iterator[slice]:
        start, size, fewest = 0, len(self._rows), _FEWEST_ROWS.get(self._cache.device.type, _FEWEST_ROWS["cpu"])
        for stop in [*(np.flatnonzero(np.diff(self._rows.owners)) + 1).tolist(), size]:
            if stop - start >= fewest or stop == size:
                yield from (slice(at, min(at + _MOST_ROWS, stop)) for at in range(start, stop, _MOST_ROWS))
                start = stop

    def _span(self, rows: slice, scoring: Scoring) -> _Span:
        positions = self._rows.positions[rows]
        earliest = np.maximum(scoring.earliest(positions), 0)
        tables, owners = np.unique(self._rows.owners[rows], return_inverse=True)
        seen = [np.arange(earliest[owners == i].min(), positions[owners == i].max() + 1) for i in range(len(tables))]
        listed = np.concatenate([self._rows.tables[table][some] for table, some in zip(tables, seen, strict=True)])
        pages, columns = np.unique(listed, return_inverse=True)
        depths = np.full((len(tables), len(pages)), -1, np.int32)  # a page's position, in the tables that have it
        depths[np.arange(len(tables)).repeat(list(map(len, seen))), columns] = np.concatenate(seen)
        visible = (earliest[:, None] <= depths[owners]) & (depths[owners] <= positions[:, None])
        return _Span(rows, sent(pages, self._cache.device), sent(visible, self._cache.device, torch.bool))


def _attend(query: Tensor, keys: Tensor, values: Tensor, visible: Tensor, scoring: Scoring) -> Tensor:
    (heads, rows, dim), visible = query.shape, visible.repeat(len(query) // len(keys), 1)
    grouped = query.reshape(len(keys), -1, dim)
    if query.is_cpu and not scoring.cap and scoring.sinks is None and dim == values.shape[-1]:
        output = scaled_dot_product_attention(grouped[None], keys[None], values[None], visible, scale=scoring.scale)
        return output.reshape(heads, rows, -1)
    # Raw scores can be in the thousands, where bf16 would round them by whole nats.
    with torch.autocast(query.device.type, enabled=False):
        scores = grouped.float() @ keys.float().mT * scoring.scale
        scores = scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores
        scores = scores.masked_fill_(~visible, -torch.inf)
        output = (scores.softmax(-1).to(values.dtype) @ values).view(heads, rows, -1)
        if scoring.sinks is None:
            return output
        share = torch.sigmoid(scores.logsumexp(-1).view(heads, rows) - scoring.sinks.float()[:, None])
        return output * share[..., None].to(output.dtype)
