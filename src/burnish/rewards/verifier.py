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
from dataclasses import replace
from typing import Any


class Verifier:
    def __init__(self, timeout: float) -> None:
        self._timeout, self._lock = timeout, threading.Lock()
        self._process: subprocess.Popen[str] | None = None

    def equivalent(self, gold: str, answer: str) -> bool | None:
        """None if it cannot be decided in time. Start-up and waiting for the lock do not count."""
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            reply = self._exchange(json.dumps([gold, answer]))
            if not reply:
                self.close()
                return None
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


def _relatively_close(first: Any, second: Any) -> bool:
    """To six digits if one has a decimal, else to 40. Variables take arbitrary values."""
    from sympy import Expr, Float, Rational

    if not all(isinstance(side, Expr) and not side.is_Matrix for side in (first, second)):
        return True
    variables = sorted(first.free_symbols | second.free_symbols, key=str)
    point = {variable: Rational(17 + 6 * index, 13) for index, variable in enumerate(variables)}
    tolerance = 2e-6 if first.has(Float) or second.has(Float) else 1e-40
    one, other = (side.doit().subs(point).evalf(50) for side in (first, second))
    try:
        return bool(one == other or abs(one - other) <= tolerance * abs(one))
    except TypeError:  # it has no numeric value
        return False


def _serve(timeout: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    try:
        from math_verify import LatexExtractionConfig, grader, parse, verify
    except ImportError as error:
        print(error, file=replies, flush=True)
        return

    # Its own tolerance is absolute, so that all small values are equal, also inside sets, equations and matrices.
    absolutely_close = grader.sympy_numeric_eq
    grader.sympy_numeric_eq = lambda a, b, *digits: absolutely_close(a, b, *digits) and _relatively_close(a, b)
    # By default it also drops whatever looks like a unit, and takes any part that parses if the whole does not.
    latex = LatexExtractionConfig(boxed_match_priority=0)
    latex = replace(latex, normalization_config=replace(latex.normalization_config, units=False))

    def equivalent(*texts: str) -> bool:
        gold, answer = (
            parse(f"\\boxed{{{text}}}", [latex], extraction_mode="first_match", parsing_timeout=None) for text in texts
        )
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
