"""A time limit on a user's function, from any thread."""

import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import wait
from typing import TypeVar

from burnish.signals import Deadline
from burnish.threads import OutOfTime, interrupt_thread, start_thread

T = TypeVar("T")
_REPEAT_SECONDS = 0.25


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Stays on the main thread where it can, since functions that use alarms, as math-verify does, need it."""
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill"):
        return _under_signal(seconds, function)
    return call_in_thread(seconds, function)


def _under_signal(seconds: float, function: Callable[[], T]) -> T:
    """A thread wakes a function that blocks. A timer of processor time reaches one that holds the GIL, as a
    regular expression does. Both signal again and again, in case a bare `except` swallows the error."""
    done, main, deadline = threading.Event(), threading.get_ident(), Deadline(seconds)
    running, quiet_until = True, 0.0

    def interrupt(*_: object) -> None:
        nonlocal quiet_until
        if running and deadline.has_passed() and time.monotonic() > quiet_until:
            quiet_until = time.monotonic() + _REPEAT_SECONDS  # the other signal would land in the function's clean-up
            raise OutOfTime

    def watch() -> None:
        while not done.wait(min(seconds, _REPEAT_SECONDS)):
            if deadline.has_passed():
                signal.pthread_kill(main, signal.SIGVTALRM)

    previous = signal.signal(signal.SIGVTALRM, interrupt)
    watchdog = threading.Thread(target=watch, daemon=True)
    watchdog.start()
    try:
        # Early, since processor time may run slower than the clock.
        signal.setitimer(signal.ITIMER_VIRTUAL, min(seconds / 10, 5), _REPEAT_SECONDS)
        return function()
    finally:
        running = False
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        done.set()
        watchdog.join()
        # By default this signal ends the process, and one may still be on its way.
        signal.signal(signal.SIGVTALRM, previous or signal.SIG_IGN)


def call_in_thread(seconds: float, function: Callable[[], T]) -> T:
    worker, outcome = start_thread(function)
    deadline = Deadline(seconds)
    while not deadline.has_passed():
        if wait([outcome], min(seconds, _REPEAT_SECONDS)).done:
            return outcome.result()
    interrupt_thread(worker)
    raise OutOfTime
