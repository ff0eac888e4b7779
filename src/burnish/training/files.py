"""Writes that a kill or a power cut leaves either whole or absent."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_UNFINISHED = ".unfinished-"


def write_text(path: Path, text: str) -> None:
    draft = path.with_name(f"{_UNFINISHED}{os.getpid()}-{path.name}")
    draft.write_text(text, encoding="utf-8")
    _sync(draft)
    draft.replace(path)


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Yields a draft folder, which becomes `path` once all of it is on the disk."""
    draft = path.with_name(_UNFINISHED + path.name)
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for entry in (*draft.rglob("*"), draft):
            _sync(entry)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        raise
    remove_folder(path)
    draft.rename(path)
    _sync(path.parent)


def remove_folder(path: Path) -> None:
    """Renames first, so that no half-deleted folder has a real name."""
    if path.exists():
        doomed = path.with_name(f"{_UNFINISHED}old-{path.name}")
        shutil.rmtree(doomed, ignore_errors=True)
        shutil.rmtree(path.rename(doomed))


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
