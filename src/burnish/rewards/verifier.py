"""Mathematical equivalence by math-verify, in a process of its own.

SymPy can run for ever, and math-verify's time limit is an alarm signal, which only the main thread gets. A process
can be ended from anywhere. This file is also that process's program, and imports nothing else of Burnish.
"""

import faulthandler
import json
import logging
import subprocess
import sys
import threading
from contextlib import suppress


class Verifier:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._lock = timeout, threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def equivalent(self, gold: str, answer: str) -> bool:
        """False also when it cannot be decided in time. Start-up and waiting for the lock do not count."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            reply = self._exchange(json.dumps([gold, answer]))
            if not reply:
                self.close()
            return reply == "true"

    def _start(self) -> None:
        self.close()
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__, str(self._timeout)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C lets the step finish, so it must not reach the verifier
        )
        if (reply := self._exchange("")) != "ready":
            self.close()
            raise RuntimeError(f"math-verify did not start: {reply or 'its process ended'}")

    def _exchange(self, line: str) -> str:
        assert self._process and self._process.stdin and self._process.stdout
        with suppress(BrokenPipeError):
            print(line, file=self._process.stdin, flush=True)
        return self._process.stdout.readline().strip()

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with suppress(BrokenPipeError), process:
                process.kill()


def _serve(timeout: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    try:
        from math_verify import parse, verify
    except ImportError as error:
        print(error, file=replies, flush=True)
        return

    def equivalent(*texts: str) -> bool:
        gold, answer = (parse(f"\\boxed{{{text}}}", parsing_timeout=None) for text in texts)
        return bool(verify(gold, answer, timeout_seconds=None))

    equivalent("\\frac{x}{2}", "0.5x")  # the parser's first use is slow
    sys.stdin.readline()
    print("ready", file=replies, flush=True)
    for line in sys.stdin:
        # This watchdog needs no interpreter lock, and works even after the parent has died.
        faulthandler.dump_traceback_later(timeout, exit=True)
        result = equivalent(*json.loads(line))
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(result), file=replies, flush=True)


if __name__ == "__main__":
    _serve(float(sys.argv[1]))
