"""Cache folders that several processes may ask for at once."""

import fcntl
import shutil
from collections.abc import Callable
from pathlib import Path


def fill_once(folder: Path, write: Callable[[Path], None], is_whole: Callable[[Path], bool] = Path.is_dir) -> None:
    """One process has `write` fill a draft, which becomes `folder`. The others wait for it."""
    if is_whole(folder):  # without the lock, so that a full cache may be read-only
        return
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The lock file stays: were it removed, a waiter and a newcomer could lock two different files.
    with folder.with_name(f".lock-{folder.name}").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if is_whole(folder):
            return
        draft = folder.with_name(f".unfinished-{folder.name}")
        for leftover in (draft, folder):
            shutil.rmtree(leftover, ignore_errors=True)
        draft.mkdir()
        try:
            write(draft)
            draft.rename(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
