"""The reward `code`: 1 if the reply's program passes all of the row's tests, else 0."""

import ast
import json
import re
import secrets
import textwrap
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any
from warnings import catch_warnings

from burnish.config.sandbox import Sandbox
from burnish.rewards.base import Completion, Scorer, Verdict
from burnish.rewards.code_tests import BadTests, Tests, read_tests
from burnish.rewards.extraction import after_reasoning
from burnish.rewards.threads import map_on_threads
from burnish.sandbox.base import Outcome, Runner, SandboxError, SandboxOutage, script
from burnish.sandbox.runners import open_runner

_FENCE = re.compile(r"(?:^[ \t]*```+|```+(?=py))([\w+#-]*)[ \t\r]*$", re.MULTILINE | re.IGNORECASE)


def program_in(reply: str) -> str | None:
    """The last Python block after any reasoning, else the last block with no language, else a reply that is Python."""
    reply = after_reasoning(reply)
    fences = list(_FENCE.finditer(reply))
    blocks = {
        "python" if opening[1].lower() in ("py", "python3") else opening[1].lower(): reply[opening.end() : end.start()]
        for opening, end in zip(fences[::2], fences[1::2], strict=False)
    }
    if block := blocks.get("python") or blocks.get(""):
        return textwrap.dedent(block) if block.strip() else None
    try:
        with catch_warnings(action="ignore"):
            return reply.strip() if ast.parse(reply.strip()).body else None
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


class CodeScorer(Scorer):
    def __init__(self, settings: Sandbox) -> None:
        self._runner = open_runner(settings, "The reward code", _try_a_right_program)
        self._importable: set[str] = set()

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        try:
            tests = read_tests(columns)
        except BadTests as error:
            return str(error)
        most = self._runner.settings.output_kb
        if any(len(expected.encode(errors="replace")) > most * 2**10 for _, expected in tests.cases):
            return f"an expected output is over sandbox.output_kb ({most}). Raise that"
        for name in {name for assertions in tests.assertions for name in assertions.imports} - self._importable:
            if self._runner.run(f"import {name}").exit_code != 0:
                return f"the tests import {name}, which the sandbox lacks. Install it, or remove the import"
            self._importable.add(name)
        return None

    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        cancelled, outages = threading.Event(), list[str]()

        def verdict(task: Verdict | tuple[str, Tests]) -> Verdict:
            try:
                return task if isinstance(task, Verdict) else _verdict(self._runner, *task, cancelled)
            except SandboxError as error:
                if isinstance(error, SandboxOutage):  # the rest of the batch fails untried
                    outages.append(str(error))
                    cancelled.set()
                return Verdict(error=outages[0] if outages else str(error))

        try:
            return map_on_threads(verdict, list(_tasks(completions)), self._runner.concurrency)
        finally:
            cancelled.set()

    def close(self) -> None:
        self._runner.close()


def _tasks(completions: Sequence[Completion]) -> Iterator[Verdict | tuple[str, Tests]]:
    """For each completion, the program and its tests, or the verdict where nothing need run."""
    tests: dict[int, Tests] = {}  # a group shares its row
    for completion in completions:
        try:
            if (row := id(completion.columns)) not in tests:
                tests[row] = read_tests(completion.columns)
        except BadTests as error:
            yield Verdict(error=str(error))
            continue
        program = program_in(completion.opening + completion.text)
        yield Verdict(0.0, no_answer=True) if program is None else (program, tests[row])


def _verdict(runner: Runner, program: str, tests: Tests, cancelled: threading.Event) -> Verdict:
    for outcome, passed in _trials(runner, program, tests, cancelled):
        if outcome.exit_code != 0 or not passed:
            return Verdict(0.0, timed_out=outcome.limit == "time")
    return Verdict(1.0)


def _trials(runner: Runner, program: str, tests: Tests, cancelled: threading.Event) -> Iterator[tuple[Outcome, bool]]:
    for assertions in tests.assertions:
        password = secrets.token_hex(16)
        job = json.dumps(asdict(assertions) | {"password": password})
        outcome = runner.run(f"{script('checker')}\ncheck({program!r})\n", job, cancelled)
        may_have_lost_output = outcome.limit and not runner.is_local
        if f"{password} begun" not in outcome.stdout and not may_have_lost_output:
            reason = f"they reached the limit on {outcome.limit}" if outcome.limit else outcome.last_error
            raise SandboxError(f"the tests did not start: {reason}")
        yield outcome, f"{password} passed" in outcome.stdout
    for given, expected in tests.cases:  # what is expected never enters the sandbox
        outcome = runner.run(program, given and given.removesuffix("\n") + "\n", cancelled)
        yield outcome, _lines(outcome.stdout) == _lines(expected)


def _try_a_right_program(runner: Runner) -> None:
    """Where it fails, the fault must not pass for a run of zeros."""
    tests = read_tests({"tests": "assert one() == 1"})
    if _verdict(runner, "def one(): return 1", tests, threading.Event()).value != 1:
        raise SandboxError("a right program failed its test")


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
