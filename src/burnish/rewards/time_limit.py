"""A time limit on a user's function, from any thread."""

import ctypes
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

T = TypeVar("T")


class OutOfTime(BaseException):
    """Not an `Exception`, so that the function's own handlers let it through."""


def call_within(seconds: float, function: Callable[[], T]) -> T:
    """Stays on the main thread where it can, since functions that use alarms, as math-verify does, need it."""
    if threading.current_thread() is threading.main_thread() and hasattr(signal, "pthread_kill"):
        return _under_signal(seconds, function)
    return call_in_thread(seconds, function)


def _under_signal(seconds: float, function: Callable[[], T]) -> T:
    done, main = threading.Event(), threading.get_ident()
    running = True

    def interrupt(*_: object) -> None:
        if running:
            raise OutOfTime

    def watch() -> None:
        delay = seconds
        while not done.wait(delay):  # again and again, in case a bare `except` swallows one
            signal.pthread_kill(main, signal.SIGUSR2)
            delay = 0.5

    previous = signal.signal(signal.SIGUSR2, interrupt)
    watchdog = threading.Thread(target=watch, daemon=True)
    try:
        watchdog.start()
        return function()
    finally:
        running = False
        done.set()
        watchdog.join()
        signal.signal(signal.SIGUSR2, previous)


def call_in_thread(seconds: float, function: Callable[[], T]) -> T:
    outcome: Future[T] = Future()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    worker = threading.Thread(target=work, daemon=True)
    worker.start()
    if wait([outcome], seconds).done:
        return outcome.result()
    # Ends a loop at once. A blocking call ends when it returns, and uses no processor until then.
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(worker.ident or 0), ctypes.py_object(OutOfTime))
    raise OutOfTime
