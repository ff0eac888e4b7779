"""Prefix trees: sequences laid out depth first in one row, each distinct token once."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np
from numpy.typing import NDArray

from burnish.data.groups import Ids

Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Tree:
    """Token j is token i itself or one of its ancestors exactly when `j <= i < ends[j]`."""

    ids: Indices
    positions: Indices  # depth
    ends: Indices  # one past the token's last descendant
    paths: list[Indices]  # for each sequence, where its tokens are in the row

    @classmethod
    def build(cls, sequences: Sequence[Ids]) -> Self:
        ids, positions, ends = np.empty((3, sum(map(len, sequences))), np.int64)
        paths = [ends[:0]] * len(sequences)
        size, previous, path = 0, np.empty(0, np.int32), np.empty(0, np.int64)
        for index in _depth_first(sequences):
            sequence = sequences[index]
            shared = shared_length(previous, sequence)
            start, size = size, size + len(sequence) - shared
            ids[start:size] = sequence[shared:]
            positions[start:size] = np.arange(shared, len(sequence))
            path = paths[index] = np.concatenate([path[:shared], np.arange(start, size)])
            ends[path] = size
            previous = sequence
        return cls(ids[:size], positions[:size], ends[:size], paths)

    def __len__(self) -> int:
        return len(self.ids)

    def padded(self, length: int) -> Self:
        """With one more sequence, which nothing reads."""
        extra = np.arange(length - len(self))
        ids, ends = np.append(self.ids, np.zeros_like(extra)), np.append(self.ends, np.full_like(extra, length))
        return type(self)(ids, np.append(self.positions, extra), ends, self.paths)

    def segments(self) -> list[tuple[int, int, int]]:
        """Branch-free runs as (start, stop, end): tokens from `start` to `end` attend to those up to `stop`."""
        bounds = [0, *(np.flatnonzero(np.diff(self.ends)) + 1).tolist(), len(self)]
        return [(start, stop, int(self.ends[start])) for start, stop in pairwise(bounds)]


def shared_length(first: Ids | Indices, second: Ids | Indices) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def _depth_first(sequences: Sequence[Ids]) -> list[int]:
    # Any order of the bytes will do: sorting puts sequences with a common prefix next to each other.
    return sorted(range(len(sequences)), key=lambda index: sequences[index].tobytes())


def tree_size(sequences: Sequence[Ids]) -> int:
    ordered = [sequences[index] for index in _depth_first(sequences)]
    return sum(map(len, ordered)) - sum(shared_length(*pair) for pair in pairwise(ordered))


def pack(units: Sequence[Sequence[Ids]], budget: int) -> list[list[int]]:
    """Indices of units, split so that each part's tree has at most `budget` tokens. A larger unit is alone."""
    parts: list[list[int]] = []
    size, previous = 0, np.empty(0, np.int32)
    for index in _depth_first([unit[0] for unit in units]):
        alone = tree_size(units[index])
        added = alone - shared_length(previous, units[index][0])
        if not parts or (added and size + added > budget):
            parts.append([])
            size, added = 0, alone
        parts[-1].append(index)
        size, previous = size + added, units[index][0]
    return parts


def pack_evenly(units: Sequence[Sequence[Ids]], budget: int, shares: int) -> list[list[int]]:
    """As `pack`, after cutting the units into this many runs of about equal tokens."""
    order = np.array(_depth_first([unit[0] for unit in units]), np.int64)
    shared = [0, *(shared_length(units[first][0], units[second][0]) for first, second in pairwise(order))]
    added = np.array([tree_size(units[index]) - common for index, common in zip(order, shared, strict=False)])
    share_of = np.minimum(shares - 1, (added.cumsum() - added / 2) * shares // max(1, added.sum()))
    runs = (order[share_of == share] for share in range(shares))
    return [run[part].tolist() for run in runs for part in pack([units[index] for index in run], budget)]
