"""Which rows make up each batch. A pure function of the seed, so a resumed run needs only a count."""

from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from burnish.data.dataset import Dataset
from burnish.errors import InputError


class Order:
    """An epoch has as many rows as the sources together. Weights set each source's share of them."""

    def __init__(self, data: Dataset[Any], batch_size: int, *, seed: int, shuffle: bool, drop_last: bool) -> None:
        sizes, weights = [len(part.records) for part in data.parts], [part.source.weight for part in data.parts]
        self._sizes, self._batch_size, self._seed, self._shuffle = sizes, batch_size, seed, shuffle
        shares = np.array([weight or size for weight, size in zip(weights, sizes, strict=True)], float)
        self._quotas = shares * sum(sizes) / shares.sum()
        self._weighted = any(weights)
        self._rows_of_epoch = lru_cache(1)(self._epoch)
        full, rest = divmod(sum(sizes), batch_size)
        self.batches_per_epoch = full + bool(rest and not drop_last)
        if not self.batches_per_epoch:
            raise InputError(f"drop_last leaves no batch: there are {rest} rows. Lower batch_size.")

    def batch(self, number: int) -> list[int]:
        """Row indices into the sources laid end to end. Batches count from 0 and run on through the epochs."""
        epoch, index = divmod(number, self.batches_per_epoch)
        return self._rows_of_epoch(epoch)[index * self._batch_size : (index + 1) * self._batch_size].tolist()

    def _epoch(self, epoch: int) -> NDArray[np.int64]:
        rows, phases = [], []
        for source, quota in enumerate(self._quotas):
            # Rounding up gives a row or so too many; cutting the merged order evenly removes them.
            start, stop = int(np.floor(quota * epoch + 1e-9)), int(np.ceil(quota * (epoch + 1) - 1e-9))
            rows.append(self._stream(source, start, stop) + sum(self._sizes[:source]))
            phases.append((np.arange(start, stop) + 0.5) / quota)
        merged = np.concatenate(rows)
        if self._weighted:
            merged = self._interleave(merged, np.concatenate(phases), epoch)
        return self._random(epoch).permutation(merged) if self._shuffle else merged

    def _interleave(self, rows: NDArray[np.int64], phases: NDArray[np.float64], epoch: int) -> NDArray[np.int64]:
        total = sum(self._sizes)
        already_drawn = total * epoch - int(np.floor(self._quotas * epoch + 1e-9).sum())
        return rows[np.argsort(phases, kind="stable")][already_drawn : already_drawn + total]

    def _stream(self, source: int, start: int, stop: int) -> NDArray[np.int64]:
        """Part of an endless walk that visits every row of a source before it repeats one."""
        size = self._sizes[source]
        laps = range(start // size, (stop - 1) // size + 1)
        walks = [self._random(lap, source + 1).permutation(size) if self._shuffle else range(size) for lap in laps]
        return np.concatenate(walks)[start - laps[0] * size : stop - laps[0] * size]

    def _random(self, *key: int) -> np.random.Generator:
        return np.random.default_rng([self._seed, *key])
