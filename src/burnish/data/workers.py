"""Work on all cores, in order, with a progress display."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any, TypeVar

from burnish.errors import BurnishError
from burnish.observe.terminal import is_muted, logger

A = TypeVar("A")
B = TypeVar("B")

_FEW_ITEMS = 4  # fewer are not worth starting processes for
_SECONDS_A_LINE = 10
_inherited: list[Callable[[Any], Any]] = []


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def map_on_all_cores(function: Callable[[A], B], items: Iterable[A]) -> Iterator[B]:
    """Workers are forked, so `function` need not pickle. Only a few items are in memory at once."""
    items, cores = iter(items), usable_cores()
    start = list(islice(items, max(_FEW_ITEMS, cores)))
    if len(start) < _FEW_ITEMS or cores == 1 or multiprocessing.current_process().daemon:
        yield from map(function, chain(start, items))
        return
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads do not survive a fork
    pool = ProcessPoolExecutor(min(cores, len(start)), multiprocessing.get_context("fork"), _begin, (function,))
    try:
        pending: deque[Future[B]] = deque()
        for item in chain(start, items):
            pending.append(pool.submit(_call, item))
            if len(pending) > 2 * cores:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenProcessPool as error:
        raise BurnishError("A process that tokenises was killed, perhaps for memory. The command resumes.") from error
    finally:
        pool.shutdown(cancel_futures=True)


def _begin(function: Callable[[Any], Any]) -> None:
    _inherited.append(function)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    """An orphan would hold the cache's lock for ever."""
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(item: Any) -> Any:
    return _inherited[-1](item)


@contextmanager
def row_progress(label: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yields a function to call with the rows done. Draws a bar on a terminal, else a line now and then."""
    if is_muted() or not sys.stderr.isatty():
        shown = [time.monotonic()]

        def print_line(done: int) -> None:
            if time.monotonic() - shown[0] > _SECONDS_A_LINE:
                shown[0] = time.monotonic()
                logger.info(f"{label}: {done:,}{f' of {total:,}' if total else ''} rows")

        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    columns = (TextColumn(label, markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # Without a thread of its own, which a fork could catch holding a lock.
    with Progress(*columns, console=Console(stderr=True), transient=True, auto_refresh=False) as display:
        task = display.add_task(label, total=total)
        yield lambda done: display.update(task, completed=done, refresh=True)
