"""BMTrain's dataset folders. A binary record is a pickle, of which only plain values are read."""

import io
import json
import pickle
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from burnish.config.text import read_lines
from burnish.data.readers import Row, make_row, read_rows
from burnish.errors import InputError, summarize

_RECORD, _BLOCK_BYTES = 0x1F, 2**24


class _PlainValues(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"it asks for {module}.{name}, and only plain values are read")


def files_of(path: Path) -> list[Path]:
    return sorted(file for file in path.iterdir() if file.is_file()) if path.is_dir() else [path]


def read_records(path: Path) -> Iterator[Row]:
    """Of a binary dataset, a folder with data.jsonl, or a file of rows."""
    if (path / "meta.bin").is_file():
        for entry in _entries(path / "meta.bin"):
            if not entry.get("mask"):
                yield from _read_binary(path / entry["file_name"], entry.get("block_size") or _BLOCK_BYTES)
    elif path.is_dir() and not (path / "data.jsonl").is_file():
        raise InputError(f"{path} has neither meta.bin nor data.jsonl. Name a file in it.")
    else:
        yield from read_rows(path / "data.jsonl" if path.is_dir() else path)


def _entries(meta: Path) -> Iterator[dict[str, Any]]:
    for number, line in enumerate(read_lines(meta), 1):
        try:
            if line.strip() and isinstance((entry := json.loads(line))["file_name"], str):
                yield entry
        except (ValueError, KeyError, TypeError) as error:
            raise InputError(f"{meta}, line {number}: expected a JSON object with file_name.") from error


def _read_binary(file: Path, block_bytes: int) -> Iterator[Row]:
    if not file.is_file():
        raise InputError(f"{file}, which meta.bin lists, is missing.")
    number = 0
    with file.open("rb") as stream:
        while block := stream.read(block_bytes):
            at = 0
            while at < len(block) and block[at]:
                number, size = number + 1, int.from_bytes(block[at + 1 : at + 5], "little")
                where, content = f"{file}, record {number}", block[at + 5 : at + 5 + size]
                if block[at] != _RECORD or len(content) != size:
                    raise InputError(f"{where}: the file is damaged or cut short here.")
                try:
                    value = _PlainValues(io.BytesIO(content)).load()
                except Exception as error:  # a damaged pickle raises anything
                    raise InputError(f"{where}: {summarize(error)}") from error
                yield make_row(where, value)
                at += 5 + size
