"""A tree's branch-free segments, and the index tables with which mixers read them, built once for all layers."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Indices
from burnish.objectives.transfer import sent

T = TypeVar("T")

_FREE_PADDING = 64  # chunked kernels round lengths up to this anyway


@dataclass(frozen=True)
class Rows:
    """Runs of tokens as batches of right-padded rows."""

    members: list[list[int]]  # each batch's runs
    shapes: list[tuple[int, int]]
    sources: Tensor  # the token at each place of each batch in turn. Padding is one past the tree's last token.
    places: Tensor  # for each token, a place that holds it

    def spread(self, values: Tensor) -> list[Tensor]:
        """From [1, tokens, ...] to each batch's [rows, length, ...], padded with zeros."""
        values = values.squeeze(0)
        flat = torch.cat([values, values.new_zeros(1, *values.shape[1:])]).index_select(0, self.sources)
        parts = flat.split([rows * length for rows, length in self.shapes])
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def batch(self, number: int, values: Tensor) -> Tensor:
        """One batch alone, padded with some token's values."""
        sources = self.sources.split([rows * length for rows, length in self.shapes])[number] % values.shape[1]
        return values.squeeze(0).index_select(0, sources).unflatten(0, self.shapes[number])

    def collect(self, batches: Sequence[Tensor]) -> Tensor:
        return torch.cat([batch.flatten(0, 1) for batch in batches]).index_select(0, self.places)[None]


class Segments:
    """In the row's order, so that each comes after its parent.

    States are numbered too: first the one before each root, then the one after each segment.
    """

    def __init__(self, ends: Indices, device: torch.device, cuts: Iterable[int] = ()) -> None:
        """A segment also stops after each token in `cuts`."""
        self.ends, self.device, self.tokens = ends, device, len(ends)
        self.stops = np.union1d(np.flatnonzero(np.diff(ends, append=-1)), np.fromiter(cuts, np.int64)) + 1
        self.starts = np.append(0, self.stops[:-1])
        self.after = np.searchsorted(self.starts, ends[self.starts])  # one past each segment's last descendant
        self.parents, self.depths = np.full(len(self), -1), np.zeros(len(self), np.int64)
        above: list[int] = []
        for segment in range(len(self)):
            while above and self.after[above[-1]] <= segment:
                above.pop()
            self.parents[segment], self.depths[segment] = above[-1] if above else -1, len(above)
            above.append(segment)
        is_root = self.parents < 0
        self.roots = int(is_root.sum())
        self.sources = np.where(is_root, is_root.cumsum() - 1, self.roots + self.parents)  # the state it starts from
        self.is_leaf = self.after == np.arange(len(self)) + 1
        self._tables: dict[Hashable, Any] = {}

    def __len__(self) -> int:
        return len(self.stops)

    def table(self, name: Hashable, build: Callable[[], T]) -> T:
        if name not in self._tables:
            self._tables[name] = build()
        return self._tables[name]

    def state_after(self, tokens: Sequence[int]) -> list[int]:
        """The numbers of the states after these tokens, each of which stops a segment."""
        return (self.roots + np.searchsorted(self.stops, np.array(tokens, np.int64) + 1)).tolist()

    @cached_property
    def paths(self) -> Rows:
        """A row for each leaf, from its root on. No batch is much larger than the tree."""
        runs = []
        for leaf in np.flatnonzero(self.is_leaf):
            chain = [leaf]
            while self.parents[chain[-1]] >= 0:
                chain.append(self.parents[chain[-1]])
            runs.append(np.concatenate([self._runs[segment] for segment in reversed(chain)]))
        return self._rows(runs, _similar_lengths(runs, range(len(runs)), most=2 * self.tokens))

    @cached_property
    def padded_levels(self) -> Rows:
        """A row for each segment, in a later batch than its parent's. Leaves wait for each other."""
        levels = _grouped(np.where(self.is_leaf, len(self), self.depths).tolist())
        return self._rows(self._runs, [batch for level in levels for batch in _similar_lengths(self._runs, level)])

    @cached_property
    def exact_levels(self) -> Rows:
        """The same without padding, which would change the state of a mixer that we know nothing of."""
        lengths = self.stops - self.starts
        return self._rows(self._runs, _grouped(list(zip(self.depths.tolist(), lengths.tolist(), strict=True))))

    @cached_property
    def _runs(self) -> list[Indices]:
        return np.split(np.arange(self.tokens), self.stops[:-1])

    def _rows(self, runs: list[Indices], batches: list[list[int]]) -> Rows:
        shapes = [(len(batch), max(len(runs[member]) for member in batch)) for batch in batches]
        tables = [np.full(shape, self.tokens) for shape in shapes]
        for table, batch in zip(tables, batches, strict=True):
            for row, member in zip(table, batch, strict=True):
                row[: len(runs[member])] = runs[member]
        sources = np.concatenate([table.ravel() for table in tables])
        places = np.unique(sources, return_index=True)[1][: self.tokens]
        return Rows(batches, shapes, sent(sources, self.device), sent(places, self.device))

    def windows(self, width: int) -> Indices:
        """[tokens, width]: each token after its nearest ancestors.

        Beyond a root, they continue in rows that follow the tokens': `width` for each root, the oldest first.
        """

        def build() -> Indices:
            previous = np.arange(self.tokens + self.roots * width) - 1
            before_root = self.tokens + (self.sources + 1) * width - 1
            previous[self.starts] = np.where(self.parents < 0, before_root, self.stops[self.parents] - 1)
            columns = [np.arange(self.tokens)]
            while len(columns) < width:
                columns.insert(0, previous[columns[0]])
            return np.stack(columns, 1)

        return self.table(("windows", width), build)

    def with_ancestors(self, width: int) -> tuple[Tensor, Tensor]:
        """A row in which each segment follows its `width - 1` nearest ancestors, and where each token is in it."""

        def build() -> tuple[Tensor, Tensor]:
            ancestors = self.windows(width)[self.starts, :-1].ravel()
            row = np.insert(np.arange(self.tokens), self.starts.repeat(width - 1), ancestors)
            inserted = (width - 1) * np.arange(1, len(self) + 1).repeat(self.stops - self.starts)
            return sent(row, self.device), sent(np.arange(self.tokens) + inserted, self.device)

        return self.table(("with ancestors", width), build)


def _grouped(keys: Sequence[Any]) -> list[list[int]]:
    """The indices that have each key, in the keys' order."""
    groups: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        groups.setdefault(key, []).append(index)
    return [groups[key] for key in sorted(groups)]


def _similar_lengths(runs: list[Indices], members: Iterable[int], most: float = np.inf) -> list[list[int]]:
    """Batches of at most `most` tokens, in which padding adds less than half to a long run."""
    batches: list[list[int]] = []
    width = 0
    for member in sorted(members, key=lambda member: -len(runs[member])):
        if not batches or width > max(1.5 * len(runs[member]), _FREE_PADDING) or width * (len(batches[-1]) + 1) > most:
            batches.append([])
            width = len(runs[member])
        batches[-1].append(member)
    return batches
