"""What a person sees: messages and progress on stderr."""

import logging
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import Any

from burnish.observe.headlines import headlines

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Data and models must not be able to send commands to the terminal."""
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


_muted = [False]


@contextmanager
def muted(on: bool = True) -> Iterator[None]:
    """One rank speaks for all."""
    _muted.append(on or is_muted())
    try:
        yield
    finally:
        _muted.pop()


def is_muted() -> bool:
    return _muted[-1]


_recordings: list[list[str]] = []


@contextmanager
def recorded_notes() -> Iterator[list[str]]:
    """Collects what is logged meanwhile, also when muted."""
    _recordings.append([])
    try:
        yield _recordings[-1]
    finally:
        _recordings.pop()


class _Console(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        message = f"Warning: {record.getMessage()}" if record.levelno == logging.WARNING else record.getMessage()
        for recording in _recordings:
            recording.append(message)
        if not is_muted():
            with suppress(BrokenPipeError):  # Ctrl-C also ends a `| tee`, and the run must still save
                print(printable(message), file=sys.stderr, flush=True)


logger = logging.getLogger("burnish")
logger.addHandler(_Console())
logger.setLevel(logging.INFO)
logger.propagate = False


@contextmanager
def progress(
    done: int, total: int, *, bar: bool = True, every: int = 1
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yields a function to call with each step's metrics. Draws a bar on a terminal, else a line per step."""
    seconds: list[float] = []

    def describe(metrics: Mapping[str, Any]) -> str:
        seconds.append(metrics["seconds"])
        recent = seconds[-20:]
        left = timedelta(seconds=round(sum(recent) / len(recent) * (total - metrics["step"])))
        tokens = metrics.get("completion_tokens", metrics["tokens"])
        return f"{printable(headlines(metrics))}  {tokens / metrics['seconds']:,.0f} tokens/s  {left} left"

    def print_line(metrics: Mapping[str, Any]) -> None:
        line = f"step {metrics['step']}/{total}  {describe(metrics)}"
        if metrics["step"] % every == 0 or metrics["step"] == total:
            logger.info(line)

    if is_muted() or not bar or not sys.stderr.isatty():
        yield print_line
        return

    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
    from rich.table import Column

    figures = TextColumn("{task.description}", markup=False, table_column=Column())  # which wraps, and cuts none off
    columns = (
        BarColumn(16, table_column=Column(min_width=16)),
        MofNCompleteColumn(table_column=Column(no_wrap=True)),
        figures,
    )
    with Progress(*columns, console=Console(stderr=True), refresh_per_second=1, redirect_stdout=False) as display:
        task = display.add_task("starting", completed=done, total=total)
        yield lambda metrics: display.update(task, completed=metrics["step"], description=describe(metrics))
