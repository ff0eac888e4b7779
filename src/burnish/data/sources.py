"""A `data` entry to rows: a file, a folder, a glob, a hub dataset, a built-in task or a Python object."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.config.functions import load_function, refuse_placeholder
from burnish.config.sources import DataSource
from burnish.data import tasks
from burnish.data.arrow import dataset_rows
from burnish.data.folders import Found, find_files, is_glob, pick_split
from burnish.data.readers import READERS, TEXT_KINDS, Row, file_kind, make_row, read_rows
from burnish.errors import InputError, summarize
from burnish.observe.terminal import logger

_MOST_HASHED_BYTES = 2**28  # which take under a second


def source_name(source: DataSource) -> str:
    if source.name or not isinstance(source.path, str):
        return source.name or "rows"
    path = Path(source.path)
    names = [name for name in (path.stem, *reversed(path.parent.parts)) if name.strip("*")]  # a glob's may be `*`
    return names[0] if names else "rows"


def source_rows(source: DataSource, known_columns: Collection[str], split: str) -> Iterator[Row]:
    """The rows as the source has them, after the user's layout function."""
    return _reshaped(_rows(source, known_columns, split), source)


def source_signature(source: DataSource, split: str, text: bool = False) -> str | None:
    """Changes whenever the rows could, a layout function aside. None where only the rows themselves can tell."""
    found = _find(source, split, text)
    if not found or not all(file.is_file() for file in found.files):  # a pipe has no state to look at
        return None
    stats = [file.stat() for file in found.files]
    facts = [[str(file.absolute()), str(file.resolve())] for file in found.files]
    times = [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    digest = hashlib.sha256(json.dumps([source.encoding, source.sheet, found.notes, facts, times]).encode())
    # A small file can be written twice within one tick of its file system's clock.
    if sum(stat.st_size for stat in stats) <= _MOST_HASHED_BYTES:
        for file in found.files:
            try:
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
            except OSError as error:
                raise InputError(f"Cannot read {file}: {error.strerror}.") from error
    return digest.hexdigest()


def _reshaped(rows: Iterator[Row], source: DataSource) -> Iterator[Row]:
    """Through the user's own function, if there is one. It gives a row, several, or none."""
    if source.layout is None:
        yield from rows
        return
    reshape, left_out = load_function(source.layout, "data.layout"), 0
    for row in rows:
        try:
            made = reshape(dict(row.fields))
            several = list(made) if isinstance(made, list | tuple | Iterator) else [] if made is None else [made]
        except Exception as error:  # the user's code
            raise InputError(f"{row.where}: data.layout failed with {summarize(error)}") from error
        left_out += not several
        yield from (make_row(row.where, fields) for fields in several)
    if left_out:
        logger.info(f"data.layout left out {left_out} rows of {source_name(source)}.")


def local_files(source: DataSource, split: str, *, text: bool = False, say: bool = False) -> list[Path] | None:
    """The files behind a source, or None if it is not files. `text` takes a folder's text files too.

    Whoever goes on to read them has it `say` which files are left out.
    """
    if not (found := _find(source, split, text)):
        return None
    for line in found.notes if say else ():
        logger.info(line)
    return found.files


def _find(source: DataSource, split: str, text: bool) -> Found | None:
    name, found = source.path, None
    if isinstance(name, str) and not name.startswith("task:") and (is_glob(name) or Path(name).exists()):
        is_one_file = Path(name).exists() and not Path(name).is_dir()
        if source.subset or (source.split and is_one_file):
            kind = "subsets" if source.subset else "splits"
            raise InputError(f"{name} has no {kind}. Remove that key from its entry.")
        found = Found([Path(name)], []) if is_one_file else find_files(name, source.split, split, text=text)
    elif isinstance(name, str) and not name.startswith("task:"):
        _check_hub_id(name)
    for key in ("subfolder", "revision"):
        if getattr(source, key) and (found or not isinstance(name, str) or name.startswith("task:")):
            raise InputError(f"data: {key} is for a hub dataset. Remove that key.")
    kinds = {file_kind(file) for file in found.files} if found else set()
    if source.sheet and ".xlsx" not in kinds:
        raise InputError("data: sheet is for an .xlsx file. Remove that key.")
    if source.encoding != "utf-8" and kinds <= {".xlsx", ".parquet", ".arrow"}:
        raise InputError("data: encoding is for local text files, such as CSV and JSON. Remove that key.")
    return found


def file_rows(file: Path, source: DataSource, known_columns: Collection[str]) -> Iterator[Row]:
    """Of one of the source's `local_files`, after the user's layout function."""
    return _reshaped(read_rows(file, known_columns, source.encoding, source.sheet), source)


def _rows(source: DataSource, known: Collection[str], split: str) -> Iterator[Row]:
    path = source.path
    if (files := local_files(source, split, say=True)) is not None:
        for file in files:
            yield from read_rows(file, known, source.encoding, source.sheet)
        return
    if source.subset and (not isinstance(path, str) or path.startswith("task:")):
        raise InputError("data: only a hub dataset has subsets. Remove that key.")
    if not isinstance(path, str):
        if source.split and not isinstance(path, Mapping):
            raise InputError("data: these rows have no splits. Remove that key.")
        label, items = "the data", path
    elif path.startswith("task:"):
        label, items = path, tasks.generate(path.removeprefix("task:"), source.split or split)
    else:
        label, items = path, _load_dataset(source)
    if isinstance(items, Mapping):
        items = items[pick_split(items, source.split, split, label)]
    if hasattr(items, "column_names"):
        yield from dataset_rows(label, items)
    else:
        yield from (make_row(f"{label}, row {number}", item) for number, item in enumerate(items, 1))


def _check_hub_id(name: str) -> None:
    refuse_placeholder(name, "data")
    if file_kind(Path(name)) in (*READERS, *TEXT_KINDS) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise InputError(f"There is no file or folder '{name}'. Paths start from the current folder.")


def _load_dataset(source: DataSource) -> Any:
    import datasets

    try:
        options = {"split": source.split, "data_dir": source.subfolder, "revision": source.revision}
        return datasets.load_dataset(source.path, source.subset, **options)
    except Exception as error:  # the hub's errors have no common base
        reason = summarize(error)
        raise InputError(f"'{source.path}' is no local path, and loading it from the hub failed. {reason}") from error
