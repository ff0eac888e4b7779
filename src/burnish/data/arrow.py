"""Rows from Parquet and Arrow, as they were before Arrow gave them all one schema."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from burnish.config.fields import without_nulls
from burnish.config.text import MOST_ROW_CHARACTERS, check_row_size
from burnish.data.cells import without_filler
from burnish.data.rows import FileOptions, Row, check_unpacked_size, make_row
from burnish.errors import InputError, summarize

_BATCH = 8  # rows that are unpacked at once, before their sizes are known
_FRAME_STARTS = (b"\x28\xb5\x2f\xfd", b"\x04\x22\x4d\x18")  # of Zstandard and LZ4


def read_parquet(path: Path, _: FileOptions) -> Iterator[Row]:
    import pyarrow.parquet

    with _reading(path, "Parquet"), pyarrow.parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
        first = 1
        for group in map(file.metadata.row_group, range(file.num_row_groups)):
            columns = [group.column(index) for index in range(group.num_columns)]
            packed = sum(column.total_compressed_size for column in columns)
            unpacked = sum(column.total_uncompressed_size + column.num_values for column in columns)
            check_unpacked_size(packed, unpacked, f"{path}, rows {first} to {first + group.num_rows - 1}")
            first += group.num_rows
        yield from _batch_rows(path, file.iter_batches(_BATCH, use_threads=False))


def read_arrow(path: Path, _: FileOptions) -> Iterator[Row]:
    import pyarrow

    with _reading(path, "Arrow"), pyarrow.memory_map(str(path)) as file:
        content = file.read_buffer()
        check_unpacked_size(content.size, _unpacked_size(memoryview(content)), str(path))
        if content[:6].to_pybytes() == b"ARROW1":  # `datasets` writes the other form, a stream
            reader = pyarrow.ipc.open_file(content)
            yield from _batch_rows(path, map(reader.get_batch, range(reader.num_record_batches)))
        else:
            yield from _batch_rows(path, pyarrow.ipc.open_stream(content))


def _unpacked_size(content: memoryview) -> int:
    """pyarrow does not tell it. In the file, each compressed buffer is aligned and has its size before it."""
    starts = (match.start() for frame in _FRAME_STARTS for match in re.finditer(re.escape(frame), content))
    sizes = (int.from_bytes(content[start - 8 : start], "little") for start in starts if start % 8 == 0)
    return sum(size for size in sizes if size < 2**40)  # a larger one is data that looks like a frame


@contextmanager
def _reading(path: Path, kind: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except InputError:
        raise
    except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError, RecursionError) as error:
        raise InputError(f"{path} is not a readable {kind} file ({summarize(error)}).") from error


def _batch_rows(path: Path, batches: Iterable[Any]) -> Iterator[Row]:
    number, restore = 0, None
    for batch in batches:
        batch.validate(full=True)  # a damaged offset would crash the process
        restore = restore or _row_restorer(batch.schema)
        is_large = batch.get_total_buffer_size() > MOST_ROW_CHARACTERS
        for start in range(0, batch.num_rows, _BATCH):
            few = batch.slice(start, _BATCH)
            if is_large:
                _check_sizes(few, path, number + 1)
            for fields in few.to_pylist(maps_as_pydicts="strict"):
                number += 1
                yield make_row(f"{path}, row {number}", restore(fields))


def _check_sizes(rows: Any, path: Path, first: int) -> None:
    """Before they become Python's values. No character or number takes over 8 bytes, and `make_row` counts exactly."""
    import pyarrow

    with suppress(pyarrow.ArrowTypeError):  # pyarrow cannot measure views, which Polars writes
        for index in range(rows.num_rows) if rows.nbytes > MOST_ROW_CHARACTERS else ():
            check_row_size(rows.slice(index, 1).nbytes // 8, f"{path}, row {first + index}")


def dataset_rows(label: str, dataset: Any) -> Iterator[Row]:
    """Of a `datasets` object, through its own iteration, which applies its selection and transforms."""
    features = getattr(dataset, "features", None)  # a stream may not know them
    restore = _row_restorer(features.arrow_schema, parse_json=False) if features else None
    for number, item in enumerate(dataset, 1):
        where, fields = make_row(f"{label}, row {number}", item)
        yield Row(where, restore(fields) if restore else {name: without_filler(cell) for name, cell in fields.items()})


def _row_restorer(schema: Any, *, parse_json: bool = True) -> Callable[[dict[str, Any]], dict[str, Any]]:
    """Takes out the nulls that `without_filler` does, except in a value of the JSON type, which has no filler."""
    import pyarrow

    def restorer(kind: Any) -> Callable[[Any], Any] | None:
        if isinstance(kind, pyarrow.JsonType) and parse_json:
            return lambda value: json.loads(value) if isinstance(value, str) else value
        if isinstance(kind, pyarrow.StructType):
            restore = of_fields(kind)
            return lambda value: restore(without_nulls(value)) if isinstance(value, dict) else value
        if hasattr(kind, "value_field") and (of_item := restorer(kind.value_type)):  # any kind of list
            return lambda value: [of_item(item) for item in value] if isinstance(value, list) else value
        return None

    def of_fields(fields: Any) -> Callable[[dict[str, Any]], dict[str, Any]]:
        nested = {field.name: restore for field in fields if (restore := restorer(field.type))}
        return lambda row: {name: nested[name](item) if name in nested else item for name, item in row.items()}

    return of_fields(schema)
