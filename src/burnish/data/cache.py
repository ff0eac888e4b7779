"""Private cache folders that several processes may ask for at once."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock

from burnish.config.text import cache_home
from burnish.observe.terminal import logger
from burnish.store.files import new_folder


def make_private(folder: Path) -> None:
    """Tokens decode to the user's text, and what is cached is trusted when it is read."""
    for path in (cache_home(), folder) if folder.is_relative_to(cache_home()) else (folder,):
        path.mkdir(0o700, parents=True, exist_ok=True)
        if path.stat().st_uid != os.getuid():
            raise PermissionError(f"{path} belongs to another user")
        if path.stat().st_mode & 0o077:
            path.chmod(0o700)


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    make_private(folder.parent)
    with FileLock(folder.with_name(f".lock-{folder.name}"), mode=0o600):
        yield


def fill_once(folder: Path, write: Callable[[Path], None]) -> None:
    """One process has `write` fill a draft, which becomes `folder`. The others wait for it."""
    if folder.is_dir():  # without the lock, so that a full cache may be read-only
        return
    with locked(folder):
        if not folder.is_dir():
            with new_folder(folder) as draft:
                draft.chmod(0o700)
                write(draft)


def clear_cache() -> int:
    """Removes tokenised data, and returns the bytes freed. An entry that is being filled is waited for."""
    if (converted := cache_home() / "converted").is_dir():
        logger.info(f"{converted} is kept: runs name the models and data that were converted into it.")
    freed = 0
    for entry in [entry for kind in ("rows", "corpus") for entry in cache_home().glob(f"{kind}/*/")]:
        with locked(entry):
            freed += sum(file.lstat().st_size for file in entry.rglob("*") if file.is_file())
            shutil.rmtree(entry, ignore_errors=True)
    return freed
