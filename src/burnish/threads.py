"""Calls that may hang. They run on daemon threads: an executor's would hold up the process's exit."""

import ctypes
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


class OutOfTime(BaseException):
    """Not an `Exception`, so that the function's own handlers let it through."""


def start_thread(function: Callable[[], T]) -> tuple[threading.Thread, Future[T]]:
    outcome = Future[T]()
    outcome.set_running_or_notify_cancel()

    def work() -> None:
        try:
            outcome.set_result(function())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=work, daemon=True)
    thread.start()
    return thread, outcome


def interrupt_thread(thread: threading.Thread) -> None:
    """Ends a loop at once. A blocking call ends when it returns, and uses no processor until then."""
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), ctypes.py_object(OutOfTime))
