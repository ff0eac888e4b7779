"""A `data` entry to rows: a file, a folder, a hub dataset, a built-in task or a Python object."""

import hashlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.config.functions import load_function, refuse_placeholder
from burnish.config.sources import DataSource
from burnish.data import tasks
from burnish.data.readers import READERS, TEXT_KINDS, Row, column_key, file_kind, is_text, make_row, read_rows
from burnish.errors import InputError, suggest, summarize
from burnish.observe.terminal import note

_SPLITS = {"train": ("train",), "test": ("test", "validation", "valid", "val", "dev", "eval")}


def source_name(source: DataSource) -> str:
    return source.name or (Path(source.path).stem if isinstance(source.path, str) else "rows")


def source_rows(source: DataSource, known_columns: Collection[str], split: str) -> Iterator[Row]:
    """The rows as the source has them, after the user's layout function."""
    return _reshaped(_rows(source, frozenset(map(column_key, known_columns)), split), source)


def source_signature(source: DataSource, split: str, text: bool = False) -> str | None:
    """Changes whenever the rows could, a layout function aside. None where only the rows themselves can tell."""
    if not (files := local_files(source, split, text=text)):
        return None
    stats = [(str(file.resolve()), file.stat()) for file in files]
    facts = [source.encoding, [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats]]
    return hashlib.sha256(json.dumps(facts).encode()).hexdigest()


def _reshaped(rows: Iterator[Row], source: DataSource) -> Iterator[Row]:
    """Through the user's own function, if there is one."""
    if source.layout is None:
        yield from rows
        return
    reshape, left_out = load_function(source.layout, "data.layout"), 0
    for row in rows:
        try:
            fields = reshape(dict(row.fields))
        except Exception as error:  # the user's code
            raise InputError(f"{row.where}: data.layout failed with {summarize(error)}") from error
        left_out += fields is None
        if fields is not None:
            yield make_row(row.where, fields)
    if left_out:
        note(f"data.layout left out {left_out} rows of {source_name(source)}.")


def local_files(source: DataSource, split: str, *, text: bool = False) -> list[Path] | None:
    """The files behind a source, or None if it is not plain files. `text` takes a folder's text files too."""
    if not isinstance(source.path, str) or not (path := Path(source.path)).exists():
        return None
    if (path / "dataset_dict.json").exists() or ((path / "dataset_info.json").exists() and any(path.glob("*.arrow"))):
        return None
    if source.subset or (source.split and not path.is_dir()):
        raise InputError(f"{path} has no {'subsets' if source.subset else 'splits'}. Remove that key from its entry.")
    if not path.is_dir():
        return [path]
    visible = (file for file in sorted(path.rglob("*")) if "/." not in "/" + file.relative_to(path).as_posix())
    kinds = (*READERS, *(TEXT_KINDS if text else ()))
    files = [file for file in visible if file.is_file() and file_kind(file) in kinds and file.name != "README.md"]
    if not files:
        raise InputError(f"{path} holds no data file ({', '.join(kinds)}).")
    # A folder with train and test files must not be trained on whole.
    words = {file: _split_words(file.relative_to(path)) for file in files}
    for name in [source.split] if source.split else _SPLITS[split]:
        if chosen := [file for file in files if name in words[file]]:
            if len(chosen) < len(files):
                note(f"{path}: taking the {len(chosen)} of {len(files)} files that are named for the split '{name}'.")
            return chosen
    other = _SPLITS["test" if split == "train" else "train"]
    if source.split or any(name in words[file] for file in files for name in other):
        raise InputError(f"{path} has no file named for the split '{source.split or split}'. Name the file itself.")
    return files


def _split_words(file: Path) -> list[str]:
    """A text's title may well have the word "train" in it, so there only a whole name counts."""
    if is_text(file):
        return [re.sub(r"([-_]?\d.*|\..*)", "", part.lower()) for part in file.parts]
    return re.split(r"[^a-z]+", str(file).lower())


def _rows(source: DataSource, known: frozenset[str], split: str) -> Iterator[Row]:
    path = source.path
    if source.subfolder and (not isinstance(path, str) or path.startswith("task:") or Path(path).exists()):
        raise InputError("data: subfolder is for a hub dataset. Remove that key.")
    if files := local_files(source, split):
        for file in files:
            yield from read_rows(file, known)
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
        names = [name for name in ([source.split] if source.split else _SPLITS[split]) if name in items]
        if not names:
            raise InputError(f"{label} has no split '{source.split or split}'. Set split. {suggest('', items)}")
        items = items[names[0]]
    for number, item in enumerate(items, 1):
        yield make_row(f"{label}, row {number}", item)


def _load_dataset(source: DataSource) -> Any:
    name = source.path
    refuse_placeholder(name, "data")
    on_disk = Path(name).is_dir()
    if not on_disk and (
        file_kind(Path(name)) in (*READERS, *TEXT_KINDS) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    ):
        raise InputError(f"There is no file or folder '{name}'. Paths start from the current folder.")

    import datasets

    try:
        if on_disk:
            return datasets.load_from_disk(name)
        return datasets.load_dataset(name, source.subset, split=source.split, data_dir=source.subfolder)
    except Exception as error:  # the hub's errors have no common base
        raise InputError(
            f"'{name}' is no local path, and loading it from the hub failed. {summarize(error)}"
        ) from error
