"""A file to rows, by the reader for its kind."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path

from burnish.config.text import COMPRESSIONS
from burnish.data.arrow import read_arrow, read_parquet
from burnish.data.json_files import read_json, read_jsonl
from burnish.data.rows import FileOptions, Row, column_key, make_row
from burnish.data.tables import read_csv, read_xlsx
from burnish.errors import InputError

__all__ = ["READERS", "TEXT_KINDS", "Row", "column_key", "file_kind", "is_text", "make_row", "read_rows"]

TEXT_KINDS = (".txt", ".md")  # whole documents, for pretraining
READERS: dict[str, Callable[[Path, FileOptions], Iterator[Row]]] = {
    ".jsonl": read_jsonl,
    ".ndjson": read_jsonl,
    ".json": read_json,
    ".csv": read_csv,
    ".tsv": partial(read_csv, delimiters="\t,;|"),
    ".xlsx": read_xlsx,
    ".parquet": read_parquet,
    ".arrow": read_arrow,
}


def without_compression(path: Path) -> Path:
    return path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path


def file_kind(path: Path) -> str:
    return without_compression(path).suffix.lower()


def is_text(path: str | Path) -> bool:
    return file_kind(Path(path)) in TEXT_KINDS


def read_rows(
    path: Path, known_columns: Collection[str] = (), encoding: str | None = None, sheet: str | None = None
) -> Iterator[Row]:
    if is_text(path):
        raise InputError(f"{path} is plain text, which only method=pretrain reads. Use one of {', '.join(READERS)}.")
    if file_kind(path) not in READERS:
        packed = f"Unpack it, or name it for what it holds, as in train.jsonl{path.suffix}"
        advice = packed if path.suffix.lower() in COMPRESSIONS else f"Use one of {', '.join(READERS)}"
        raise InputError(f"{path}: unknown kind of file. {advice}.")
    return READERS[file_kind(path)](path, FileOptions(frozenset(map(column_key, known_columns)), encoding, sheet))
