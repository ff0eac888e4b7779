"""Scoring that mostly waits, several samples at a time."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import TypeVar

from burnish.signals import Deadline, Stopping

A = TypeVar("A")
B = TypeVar("B")
_POLL_SECONDS = 0.25


def map_on_threads(function: Callable[[A], B], items: Sequence[A], threads: int) -> list[B]:
    """On daemon threads: an executor's would keep a stopped process alive until their requests time out."""
    results = [Future[B]() for _ in items]
    queue = iter(list(zip(items, results, strict=True)))

    def work() -> None:
        for item, result in queue:
            try:
                result.set_result(function(item))
            except Exception as error:
                result.set_exception(error)

    for _ in items[:threads]:
        threading.Thread(target=work, daemon=True).start()
    deadline = Deadline()
    for result in results:
        while not wait([result], _POLL_SECONDS).done:
            if deadline.has_passed():
                raise Stopping
        result.result()  # a stop does not wait for the later ones
    return [result.result() for result in results]
