"""Ctrl-C and SIGTERM ask the loop to save and stop."""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from burnish.errors import Interrupted, SamplingError
from burnish.observe.terminal import is_muted

_MESSAGE = b"\nSaving and stopping after this step. Ctrl-C again stops without saving.\n"
_GRACE_SECONDS = 5.0  # that a scorer gets once a stop is requested, well within a scheduler's usual 30

_requested = threading.Event()


class Stopping(Interrupted, SamplingError):
    """A stop was requested while a step waited for scores that may never come. The steps before it are sound."""

    def __init__(self, message: str = "Stopped while waiting for scores. The same command resumes.") -> None:
        super().__init__(message)


def stop_is_requested(within: float = 0) -> bool:
    """Waits up to `within` seconds for a request."""
    return _requested.wait(within) if within else _requested.is_set()


class Deadline:
    """A request to stop brings it forward."""

    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds

    def has_passed(self) -> bool:
        if stop_is_requested():
            self._end = min(self._end, time.monotonic() + _GRACE_SECONDS)
        return time.monotonic() >= self._end


def request_stop() -> None:
    """For a rank that no signal reaches, as on another node."""
    _requested.set()


@contextmanager
def stop_requests() -> Iterator[threading.Event]:
    """The first signal sets the event. A second Ctrl-C stops at once; the last checkpoint stays whole."""
    requested = _requested

    def handle(number: int, _: object) -> None:
        if requested.is_set() and number == signal.SIGINT:
            raise KeyboardInterrupt
        requested.set()
        with suppress(OSError):  # not print, which cannot be re-entered
            os.write(2, b"" if is_muted() else _MESSAGE)

    on_main_thread = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield requested
    finally:
        requested.clear()
        for number, handler in previous.items():
            signal.signal(number, handler)
