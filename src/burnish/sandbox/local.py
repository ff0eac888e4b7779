"""Running a program on this machine, under bubblewrap or, if the user says so, without."""

import marshal
import os
import secrets
import selectors
import site
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, suppress
from typing import IO, Any

import psutil

from burnish.config.sandbox import Sandbox
from burnish.data.workers import usable_cores
from burnish.errors import summarize
from burnish.sandbox import bubblewrap
from burnish.sandbox.base import Cancelled, Limit, Outcome, Runner, SandboxError, script

_START_SECONDS, _END_SECONDS, _POLL_SECONDS = 60.0, 5.0, 0.1
_OPEN_FILES = 256
_SUPERVISOR_THREADS = 2
_UNUSED_USERS = range(2**30, 2**31)
_ENVIRONMENT = {
    **{"PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "PYTHONUTF8": "1", "PYTHONHASHSEED": "0"},
    # A pool of threads or of arenas for each core would use up the limits.
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
}


class LocalRunner(Runner):
    def __init__(self, settings: Sandbox) -> None:
        super().__init__(settings, usable_cores())
        self._is_isolated = settings.isolation == "bubblewrap"
        self._packages = [*site.getsitepackages(), *([site.getusersitepackages()] if site.ENABLE_USER_SITE else [])]

    def _run(self, program: str, stdin: str, cancelled: threading.Event) -> Outcome:
        try:
            with ExitStack() as stack:
                process, link = self._start(program, stack)
                return _Watch(process, link, self.settings).outcome(stdin.encode(errors="replace"), cancelled)
        except OSError as error:
            raise SandboxError(f"the sandbox failed: {summarize(error)}") from error

    def _start(self, program: str, stack: ExitStack) -> tuple["subprocess.Popen[bytes]", socket.socket]:
        """Closing `stack` ends the program and all that it started."""
        link, inner_link = (stack.enter_context(end) for end in socket.socketpair())
        descriptors = [_file_with(marshal.dumps(self._job(program)), stack), inner_link.fileno()]
        command = [bubblewrap.PYTHON, "-SsPB", "-c", script("supervisor"), *map(str, descriptors)]
        if self._is_isolated:
            descriptors.append(_file_with(bubblewrap.system_call_filter(), stack))
            command, home = [*bubblewrap.command(self.settings, self._packages, descriptors[-1]), *command], "/tmp"
        else:
            home = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            cwd=home,
            env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
            pass_fds=descriptors,
            start_new_session=True,  # Ctrl-C lets the step finish
        )
        stack.enter_context(process)
        stack.callback(_end, process, link)
        inner_link.close()
        return process, link

    def _job(self, program: str) -> dict[str, Any]:
        settings = self.settings
        limits = {"RLIMIT_FSIZE": settings.disk_mb * 2**20, "RLIMIT_NOFILE": _OPEN_FILES, "RLIMIT_CORE": 0}
        if sys.platform == "linux":
            limits["RLIMIT_AS"] = settings.memory_mb * 2**20
        # Processes are counted by user, or by namespace. So under root each program gets a user of its own.
        user = secrets.choice(_UNUSED_USERS) if self._is_isolated and bubblewrap.is_system_root() else None
        if self._is_isolated:
            limits["RLIMIT_NPROC"] = settings.processes + (0 if user else _SUPERVISOR_THREADS)
        return {"program": program, "packages": self._packages, "limits": limits, "user": user}


class _Watch:
    """Feeds a running program, reads what it prints, and keeps the limits that span its processes."""

    def __init__(self, process: "subprocess.Popen[bytes]", link: socket.socket, settings: Sandbox) -> None:
        self._process, self._link, self._settings = process, link, settings
        self._printed: dict[Any, bytearray] = {process.stdout: bytearray(), process.stderr: bytearray()}
        self._started: float | None = None

    def outcome(self, stdin: bytes, cancelled: threading.Event) -> Outcome:
        limit = self._wait(memoryview(stdin), cancelled)
        most = self._settings.output_kb * 2**10
        stdout, stderr = (printed[:most].decode(errors="replace") for printed in self._printed.values())
        if self._started is None:
            raise SandboxError(f"the sandbox did not start: {Outcome(stdout, stderr, None).last_error}")
        code = None if limit else self._process.wait()
        if code is not None and code < 0:  # the supervisor reports a program's own signal as 128 and more
            raise SandboxError(f"the sandbox was ended by signal {-code}")
        return Outcome(stdout, stderr, code, limit)

    def _wait(self, unsent: memoryview, cancelled: threading.Event) -> Limit | None:
        stdin, created = self._process.stdin, time.monotonic()
        next_count = created + _POLL_SECONDS
        assert stdin
        os.set_blocking(stdin.fileno(), False)
        with selectors.PollSelector() as selector:
            selector.register(stdin, selectors.EVENT_WRITE)
            for stream in (self._link, *self._printed):
                selector.register(stream, selectors.EVENT_READ)
            while selector.get_map():
                has_ended = self._process.poll() is not None
                ready = selector.select(_POLL_SECONDS)
                for key, _ in ready:
                    if key.fileobj is stdin:
                        unsent = _send(stdin, unsent)
                        if not unsent:
                            selector.unregister(stdin)
                            stdin.close()
                    elif not self._read(key):
                        selector.unregister(key.fileobj)
                now = time.monotonic()
                if cancelled.is_set():
                    raise Cancelled
                if sum(map(len, self._printed.values())) > self._settings.output_kb * 2**10:
                    return "output"
                deadline = self._started + self._settings.timeout if self._started else created + _START_SECONDS
                if now > deadline and self._process.poll() is None:
                    return "time"
                if now > next_count:
                    next_count = now + _POLL_SECONDS
                    if limit := self._exceeded():
                        return limit
                if has_ended and not ready:  # a stray process may still hold a pipe
                    break
        return None

    def _read(self, key: selectors.SelectorKey) -> bool:
        """False at the stream's end."""
        data = os.read(key.fd, 2**16)
        if key.fileobj is not self._link:
            self._printed[key.fileobj].extend(data)
        elif data:
            self._started = time.monotonic()
        return bool(data)

    def _exceeded(self) -> Limit | None:
        memory = threads = 0
        descendants = _descendants(self._process)
        for process in descendants[1:] if self._settings.isolation == "bubblewrap" else descendants:
            with suppress(psutil.Error):
                memory, threads = memory + process.memory_info().rss, threads + process.num_threads()
        if memory > self._settings.memory_mb * 2**20:
            return "memory"
        return "processes" if threads > self._settings.processes else None


def _descendants(process: "subprocess.Popen[bytes]") -> list[psutil.Process]:
    """Parents come before their children."""
    try:
        return psutil.Process(process.pid).children(recursive=True) if process.returncode is None else []
    except psutil.Error:
        return []


def _send(stdin: IO[bytes], unsent: memoryview) -> memoryview:
    try:
        return unsent[os.write(stdin.fileno(), unsent) :]
    except BrokenPipeError:
        return unsent[:0]


def _file_with(content: bytes, stack: ExitStack) -> int:
    file = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file.fileno()


def _end(process: "subprocess.Popen[bytes]", link: socket.socket) -> None:
    link.close()  # the supervisor then ends every process, and exits last
    try:
        process.wait(_END_SECONDS)
    except subprocess.TimeoutExpired:
        for descendant in _descendants(process):
            with suppress(psutil.Error):
                descendant.kill()
        process.kill()
