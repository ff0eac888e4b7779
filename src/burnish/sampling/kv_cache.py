"""The sampler's keys and values, in pages of one token. A sequence is a table of the pages that hold its tokens."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Indices
from burnish.model.attention import Scoring

_GROWTH = 1.5


@dataclass
class LayerKVCache:
    keys: Tensor  # [key heads, pages, dim]
    values: Tensor
    scoring: Scoring

    def resize(self, pages: int) -> None:
        self.keys, self.values = _resized(self.keys, pages), _resized(self.values, pages)


def _resized(stored: Tensor, pages: int) -> Tensor:
    resized, kept = stored.new_empty(len(stored), pages, stored.shape[2]), min(pages, stored.shape[1])
    resized[:, :kept] = stored[:, :kept]
    return resized


@dataclass(frozen=True)
class Rows:
    """The tokens of one forward pass. Each attends to the pages of its table, up to its own position."""

    ids: Indices  # with their rotary tags, if any
    positions: Indices
    tables: list[Indices]  # each has a sequence's pages by position
    owners: Indices  # each row's table. The rows of one table are neighbours, in the order of their positions
    states: Indices | None = None  # in decoding, the slot of each row's recurrent state

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def pages(self) -> Indices:
        """All tables, one after another."""
        return np.concatenate(self.tables)

    @cached_property
    def starts(self) -> Indices:
        """Of each row's table in `pages`."""
        return np.cumsum([0, *map(len, self.tables)])[self.owners]

    @property
    def targets(self) -> Indices:
        """Where each row's own key and value go."""
        return self.pages[self.starts + self.positions]

    @classmethod
    def decoding(cls, ids: Any, positions: Any, tables: list[Indices], states: Indices | None = None) -> Self:
        """One row for each table."""
        return cls(np.array(ids, np.int64), np.array(positions, np.int64), tables, np.arange(len(tables)), states)


class KVCache:
    """It grows with the pages in use. Layers take their sizes from their first keys and values."""

    def __init__(self, limit: int, device: torch.device) -> None:
        self.limit, self.device = limit, device  # pages, which only a single sequence that needs more may exceed
        self.layers: list[LayerKVCache] = []  # for each call of attention. Layers that share keys have one object
        self._by_name: dict[str, LayerKVCache] = {}
        self.clear()

    def clear(self) -> None:
        self._free: list[int] = []
        self._handed_out = self.capacity = 0
        for layer in self.layers:
            layer.resize(0)

    @property
    def used(self) -> int:
        return self._handed_out - len(self._free)

    @property
    def token_bytes(self) -> int:
        stores = (stored for layer in self._distinct() for stored in (layer.keys, layer.values))
        return sum(len(stored) * stored.shape[2] * stored.itemsize for stored in stores)

    def _distinct(self) -> list[LayerKVCache]:
        return list({id(layer): layer for layer in self.layers}.values())

    def allocate(self, count: int) -> Indices:
        """Neighbouring pages where it can, since those are faster to read. `grow` must come before their use."""
        split = max(0, len(self._free) - count)
        reused, self._free[split:] = self._free[split:], []
        first, self._handed_out = self._handed_out, self._handed_out + count - len(reused)
        return np.concatenate([np.array(reused, np.int64), np.arange(first, self._handed_out)])

    def free(self, pages: Indices) -> None:
        self._free += pages.tolist()

    def grow(self) -> None:
        """A layer at a time, so that there is never a second copy of more."""
        if self._handed_out > self.capacity:
            roomy = int(_GROWTH * self._handed_out)
            self.capacity = min(roomy, self.limit) if self._handed_out <= self.limit else roomy
            for layer in self._distinct():
                layer.resize(self.capacity)

    def store(self, index: int, pages: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> LayerKVCache:
        """Takes the keys and values of the `index`th call of attention in a pass, as [key heads, rows, dim]."""
        if index == len(self.layers):
            layer = LayerKVCache(key[:, :0], value[:, :0], replace(scoring, sinks=None))
            layer = self._by_name.setdefault(scoring.shared_keys, layer) if scoring.shared_keys else layer
            layer.resize(self.capacity)
            self.layers.append(layer)
        layer = self.layers[index]
        layer.keys.index_copy_(1, pages, key.to(layer.keys.dtype))
        layer.values.index_copy_(1, pages, value.to(layer.values.dtype))
        return layer
