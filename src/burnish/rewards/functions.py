"""Users' reward functions, with TRL's signature."""

import asyncio
import copy
import inspect
import math
import traceback
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import Any

from burnish.config.functions import function_name
from burnish.errors import InputError, summarize
from burnish.observe.terminal import note
from burnish.rewards.base import Answer, Scorer, Verdict
from burnish.rewards.time_limit import OutOfTime, call_in_thread, call_within

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
_MOST_HUNG_PROMPTS = 3  # then the rest of the batch fails untried


class FunctionScorer(Scorer):
    def __init__(self, function: Callable[..., Any], timeout: float) -> None:
        self._function, self._timeout, self.name = function, timeout, function_name(function)
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self._takes_all = any(p.kind == p.VAR_KEYWORD for p in parameters)
        self._names = {p.name for p in named}
        self.required = [p.name for p in named if p.default is p.empty and p.name not in _ALWAYS_GIVEN]
        self.columns: set[str] = set()  # of the whole dataset, so that every batch has the same arguments
        self._loop: asyncio.AbstractEventLoop | None = None

    def expect_columns(self, names: Iterable[str]) -> None:
        self.columns.update(names)

    def score(self, answers: Sequence[Answer]) -> list[Verdict]:
        """One call for the batch. If that fails, one call per answer finds those that caused it."""
        verdicts = self._attempt(answers)
        if isinstance(verdicts, list):
            return verdicts
        if len(answers) == 1:
            return [self._failure(verdicts)]
        singles = []
        hung: list[Any] = []  # prompts in a row on which the function ran out of time
        for answer in answers:
            single = self._attempt([answer]) if len(hung) < _MOST_HUNG_PROMPTS else OutOfTime()
            if not isinstance(single, OutOfTime):
                hung.clear()
            elif answer.prompt not in hung:
                hung.append(answer.prompt)
            singles.append(single[0] if isinstance(single, list) else self._failure(single))
        if not any(verdict.error for verdict in singles):
            note(f"Warning: {self.name} scored each sample alone, as the batch failed: {self._failure(verdicts).error}")
        return singles

    def _attempt(self, answers: Sequence[Answer]) -> list[Verdict] | BaseException:
        arguments = self._arguments(answers)
        try:
            values = call_within(self._timeout, lambda: self._function(**arguments))
            if inspect.isawaitable(values):
                values = self._await(values)
        except (Exception, OutOfTime, SystemExit) as error:
            return error
        values = values.tolist() if hasattr(values, "tolist") else values
        if not isinstance(values, list | tuple) or len(values) != len(answers):
            found = f"{len(values)} scores" if isinstance(values, list | tuple) else type(values).__name__
            raise InputError(
                f"The reward {self.name} returned {found} for {len(answers)} completions. "
                "Return a list with one number or None for each."
            )
        return [_verdict(value) for value in values]

    def _arguments(self, answers: Sequence[Answer]) -> dict[str, Any]:
        names = self.columns.union(*(answer.columns for answer in answers))
        arguments = {name: [answer.columns.get(name) for answer in answers] for name in sorted(names)}
        arguments["prompts"] = [answer.prompt for answer in answers]
        arguments["completions"] = [
            answer.text if isinstance(answer.prompt, str) else [{"role": "assistant", "content": answer.text}]
            for answer in answers
        ]
        arguments["completion_ids"] = [list(answer.ids) for answer in answers]
        # Copies, so that a function that edits its arguments cannot change the training data.
        return {
            name: values if name == "completion_ids" else [copy.deepcopy(value) for value in values]
            for name, values in arguments.items()
            if self._takes_all or name in self._names
        }

    def _await(self, pending: Awaitable[Any]) -> Any:
        """One loop for the whole run, as async clients expect. A thread, since a notebook runs a loop already."""
        loop = self._loop = self._loop or asyncio.new_event_loop()
        try:
            return call_in_thread(self._timeout, lambda: loop.run_until_complete(pending))
        except OutOfTime:
            self._loop = None
            if loop.is_running():
                loop.call_soon_threadsafe(lambda: [task.cancel() for task in asyncio.all_tasks(loop)])
            raise

    def _failure(self, error: BaseException) -> Verdict:
        if isinstance(error, OutOfTime):
            return Verdict(error=f"no result within its timeout of {self._timeout:g} s")
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return Verdict(error=f"{summarize(error)} ({frame.filename}, line {frame.lineno})")

    def close(self) -> None:
        if self._loop and not self._loop.is_running():
            self._loop.close()
        self._loop = None


def _verdict(value: Any) -> Verdict:
    if value is None:
        return Verdict()
    try:
        number = math.nan if isinstance(value, str | bytes) else float(value)
    except (TypeError, ValueError, OverflowError):
        number = math.nan
    return (
        Verdict(number) if math.isfinite(number) else Verdict(error=f"it returned {value!r:.60}, not a finite number")
    )
