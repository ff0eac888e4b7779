"""Rows to records, with every dropped row counted."""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.data.errors import RowError, Unusable
from burnish.data.layouts import values_of
from burnish.data.order import Order
from burnish.data.readers import Row
from burnish.data.sources import read_source, source_name
from burnish.errors import InputError
from burnish.observe.advice import REPEATED
from burnish.observe.logs import to_json
from burnish.observe.terminal import note

R = TypeVar("R")


@dataclass(frozen=True)
class _Selection(Sequence[R]):
    records: Sequence[R]
    indices: np.ndarray

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.records[int(self.indices[index])]


@dataclass
class Part(Generic[R]):
    """The records of one source."""

    source: DataSource
    records: Sequence[R]
    fingerprint: str
    dropped: Counter[str]
    kept: int = 0  # rows, before any selection

    def select(self, indices: np.ndarray) -> "Part[R]":
        fingerprint = hashlib.sha256(self.fingerprint.encode() + indices.tobytes()).hexdigest()
        return replace(self, records=_Selection(self.records, indices), fingerprint=fingerprint)

    def without_repeats(self, key: Callable[[R], bytes]) -> "Part[R]":
        """The last record with each key stays."""
        last = {key(record): index for index, record in enumerate(self.records)}
        if repeats := len(self.records) - len(last):
            note(f"Dropped {repeats} rows of {source_name(self.source)} for {REPEATED}.")
        kept = self.select(np.array(sorted(last.values())))
        return replace(kept, dropped=self.dropped + Counter({REPEATED: repeats}))

    def in_proportion(self, seed: int) -> "Part[R]":
        """Whole copies, then the remainder drawn without replacement."""
        if self.source.proportion == 1 and not self.source.count:
            return self
        size = len(self.records)
        copies, rest = divmod(self.source.count or round(size * self.source.proportion), size)
        if not copies and not rest:
            raise InputError(f"data.proportion: {self.source.proportion} of {size} records is none. Raise it.")
        drawn = np.sort(np.random.default_rng(seed).choice(size, rest, replace=False))
        return self.select(np.concatenate([np.tile(np.arange(size), copies), drawn]))


class Dataset(Generic[R]):
    def __init__(self, parts: list[Part[R]]) -> None:
        self.parts = parts
        self._stops = list(accumulate(len(part.records) for part in parts))
        names = [source_name(part.source) for part in parts]
        self._names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]
        self.dropped = sum((part.dropped for part in parts), Counter[str]())
        self.fingerprint = hashlib.sha256(repr([(p.fingerprint, p.source.weight) for p in parts]).encode()).hexdigest()

    def __len__(self) -> int:
        return self._stops[-1]

    def __getitem__(self, index: int) -> R:
        part = bisect_right(self._stops, index)
        return self.parts[part].records[index - (self._stops[part - 1] if part else 0)]

    def __iter__(self) -> Iterator[R]:
        return (record for part in self.parts for record in part.records)

    def source_of(self, index: int) -> str:
        """Empty where there is only one."""
        return self._names[bisect_right(self._stops, index)] if len(self.parts) > 1 else ""

    def order(self, config: Config) -> Order:
        return Order([len(part.records) for part in self.parts], [part.source.weight for part in self.parts], config)


def hold_out(parts: list[Part[R]], share: float, key: Callable[[R], bytes]) -> tuple[list[Part[R]], list[Part[R]]]:
    """Training and evaluation parts. Records with one key stay together, whatever their source or the run's seed."""
    keys = [[key(record) for record in part.records] for part in parts]
    # A prompt that is only inferred may run on into its answers, so a key stands with any other that it starts with.
    digests, root = {}, None
    for own in sorted({own for part in keys for own in part}):
        root = root if root and own.startswith(root) else own
        digests[own] = int.from_bytes(hashlib.sha256(root).digest()[:7])
    hashes = [np.array([digests[own] for own in part], np.int64) for part in keys]
    distinct, counts = np.unique(np.concatenate(hashes), return_counts=True)
    if len(distinct) < 2:
        raise InputError("eval.split: all records have the same prompt, so none can be held out. Give eval_data.")
    last = distinct[np.abs(counts.cumsum()[:-1] - share * counts.sum()).argmin()]
    training = [part.select(np.flatnonzero(own > last)) for part, own in zip(parts, hashes, strict=True)]
    held_out = [part.select(np.flatnonzero(own <= last)) for part, own in zip(parts, hashes, strict=True)]
    if emptied := [source_name(part.source) for part in training if not part.records]:
        raise InputError(f"eval.split holds out all of {emptied[0]}. Lower it, or give eval_data.")
    return training, held_out


def load_part(source: DataSource, config: Config, convert: Callable[[Row], R], split: str) -> Part[R]:
    dropped, digest = Counter[str](), hashlib.sha256()
    first: dict[str, str] = {}

    def digesting(row: Row) -> R:
        digest.update(to_json(values_of(row.fields)).encode())
        return convert(row)

    records = list(convert_rows(read_source(source, config.columns, split), digesting, dropped, first))
    report_drops(source, len(records), dropped, first)
    return Part(source, records, digest.hexdigest(), dropped, len(records))


def convert_rows(
    rows: Iterable[Row], convert: Callable[[Row], R], dropped: Counter[str], first: dict[str, str]
) -> Iterator[R]:
    """Counts unusable rows in `dropped` by reason, and keeps where each reason came `first`."""
    for row in rows:
        try:
            yield convert(row)
        except RowError as error:
            raise InputError(f"{row.where}: {error}.") from error
        except Unusable as reason:
            dropped[str(reason)] += 1
            first.setdefault(str(reason), row.where)


def report_drops(source: DataSource, kept: int, dropped: Counter[str], first: dict[str, str]) -> None:
    label = source.path if isinstance(source.path, str) else "the data"
    reasons = "; ".join(f"{count} for {reason} (first at {first[reason]})" for reason, count in dropped.items())
    if not kept:
        raise InputError(f"No usable row in {label}: {f'dropped {reasons}' if dropped else 'it is empty'}.")
    if dropped:
        note(f"Dropped {dropped.total()} of {dropped.total() + kept} rows: {reasons}.")
