"""A source's records, made once and kept in memory-mapped files that runs and ranks share."""

import hashlib
import json
import os
import pickle
import tempfile
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import IO, Any

import cloudpickle
import numpy as np

from burnish.config.text import cache_home
from burnish.data.cache import locked, make_private
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import ColumnSettings, Fields
from burnish.data.readers import Row
from burnish.data.records import Reader, text_hash
from burnish.data.template import Template
from burnish.data.workers import map_on_all_cores, row_progress
from burnish.errors import BurnishError, InputError, summarize
from burnish.observe.logs import to_json
from burnish.observe.terminal import logger, recorded_notes

# One entry for each record, so that counting and splitting never open one.
INDEX = np.dtype(
    [(name, np.int64) for name in ("start", "stop", "row", "first_turn", "all_turns")]
    + [(name, np.int32) for name in ("longest", "tokens", "trained", "lost", "continues")]
)
_CHUNK_ROWS, _CHUNK_BYTES = 256, 2**19
_MOST_COLUMNS = 200  # that are accounted for by name

Chunk = list[bytes]  # pickled rows


@dataclass
class Account:
    """What became of a source's rows and columns."""

    rows: int = 0
    fingerprint: str = ""  # of the rows as they were read, wherever their file is
    dropped: dict[str, int] = field(default_factory=dict)  # by reason
    first_dropped: dict[str, str] = field(default_factory=dict)  # the place, by reason
    fates: dict[str, list[str]] = field(default_factory=dict)  # by column
    template_notes: list[str] = field(default_factory=list)
    reading_notes: list[str] = field(default_factory=list)
    records: int = 0
    record_bytes: int = 0
    is_complete: bool = False

    def add_fates(self, fates: Iterable[tuple[str, str]]) -> None:
        for column, fate in fates:
            if column in self.fates or len(self.fates) < _MOST_COLUMNS:
                known = self.fates.setdefault(column, [])
                known += [fate] * (fate not in known)


@dataclass(frozen=True)
class Store(Sequence[Any]):
    data: np.ndarray  # bytes
    entries: np.ndarray  # of the type INDEX
    account: Account

    def __len__(self) -> int:
        return len(self.entries)

    def __getitem__(self, number: Any) -> Any:
        entry = self.entries[number]
        return pickle.loads(self.data[entry["start"] : entry["stop"]].data)


@dataclass(frozen=True)
class Preparation:
    """How a source's rows become records."""

    label: str
    reader: Reader
    columns: ColumnSettings
    template: Template

    def store(self, rows: Callable[[], Iterable[Row]], signature: str | None) -> Store:
        """`signature` changes whenever the rows could. Without one they are all read, to be compared."""
        with ExitStack() as stack:
            home = _home(stack)
            try:
                if signature is None:
                    signature, total, spooled = _spool(rows(), stack.enter_context(tempfile.TemporaryFile(dir=home)))
                    return self._open(home / self._key(signature), lambda: spooled, total)
                return self._open(home / self._key(signature), lambda: map(_pickled, rows()), None)
            except OSError as error:
                raise BurnishError(f"Cannot write the cache in {home}: {error}. XDG_CACHE_HOME moves it.") from error

    def _key(self, signature: str) -> str:
        parts = [_code_version(), signature, repr(self.reader), repr(self.columns), self.template.fingerprint]
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]

    def _open(self, folder: Path, rows: Callable[[], Iterator[bytes]], total: int | None) -> Store:
        with locked(folder):
            account = _read_account(folder)
            if account.is_complete:
                for line in account.reading_notes:
                    logger.info(line)
            else:
                self._fill(folder, account, rows(), total)
            data = _mapped(folder / "records", np.dtype(np.uint8), account.record_bytes)
            return Store(data, _mapped(folder / "index", INDEX, account.records), account)

    def _fill(self, folder: Path, account: Account, rows: Iterator[bytes], total: int | None) -> None:
        """Goes on from the last chunk that `account` has."""
        folder.mkdir(0o700, exist_ok=True)
        with (
            (folder / "records").open("ab") as records,
            (folder / "index").open("ab") as index,
            row_progress(f"Tokenising {self.label}", total) as show,
        ):
            records.truncate(account.record_bytes)
            index.truncate(account.records * INDEX.itemsize)
            chunks = _chunks(islice(rows, account.rows, None), account)
            for data, entries, digests, of_chunk in map_on_all_cores(self._convert, chunks):
                entries["start"] += account.record_bytes
                entries["stop"] += account.record_bytes
                entries["row"] += account.rows
                for file, content in ((records, data), (index, entries.tobytes())):
                    file.write(content)
                    file.flush()
                _merge(account, of_chunk, digests)
                _write_account(folder, account)
                show(account.rows)
            account.is_complete = True
            for file in (records, index):
                os.fsync(file.fileno())
            _write_account(folder, account)

    def _convert(self, chunk: Chunk) -> tuple[bytes, np.ndarray, list[bytes], Account]:
        account, data, entries, digests = Account(rows=len(chunk)), bytearray(), [], []
        self.template.notices.clear()
        for number, (where, values) in enumerate(map(pickle.loads, chunk)):
            digests.append(hashlib.sha256(to_json(values).encode()).digest())
            try:
                record = self.reader(fields := Fields(values, self.columns, where))
            except RowError as error:
                raise InputError(f"{where}: {error}.") from error
            except Unusable as reason:
                account.dropped[str(reason)] = account.dropped.get(str(reason), 0) + 1
                account.first_dropped.setdefault(str(reason), where)
                continue
            account.add_fates((str(name), fate) for name, fate in fields.fates.items())
            start = len(data)
            data += record.value if isinstance(record.value, bytes) else _pickled(record.value)
            keys = text_hash(record.user_texts[:1]), text_hash(record.user_texts)
            sizes = record.longest, record.tokens, record.trained, record.lost, record.continues
            entries.append((start, len(data), number, *keys, *sizes))
        account.records, account.record_bytes = len(entries), len(data)
        account.template_notes = sorted(self.template.notices)
        return bytes(data), np.array(entries, INDEX), digests, account


def _merge(account: Account, chunk: Account, digests: list[bytes]) -> None:
    account.rows += chunk.rows
    account.records += chunk.records
    account.record_bytes += chunk.record_bytes
    account.dropped = dict(Counter(account.dropped) + Counter(chunk.dropped))
    account.first_dropped = chunk.first_dropped | account.first_dropped
    account.add_fates((column, fate) for column, fates in chunk.fates.items() for fate in fates)
    account.template_notes = list(dict.fromkeys(account.template_notes + chunk.template_notes))
    for digest in digests:  # row by row, so that where chunks end does not matter
        account.fingerprint = hashlib.sha256(account.fingerprint.encode() + digest).hexdigest()


def _chunks(rows: Iterator[bytes], account: Account) -> Iterator[Chunk]:
    """What reading the rows has to say is kept in `account`, for the runs that will not read them."""
    account.reading_notes = []
    while True:
        chunk, size = [], 0
        with recorded_notes() as notes:
            for row in rows:
                chunk.append(row)
                size += len(row)
                if len(chunk) == _CHUNK_ROWS or size > _CHUNK_BYTES:
                    break
        account.reading_notes += notes
        if not chunk:
            return
        yield chunk


def _pickled(value: Any) -> bytes:
    try:
        return cloudpickle.dumps(value)
    except (pickle.PicklingError, TypeError) as error:
        where = value.where if isinstance(value, Row) else "data"
        raise InputError(f"{where}: a value cannot be stored ({summarize(error)}). Give plain values.") from error


def _spool(rows: Iterable[Row], file: IO[bytes]) -> tuple[str, int, Iterator[bytes]]:
    """The rows' digest, their count, and the rows again. A layout function may have state, so it runs only once."""
    digest, count = hashlib.sha256(), 0
    for row in map(_pickled, rows):
        digest.update(row)
        pickle.dump(row, file)
        count += 1
    file.seek(0)
    return digest.hexdigest(), count, (pickle.load(file) for _ in range(count))


def _home(stack: ExitStack) -> Path:
    home = cache_home() / "rows"
    try:
        make_private(home)
        tempfile.TemporaryFile(dir=home).close()
    except OSError as error:
        logger.info(
            f"Cannot use the cache ({error}), so the data is tokenised for this run alone. XDG_CACHE_HOME moves it."
        )
        return Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a mapped file outlives its name
    return home


def _read_account(folder: Path) -> Account:
    """An entry whose files are shorter than it says starts again."""
    with suppress(OSError, ValueError, TypeError):
        account = Account(**json.loads((folder / "account.json").read_text(encoding="utf-8")))
        sizes = {"records": account.record_bytes, "index": account.records * INDEX.itemsize}
        if all((folder / name).stat().st_size >= size for name, size in sizes.items()):
            return account
    return Account()


def _write_account(folder: Path, account: Account) -> None:
    (draft := folder / "account.draft").write_text(json.dumps(asdict(account)), encoding="utf-8")
    draft.replace(folder / "account.json")


def _mapped(file: Path, dtype: np.dtype, count: int) -> np.ndarray:
    return np.asarray(np.memmap(file, dtype, "r", shape=count)) if count else np.zeros(0, dtype)


@cache
def _code_version() -> str:
    """Another release may read the same rows differently."""
    digest = hashlib.sha256(f"{version('transformers')} {version('tokenizers')} {np.__version__}".encode())
    for file in sorted(Path(__file__).parent.rglob("*.py")):
        digest.update(file.read_bytes())
    return digest.hexdigest()
