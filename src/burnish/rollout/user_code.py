"""Runs tools, environments and agents beside the sampler, so that none can stall it or outlast its time limit."""

import asyncio
import inspect
import sysconfig
import threading
import traceback
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

from burnish.errors import summarize
from burnish.signals import Deadline, Stopping, stop_is_requested
from burnish.threads import interrupt_thread, start_thread

_POLL_SECONDS, _CLEAN_UP_SECONDS = 0.25, 5.0
_LIBRARIES = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))


class CodeFailed(Exception):
    """The user's code raised, ran out of time or returned something unusable."""

    def __init__(self, message: str, cause: BaseException | None = None) -> None:
        super().__init__(message)
        self.cause = cause

    def located(self) -> str:
        """With the user's line that raised, or else a library's. That is not for the model to read."""
        frames = traceback.extract_tb(self.cause.__traceback__)[1:] if self.cause else []
        frames = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)] or frames
        return f"{self} ({frames[-1].filename}, line {frames[-1].lineno})" if frames else str(self)


def as_text(value: object) -> str:
    """What the user's code gave, for the model to read. TRL's classes may give a list of content blocks."""
    if isinstance(value, list) and are_text_blocks(value):
        value = "".join(str(block["text"]) for block in value)
    try:
        return str(value).encode(errors="replace").decode()  # a tokenizer refuses lone surrogates
    except Exception as error:  # as for an integer of over 4,300 digits
        raise CodeFailed(f"The result cannot be written as text. {summarize(error)}") from None


def are_text_blocks(value: object) -> bool:
    blocks = value if isinstance(value, list) and value else [None]
    return all(isinstance(b, dict) and b.keys() == {"type", "text"} and b["type"] == "text" for b in blocks)


class UserLoop:
    """Where the user's coroutines run. It lasts the whole run, as async clients expect."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def submit(self, pending: Callable[[], Awaitable[Any]]) -> Future[Any]:
        async def guarded() -> Any:
            try:
                return await pending()
            except BaseException as error:  # SystemExit would end the loop
                if (task := asyncio.current_task()) and task.cancelling():  # nobody is left to take an error
                    raise asyncio.CancelledError from None
                raise CodeFailed(summarize(error), error) from None

        return asyncio.run_coroutine_threadsafe(guarded(), self._loop)

    def run(self, pending: Callable[[], Awaitable[Any]]) -> Any:
        """Waits for its result, or raises its own error. An interruption cancels it."""
        running = self.submit(pending)
        try:
            while not wait([running], _POLL_SECONDS).done:  # only the main thread can be interrupted while it blocks
                pass
            return running.result()
        except CodeFailed as failure:
            raise failure.cause or failure from None
        finally:
            running.cancel()

    def close(self) -> None:
        async def finish() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                if not task.cancelling():  # a second cancellation would cut its clean-up short
                    task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(finish(), self._loop).result(_CLEAN_UP_SECONDS)
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(_POLL_SECONDS)
        if not self._thread.is_alive():
            self._loop.close()


class _Thread:
    """Unlike an executor's, it does not hold up the process's exit when a call hangs."""

    def __init__(self) -> None:
        self._calls: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._thread, _ = start_thread(self._work)

    def _work(self) -> None:
        for call, outcome in iter(self._calls.get, None):
            try:
                outcome.set_result(call())
            except BaseException as error:
                outcome.set_exception(CodeFailed(summarize(error), error))

    def submit(self, call: Callable[[], Any]) -> Future[Any]:
        outcome: Future[Any] = Future()
        outcome.set_running_or_notify_cancel()
        self._calls.put((call, outcome))
        return outcome

    def end(self, *, interrupt: bool = False) -> None:
        if interrupt:
            interrupt_thread(self._thread)
        self._calls.put(None)


class Caller:
    """Makes one episode's calls. Plain functions share a thread, since objects such as SQLite's are bound to theirs."""

    def __init__(self, loop: UserLoop, timeout: float) -> None:
        self._loop, self._timeout, self._deadline, self._pauses = loop, timeout, Deadline(), 0
        self._thread: _Thread | None = None

    async def __call__(self, function: Callable[..., Any], /, **arguments: Any) -> Any:
        call = partial(function, **arguments)
        if inspect.iscoroutinefunction(function):
            return await self._result(self._loop.submit(call))
        thread = self._thread = self._thread or _Thread()
        running = thread.submit(call)
        try:
            value = await self._result(running)
        finally:
            if not running.done():
                thread.end(interrupt=True)
                self._thread = None
        return await self._result(self._loop.submit(lambda: value)) if inspect.isawaitable(value) else value

    async def _result(self, running: Future[Any]) -> Any:
        outcome, self._deadline = asyncio.wrap_future(running), Deadline(self._timeout)
        try:
            while not (await asyncio.wait([outcome], timeout=min(self._timeout, _POLL_SECONDS)))[0]:
                if (not self._pauses or stop_is_requested()) and self._deadline.has_passed():
                    raise Stopping if stop_is_requested() else CodeFailed(f"no result within {self._timeout:g} s")
            return outcome.result()
        finally:
            outcome.cancel()

    @contextmanager
    def paused(self) -> Iterator[None]:
        """While an agent waits for the model. Its time then starts again, unless the call was refused: an agent that
        retries would never end."""
        self._pauses, is_refused = self._pauses + 1, False
        try:
            yield
        except Exception:
            is_refused = True
            raise
        finally:
            self._pauses -= 1
            if not is_refused:
                self._deadline = Deadline(self._timeout)

    def close(self) -> None:
        if self._thread:
            self._thread.end()
