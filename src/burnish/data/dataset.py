"""Rows to records, with every dropped row counted."""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Generic, TypeVar

from burnish.config.schema import Config
from burnish.config.sections import DataSource
from burnish.data.layouts import RowError, Unusable
from burnish.data.order import Order
from burnish.data.readers import Row
from burnish.data.sources import read_source, source_name
from burnish.errors import InputError
from burnish.observe.logs import to_json
from burnish.observe.terminal import note

R = TypeVar("R")


@dataclass
class Part(Generic[R]):
    """The records of one source."""

    name: str
    weight: float | None
    records: Sequence[R]
    fingerprint: str
    dropped: Counter[str] = field(default_factory=Counter)


class Dataset(Generic[R]):
    def __init__(self, parts: list[Part[R]]) -> None:
        self.parts = parts
        self._stops = list(accumulate(len(part.records) for part in parts))
        self.dropped = sum((part.dropped for part in parts), Counter[str]())
        self.fingerprint = hashlib.sha256(repr([(p.fingerprint, p.weight) for p in parts]).encode()).hexdigest()

    def __len__(self) -> int:
        return self._stops[-1]

    def __getitem__(self, index: int) -> R:
        part = bisect_right(self._stops, index)
        return self.parts[part].records[index - (self._stops[part - 1] if part else 0)]

    def __iter__(self) -> Iterator[R]:
        return (record for part in self.parts for record in part.records)

    def order(self, config: Config) -> Order:
        return Order([len(part.records) for part in self.parts], [part.weight for part in self.parts], config)


def load_dataset(sources: list[DataSource], config: Config, convert: Callable[[Row], R], split: str) -> Dataset[R]:
    return Dataset([_load_part(source, config, convert, split) for source in sources])


def _load_part(source: DataSource, config: Config, convert: Callable[[Row], R], split: str) -> Part[R]:
    records, dropped, digest = [], Counter[str](), hashlib.sha256()
    first: dict[str, str] = {}
    for row in read_source(source, config.columns, split):
        try:
            records.append(convert(row))
        except RowError as error:
            raise InputError(f"{row.where}: {error}.") from error
        except Unusable as reason:
            dropped[str(reason)] += 1
            first.setdefault(str(reason), row.where)
        digest.update(to_json(row.fields).encode())
    label = source.path if isinstance(source.path, str) else "the data"
    reasons = "; ".join(f"{count} for {reason} (first at {first[reason]})" for reason, count in dropped.items())
    if not records:
        raise InputError(f"No usable row in {label}: {f'dropped {reasons}' if dropped else 'it is empty'}.")
    if dropped:
        note(f"Dropped {dropped.total()} of {dropped.total() + len(records)} rows: {reasons}.")
    return Part(source_name(source), source.weight, records, digest.hexdigest(), dropped)
