"""Sources to records, with every dropped row, cut row and unused column accounted for."""

import hashlib
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

from burnish.config.sources import DataSource
from burnish.data.errors import REPEATED_PROMPT
from burnish.data.fields import UNUSED, ColumnSettings
from burnish.data.layouts import KNOWN_COLUMNS
from burnish.data.readers import Row
from burnish.data.records import Reader
from burnish.data.sources import source_name, source_rows, source_signature
from burnish.data.store import Account, Preparation, Store
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.observe.terminal import logger

R = TypeVar("R")

_WORTH_SAYING = (UNUSED, "joins", "gives way", "is not trained", "is taken off", "is used only", "is the prompt, as")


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
    index: np.ndarray  # an entry of `store.INDEX` for each record
    fingerprint: str
    dropped: Counter[str]
    fates: dict[str, list[str]]  # what became of each column
    kept: int  # rows, before any selection

    def select(self, indices: np.ndarray) -> "Part[R]":
        fingerprint = hashlib.sha256(self.fingerprint.encode() + indices.tobytes()).hexdigest()
        records = _Selection(self.records, indices)
        return replace(self, records=records, index=self.index[indices], fingerprint=fingerprint)

    def without(self, indices: Sequence[int], reasons: Counter[str]) -> "Part[R]":
        kept = self.select(np.delete(np.arange(len(self.records)), indices))
        return replace(kept, dropped=self.dropped + reasons, kept=self.kept - len(indices))

    def without_repeats(self, key: Callable[[R], bytes]) -> "Part[R]":
        """The last record with each key stays."""
        last = {hashlib.sha256(key(record)).digest(): index for index, record in enumerate(self.records)}
        if repeats := len(self.records) - len(last):
            logger.info(f"Dropped {repeats} rows of {source_name(self.source)} for {REPEATED_PROMPT}.")
        kept = self.select(np.array(sorted(last.values())))
        return replace(kept, dropped=self.dropped + Counter({REPEATED_PROMPT: repeats}))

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
        self.names = [f"{name}_{index + 1}" if names.count(name) > 1 else name for index, name in enumerate(names)]
        self.is_evaluated = False
        self.dropped = sum((part.dropped for part in parts), Counter[str]())
        self.fingerprint = hashlib.sha256(repr([(p.fingerprint, p.source.weight) for p in parts]).encode()).hexdigest()

    def __len__(self) -> int:
        return self._stops[-1]

    def __getitem__(self, index: int) -> R:
        part = bisect_right(self._stops, index)
        return self.parts[part].records[index - (self._stops[part - 1] if part else 0)]

    def __iter__(self) -> Iterator[R]:
        return (record for part in self.parts for record in part.records)

    def column(self, name: str) -> np.ndarray:
        """One field of `store.INDEX` for every record, such as `longest`."""
        return np.concatenate([part.index[name] for part in self.parts])

    def source_of(self, index: int) -> str:
        """Empty where there is only one, unless that is evaluated and was given a name."""
        is_named = len(self.parts) > 1 or (self.is_evaluated and self.parts[0].source.name)
        return self.names[bisect_right(self._stops, index)] if is_named else ""


def column_settings(source: DataSource, for_all_sources: Mapping[Any, Any]) -> ColumnSettings:
    return ColumnSettings.of(for_all_sources, source.columns, separator=source.separator)


def known_columns(columns: ColumnSettings) -> list[str]:
    return [*KNOWN_COLUMNS, *columns.named.values()]


def read_rows(source: DataSource, columns: ColumnSettings, split: str) -> Iterator[Row]:
    return source_rows(source, known_columns(columns), split)


def load_part(source: DataSource, columns: ColumnSettings, reader: Reader, template: Template, split: str) -> Part[Any]:
    """`split` is the one to take where the source has several and names none."""
    signature = None if source.layout else source_signature(source, split)
    preparation = Preparation(source_name(source), reader, columns, template)
    store = preparation.store(lambda: read_rows(source, columns, split), signature)
    template.fit_to_data(store.account.template_notes)
    return part_of(source, store, columns)


def part_of(source: DataSource, store: Store, columns: ColumnSettings) -> Part[Any]:
    """Says what became of the rows and the columns."""
    account, label = store.account, source.path if isinstance(source.path, str) else "the data"
    kept = int((store.entries["continues"] == 0).sum())
    report_drops(label, kept, Counter(account.dropped), account.first_dropped)
    if cut := int(np.count_nonzero(store.entries["lost"])):
        lost, trained = int(store.entries["lost"].sum()), int(store.entries["trained"].sum())
        logger.info(
            f"Cut {cut} of {kept} rows at max_length, which loses {lost:,} of their {lost + trained:,} trained tokens "
            f"({lost / (lost + trained):.0%}). Raise max_length, or set overlong=drop."
        )
    for line in (*account.template_notes, *_column_notes(source_name(source), account)):
        logger.info(line)
    fingerprint = hashlib.sha256(f"{account.fingerprint}{columns}".encode()).hexdigest()
    return Part(source, store, store.entries, fingerprint, Counter(account.dropped), account.fates, kept)


def report_drops(label: str, kept: int, dropped: Counter[str], first: dict[str, str]) -> None:
    reasons = "; ".join(f"{count} for {reason} (first at {first[reason]})" for reason, count in dropped.items())
    if not kept:
        raise InputError(f"No usable row in {label}: {f'dropped {reasons}' if dropped else 'it is empty'}.")
    if dropped:
        logger.info(f"Dropped {dropped.total()} of {dropped.total() + kept} rows: {reasons}.")


def _column_notes(name: str, account: Account) -> list[str]:
    """One line, for what a user would not expect. `burnish check` shows every column."""
    unused = [column for column, fates in account.fates.items() if fates == [UNUSED]]
    others = [
        f"{column} {fate}{' in some rows' * (len(fates) > 1)}"
        for column, fates in account.fates.items()
        for fate in fates
        if column not in unused and fate.startswith(_WORTH_SAYING)
    ]
    said = [*others, *([f"unused columns: {', '.join(unused)}"] if unused else [])]
    return [f"In {name}, {'; '.join(said)}."] if said else []
