"""The built-in rules: 1 for the gold answer in the `answer` column, else 0."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from burnish.errors import BurnishError
from burnish.rewards.base import Completion, Scorer, Verdict
from burnish.rewards.comparison import same_answer
from burnish.rewards.extraction import final_number
from burnish.rewards.gold import doubt_about, gold_number, gold_text, is_prose
from burnish.rewards.verifier import Verifier

_NO_GOLD = "there is no gold answer. Put it in the column 'answer', or set columns.answer=NAME"
_MANY_NUMBERS = 4


def default_rule(golds: Iterable[Any]) -> str | None:
    """The rule that suits these values of the column `answer`, or None if there is no gold answer.

    A few odd ones do not choose `boxed`, which would give 0 to every completion of prompts that ask for no box.
    """
    texts = [(gold, text) for gold in golds if (text := gold_text(gold))]
    if not texts:
        return None
    others = [(gold, text) for gold, text in texts if not gold_number(text)]
    only_for_boxed = sum(not doubt_about(gold, text) and not is_prose(text) for gold, text in others)
    numbers = len(texts) - len(others)
    tolerated = max(1, len(texts) // 10) if numbers >= _MANY_NUMBERS else 0
    return "number" if numbers and only_for_boxed <= tolerated else "boxed"


class Rule(Scorer):
    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        verdicts: list[Verdict] = []
        for completion in completions:
            verdicts.append(self._score(completion))
            if verdicts[-1].timed_out and self.stops_at_timeout:
                break
        untried = Verdict(error="it was not checked, as another completion ran out of time", timed_out=True)
        return verdicts + [untried] * (len(completions) - len(verdicts))

    def _score(self, completion: Completion) -> Verdict:
        gold = gold_text(completion.columns.get("answer"))
        if gold is None:
            return Verdict(error=_NO_GOLD)
        if reason := self.unreadable_gold(completion.columns):
            return Verdict(error=f"the row has {reason}: {gold!r:.60}")
        try:
            credit = self.judge(completion.opening + completion.text, gold)
        except TimeoutError:
            return Verdict(0.0, timed_out=True)
        return Verdict(float(credit or 0), no_answer=credit is None)

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        return _NO_GOLD if gold_text(columns.get("answer")) is None else None

    def unreadable_gold(self, columns: Mapping[str, Any]) -> str | None:
        text = gold_text(gold := columns.get("answer"))
        return None if text is None else doubt_about(gold, text) or self.cannot_use(text)

    def cannot_use(self, gold: str) -> str | None:
        """Why this rule cannot judge by a gold answer that another might."""
        raise NotImplementedError

    def judge(self, text: str, gold: str) -> float | None:
        """The credit, or None if the text gives no answer."""
        raise NotImplementedError


class NumberRule(Rule):
    def __init__(self, marker: str | None) -> None:
        self._marker = marker

    def cannot_use(self, gold: str) -> str | None:
        return None if gold_number(gold) else "a gold answer that is not one clear number"

    def judge(self, text: str, gold: str) -> bool | None:
        number, expected = final_number(text, self._marker), gold_number(gold)
        return None if number is None or expected is None else number.equals(expected)


class MathRule(Rule):
    def __init__(self, extract: Callable[[str], str | None], timeout: float, *, loose: bool = False) -> None:
        self._extract, self._verifier, self._loose = extract, Verifier(timeout), loose
        self._verify = lru_cache(4096)(self._verifier.equivalent)

    def cannot_use(self, gold: str) -> str | None:
        return "a gold solution with no box or #### around its answer" if is_prose(gold) else None

    def judge(self, text: str, gold: str) -> float | None:
        answer = self._extract(text)
        if answer is None:
            return None
        if (right := same_answer(gold, answer, self._equivalent)) or not self._loose:
            return right
        if re.sub(r"[\s{},]", "", answer) != re.sub(r"[\s{},]", "", gold):
            return 0
        return 1 if self._equivalent(answer, answer) else 0.5  # what cannot be parsed does not equal itself

    def _equivalent(self, gold: str, answer: str) -> bool:
        try:
            equivalent = self._verify(gold, answer)
        except RuntimeError as error:
            raise BurnishError(f"{error}. Install it with: pip install math-verify") from error
        if equivalent is None:
            raise TimeoutError
        return equivalent

    def close(self) -> None:
        self._verifier.close()
