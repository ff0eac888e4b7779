"""The built-in rules: 1 for the gold answer in the `answer` column, else 0."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from typing import Any

from burnish.errors import BurnishError
from burnish.rewards.base import Answer, Scorer, Verdict
from burnish.rewards.extraction import final_number, gold_text, whole_number
from burnish.rewards.verifier import Verifier

_NO_GOLD = "there is no gold answer. Put it in the column 'answer', or set columns.answer=NAME"
# Such as 2,5 or 1 250, whose last number is not what was meant, and a spreadsheet's #DIV/0!
_NUMBER_LIKE = re.compile(r"[-\d\s.,'$]+|#[A-Z].*")


def default_rule(golds: Iterable[Any]) -> str | None:
    """The rule that suits these values of the column `answer`, or None if there is no gold answer."""
    texts = [text for gold in golds if (text := gold_text(gold))]
    if not texts:
        return None
    return "number" if all(whole_number(text) is not None for text in texts) else "boxed"


class Rule(Scorer):
    def score(self, answers: Sequence[Answer]) -> list[Verdict]:
        return [self._score(answer) for answer in answers]

    def _score(self, answer: Answer) -> Verdict:
        if objection := self.objection(answer.columns):
            return Verdict(error=objection)
        right = self.judge(answer.opening + answer.text, str(gold_text(answer.columns["answer"])))
        return Verdict(float(right or 0), no_answer=right is None)

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        return _NO_GOLD if gold_text(columns.get("answer")) is None else None

    def judge(self, text: str, gold: str) -> float | None:
        """The credit, or None if the text gives no answer."""
        raise NotImplementedError


class NumberRule(Rule):
    def __init__(self, marker: str | None) -> None:
        self._marker = marker

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        gold = gold_text(columns.get("answer"))
        if gold is not None and final_number(gold) is None:
            return f"the gold answer {gold!r:.60} holds no number. Correct it, or use the reward boxed"
        if gold is not None and _NUMBER_LIKE.fullmatch(gold) and whole_number(gold.rstrip(".")) is None:
            return f"the gold answer {gold!r:.60} is not one clear number. Write it as in 1250.5"
        return super().objection(columns)

    def judge(self, text: str, gold: str) -> bool | None:
        number, expected = final_number(text, self._marker), final_number(gold)
        return None if number is None or expected is None else _same_number(number, expected)


class MathRule(Rule):
    def __init__(self, extract: Callable[[str], str | None], timeout: float, *, loose: bool = False) -> None:
        self._extract, self._verifier, self._loose = extract, Verifier(timeout), loose
        self._equivalent = lru_cache(4096)(self._verifier.equivalent)

    def judge(self, text: str, gold: str) -> float | None:
        answer = self._extract(text)
        if answer is None:
            return None
        if (right := self._is_right(answer, gold)) or not self._loose:
            return right
        if re.sub(r"[\s{},]", "", answer) != re.sub(r"[\s{},]", "", gold):
            return 0
        return 1 if self._equivalent(answer, answer) else 0.5  # what cannot be parsed does not equal itself

    def _is_right(self, answer: str, gold: str) -> bool:
        number, expected = whole_number(answer), whole_number(gold)
        if number is not None and expected is not None:
            return _same_number(number, expected)
        try:
            return answer == gold or self._equivalent(gold, answer)
        except RuntimeError as error:
            raise BurnishError(f"{error}. Install it with: pip install math-verify") from error

    def close(self) -> None:
        self._verifier.close()


def _same_number(first: Fraction, second: Fraction) -> bool:
    """Exact, except that 0.333333 passes for a third: six significant digits of what no integer can be."""
    fractional = first.denominator > 1 and second.denominator > 1
    return first == second or (fractional and abs(first - second) <= min(abs(second), Fraction(1, 2)) / 500_000)
