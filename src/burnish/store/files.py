"""Writes that a kill or a power cut leaves either whole or absent, and that spare a user's files."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from burnish.observe.logs import file_mode
from burnish.observe.terminal import logger

_UNFINISHED = ".unfinished-"
_MARKS_OF_A_WHOLE = ("config.json", "adapter_config.json", "manifest.json")  # nothing reads a folder without its own


def write_text(path: Path, text: str, *, private: bool = False) -> None:
    draft = path.with_name(f"{_UNFINISHED}{os.getpid()}-{path.name}")
    draft.unlink(missing_ok=True)
    draft.touch(file_mode(private) & (path.stat().st_mode if path.is_file() else 0o666) | 0o600)  # never more open
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)


def update_text(path: Path, text: str) -> None:
    if not path.is_file() or path.read_text(encoding="utf-8") != text:
        write_text(path, text)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder, whose files appear in `path` once all are on the disk.

    A folder that exists keeps its mode and its files. One whose name is needed is renamed.
    """
    draft = path / f"{_UNFINISHED}files" if path.is_dir() else path.with_name(_UNFINISHED + path.name)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for entry in (*draft.rglob("*"), draft):
            _sync(entry)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    if path.is_dir():
        _move_files(draft, path)
    else:
        draft.rename(path)
    _sync(path.parent)


def _move_files(draft: Path, folder: Path) -> None:
    names = [file.relative_to(draft) for file in draft.rglob("*") if file.is_file()]
    for name in sorted(names, key=lambda name: (str(name) in _MARKS_OF_A_WHOLE, name)):
        target = folder / name
        if os.path.lexists(target):
            spares = (target.with_name(f"{target.name}.kept-{number}") for number in count(1))
            spare = target.rename(next(path for path in spares if not os.path.lexists(path)))
            logger.info(f"{target} was not as Burnish wrote it, so it is kept as {spare.name}.")
        target.parent.mkdir(parents=True, exist_ok=True)
        (draft / name).rename(target)
    shutil.rmtree(draft)
    _sync(folder)


def remove_files(folder: Path, names: Iterable[str]) -> None:
    """Removes these files, in order, and the folders that this empties. Anything else stays where it is."""
    present = {entry for entry in folder.rglob("*") if entry.is_symlink() or not entry.is_dir()}
    doomed = [path for name in names if (path := folder / name) in present]
    if present == set(doomed) and not folder.is_symlink() and not any(folder.glob(f"{_UNFINISHED}*")):
        remove_folder(folder)
        return
    for path in doomed:
        path.unlink(missing_ok=True)
        for parent in path.relative_to(folder).parents[:-1]:
            with suppress(OSError):
                (folder / parent).rmdir()


def remove_folder(path: Path) -> None:
    """Renames first, so that no half-deleted folder has a real name."""
    if path.exists():
        doomed = path.with_name(f"{_UNFINISHED}old-{path.name}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


def link_or_copy(source: str, target: str) -> None:
    """Burnish never rewrites a model's file in place, so a hard link keeps its content at no cost."""
    try:
        os.link(os.path.realpath(source), target)
    except OSError:  # another file system, or one without links
        shutil.copy2(source, target)


def unfinished(parent: Path, pattern: str) -> list[Path]:
    """The drafts that a kill left of entries with such names."""
    return sorted(parent.glob(_UNFINISHED + pattern))


def remove_unfinished(parent: Path) -> None:
    for entry in unfinished(parent, "*"):
        if entry.is_dir():
            shutil.rmtree(entry)
        else:
            entry.unlink()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
