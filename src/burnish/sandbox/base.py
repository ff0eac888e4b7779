"""What every kind of sandbox takes and returns."""

import threading
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from typing import Literal

from burnish.config.sandbox import Sandbox
from burnish.errors import BurnishError

Limit = Literal["time", "memory", "processes", "output"]
_POLL_SECONDS = 0.1


class SandboxError(BurnishError):
    """The sandbox failed, which says nothing about the program."""


class SandboxOutage(SandboxError):
    """Other programs would fail too."""


class Cancelled(SandboxError):
    def __init__(self, message: str = "the program was cancelled") -> None:
        super().__init__(message)


@dataclass(frozen=True)
class Outcome:
    stdout: str
    stderr: str
    exit_code: int | None  # None where a limit ended the program
    limit: Limit | None = None

    @property
    def last_error(self) -> str:
        return self.stderr.strip().rpartition("\n")[2] or "it gave no reason"


class Runner:
    """Runs each program afresh, so that none depends on an earlier one, or on the episode that it came from."""

    is_local = True  # so a cancelled run ends at once

    def __init__(self, settings: Sandbox, default_concurrency: int) -> None:
        self.settings, self.concurrency = settings, settings.concurrency or default_concurrency
        self._slots = threading.Semaphore(self.concurrency)

    def run(self, program: str, stdin: str = "", cancelled: threading.Event | None = None) -> Outcome:
        """Waits for a free slot, which does not count towards the program's time. Threads may call it at once."""
        cancelled = cancelled or threading.Event()
        while not cancelled.is_set():
            if self._slots.acquire(timeout=_POLL_SECONDS):
                try:
                    return self._run(program, stdin, cancelled)
                finally:
                    self._slots.release()
        raise Cancelled

    def _run(self, program: str, stdin: str, cancelled: threading.Event) -> Outcome:
        raise NotImplementedError

    def close(self) -> None:
        """Ends any connection."""


@cache
def script(name: str) -> str:
    """The text of a module of this package that runs inside the sandbox."""
    return files(__package__).joinpath(f"{name}.py").read_text(encoding="utf-8")
