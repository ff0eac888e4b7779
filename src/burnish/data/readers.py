"""Files to rows. Each row remembers where it came from, for error messages."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from burnish.config.text import read_lines, read_pieces
from burnish.data.cells import BlankCell as BlankCell
from burnish.data.cells import make_cell
from burnish.errors import InputError, summarize
from burnish.observe.terminal import note

TEXT_KINDS = (".txt", ".md")  # whole documents, for pretraining
MOST_ROW_CHARACTERS, _MOST_NESTING = 64_000_000, 100


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]


def make_row(where: str, value: Any) -> Row:
    if not isinstance(value, Mapping):
        raise InputError(f'{where}: expected an object such as {{"prompt": "..."}}, found {type(value).__name__}.')
    level: list[Any] = [value]
    for _ in range(_MOST_NESTING):
        children = (item.values() if isinstance(item, Mapping) else item for item in level)
        if not (level := [child for own in children for child in own if isinstance(child, (dict, list))]):
            return Row(where, dict(value))
    raise InputError(f"{where}: it is nested over {_MOST_NESTING} deep. Flatten it.")


def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def file_kind(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def is_text(path: str | Path) -> bool:
    return file_kind(Path(path)) in TEXT_KINDS


def read_rows(path: Path, known_columns: Collection[str] = ()) -> Iterator[Row]:
    """`known_columns` tell a table's header from any title above it."""
    if is_text(path):
        raise InputError(f"{path} is plain text, which only method=pretrain reads. Use one of {', '.join(READERS)}.")
    if file_kind(path) not in READERS:
        raise InputError(f"{path}: unknown kind of file. Use one of {', '.join(READERS)}.")
    return READERS[file_kind(path)](path, known_columns)


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        where = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{where}: not valid JSON ({error.msg}, column {error.colno}).") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {first_line}: not usable JSON ({summarize(error)}).") from error


def _read_jsonl(path: Path, _: Collection[str]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path), 1):
        if len(line) > MOST_ROW_CHARACTERS:
            raise InputError(f"{path}, line {number}: it has over {MOST_ROW_CHARACTERS:,} characters. Split it.")
        if text := line.lstrip("\ufeff").strip():  # joined files have a byte-order mark inside
            yield make_row(f"{path}, line {number}", _parse_json(text, path, number))


def _read_json(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    start = list(islice((line.strip() for line in read_pieces(path) if line.strip()), 2))
    if not start or (len(start) == 2 and start[0].startswith("{") and start[0].endswith("}")):
        yield from _read_jsonl(path, known_columns)
        return
    value = _parse_json("".join(read_pieces(path)), path)
    if isinstance(value, dict) and not any(column_key(key) in known_columns for key in value):
        lists = [key for key, item in value.items() if isinstance(item, list)]
        if len(lists) > 1:
            raise InputError(f"{path} holds several lists ({', '.join(lists)}). Save the one to use as its own file.")
        value = value[lists[0]] if lists else value  # rows under a wrapper, as in {"data": [...]}
    for number, item in enumerate(value if isinstance(value, list) else [value], 1):
        yield make_row(f"{path}, item {number}", item)


def _find_header(lines: list[str], known_columns: Collection[str]) -> tuple[int, str]:
    """The header's index among the first lines, and the delimiter."""
    best, best_score = (0, ","), (-1, 0, 0)
    for index, line in enumerate(lines):
        for delimiter in ",;\t|":
            names = [column_key(cell) for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]
            known = sum(name in known_columns for name in names)
            score = (known, -index, len(names))
            if any(names) and not line.lower().startswith("sep=") and score > best_score:
                best, best_score = (index, delimiter), score
    return best


def _read_table(path: Path, known_columns: Collection[str]) -> Iterator[Row]:
    csv.field_size_limit(2**31 - 1)
    lines = read_lines(path)
    start = list(islice(lines, 10))
    skipped, delimiter = _find_header(start, known_columns)
    if any(line.strip(",;\t|\n ") for line in start[:skipped]):
        note(f"{path}: the header is on line {skipped + 1}; the lines above it are skipped.")
    padded = bool(start) and f"{delimiter} " in start[skipped]
    reader = csv.reader(chain(start[skipped:], lines), delimiter=delimiter, skipinitialspace=padded, strict=True)
    line = skipped + 1
    try:
        header = [name.strip() for name in next(reader, [])]
        if repeated := [name for name in header if name and header.count(name) > 1]:
            raise InputError(f"{path}, line {line}: the column '{repeated[0]}' appears twice. Rename one.")
        width = max((index + 1 for index, name in enumerate(header) if name), default=0)
        line = skipped + reader.line_num + 1
        for cells in reader:
            where, line = f"{path}, line {line}", skipped + reader.line_num + 1
            if not any(cell.strip() for cell in cells) or [cell.strip() for cell in cells] == header:
                continue
            if len(cells) < width or any(cell.strip() for cell in cells[width:]):
                raise InputError(
                    f"{where}: {len(cells)} cells under {width} columns. "
                    f"Give every column a cell, and quote text that contains {delimiter!r}."
                )
            values = (make_cell(cell, decimal_commas=delimiter == ";") for cell in cells)
            yield Row(where, {name: value for name, value in zip(header, values, strict=False) if name})
    except csv.Error as error:
        raise InputError(f'{path}, line {line}: {error}. Close each quote, and write "" for a quote inside.') from error


def _read_parquet(path: Path, _: Collection[str]) -> Iterator[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        batches = pyarrow.parquet.ParquetFile(path).iter_batches()
        for number, fields in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches), 1):
            yield Row(f"{path}, row {number}", fields)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{path} is not a readable Parquet file ({summarize(error)}).") from error


READERS: dict[str, Callable[[Path, Collection[str]], Iterator[Row]]] = {
    ".jsonl": _read_jsonl,
    ".ndjson": _read_jsonl,
    ".json": _read_json,
    ".csv": _read_table,
    ".tsv": _read_table,
    ".parquet": _read_parquet,
}
