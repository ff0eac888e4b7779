"""Converted models and data, each made once."""

import hashlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from burnish.config.text import cache_home
from burnish.data.cache import fill_once
from burnish.errors import BurnishError, InputError
from burnish.observe.terminal import logger

_VERSION = 1


def converted(label: str, files: Iterable[Path], options: Any, write: Callable[[Path], None]) -> Path:
    """The folder that `write` filled for these files as they are now."""
    try:
        facts = [(str(file.resolve()), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}: {error.strerror}.") from error
    home = cache_home() / "converted"
    folder = home / hashlib.sha256(repr([_VERSION, facts, options]).encode()).hexdigest()[:32]

    def convert(draft: Path) -> None:
        logger.info(f"Converting {label} into {folder}.")
        write(draft)

    try:
        fill_once(folder, convert)
    except OSError as error:
        raise BurnishError(f"Converting {label} failed: {error}. XDG_CACHE_HOME moves the cache.") from error
    return folder
