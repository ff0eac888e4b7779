"""Whether an answer equals the gold one.

math-verify reads everything as algebra, where "silent" equals "listen" and 3:10 equals 9:30, and it discards units. So
numbers, units, words, times and dates are compared here, and it is asked only about what is left.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

from burnish.rewards.notation import plain_characters, without_text_commands
from burnish.rewards.numbers import Number, whole_number
from burnish.rewards.units import UNIT, standard_unit, units_agree

_MOST_EXTRA_CHARACTERS = 1000  # beyond the gold answer's. Parsing costs more than a formula's length
_NO_ALGEBRA = re.compile(
    r"""(?<![\d:])\d\d?:[0-5]\d(?!\d)  # a time
    | ^\d+/\d+/\d+$ | ^\d+(?:-\d+)+$  # a date, a range or a score
    | ^[A-Z]{2,}$  # an order or a choice of letters
    | (?<![\^_\w])\d+[ ]+\d  # a row of numbers""",
    re.VERBOSE,
)
_TRAILING_UNIT = re.compile(
    rf"(?:\\(?:text|mathrm|mbox)\s*\{{[^{{}}]*\}}(?:\^\{{?\d\}}?)?|(?<= )(?=[a-z]{{2}}){UNIT}|[\u4e00-\u9fff]{{1,6}})\Z"
)
_WORD = re.compile(r"\\(?:begin|end)\{\w+\}|\\[a-z]+|([a-z]{3,}|\bno\b|[^\W\d_a-z\u0370-\u03ff]+)", re.IGNORECASE)
_MATHEMATICS = re.compile(r"[abcdxyz]+|[^aeiou]+|and|sqrt|(?:arc)?(?:sin|cos|tan|cot|sec)h?x?|logx?|exp|inf(?:inity)?")


@dataclass(frozen=True)
class _Reading:
    formula: str  # LaTeX, without the unit
    unit: str = ""
    number: Number | None = None


def same_answer(gold: str, answer: str, equivalent: Callable[[str, str], bool]) -> bool:
    """`equivalent` compares two formulas."""
    gold, answer = plain_characters(gold), plain_characters(answer)
    if len(answer) > len(gold) + _MOST_EXTRA_CHARACTERS:
        return False
    expected, given = _read(gold), _read(answer)
    if expected.number and given.number:
        return given.number.equals(expected.number)
    if _as_text(gold) == _as_text(answer):
        return True
    if not units_agree(expected.unit, given.unit) or _words(expected.formula) != _words(given.formula):
        return False
    if _NO_ALGEBRA.search(expected.formula) or _NO_ALGEBRA.search(given.formula):
        return _as_text(expected.formula) == _as_text(given.formula)
    return equivalent(expected.formula, given.formula)


def _read(text: str) -> _Reading:
    has_variable = re.search(r"\d[a-zA-Z](?![a-zA-Z\d+-])", text)  # 2m may be a product, where 2 m is a length
    if not has_variable and (number := whole_number(text)):
        return _Reading(_latex(number), number.unit, number)
    if in_base := re.fullmatch(r"(\d+)_\{?(\d+)\}?", text):
        return _Reading(in_base[1], f"base {in_base[2]}")
    text = re.sub(r"(?<=\d)\\[,; ](?=\d{3}(?!\d))", "", text)
    if (tail := _TRAILING_UNIT.search(text)) and (formula := re.sub(r"(?:\\[,; ]|[ ~])+\Z", "", text[: tail.start()])):
        one = whole_number(f"1 {tail[0]}")
        if one and formula[-1] not in "=,+-":
            return _Reading(formula if one.value == 1 else rf"({formula}) \cdot {one.value}", standard_unit(one.unit))
    return _Reading(text)


def _latex(number: Number) -> str:
    value = number.value
    if number.last_place or value.denominator == 1:
        text = format(Decimal(value.numerator) / value.denominator, "f") if number.last_place else str(value)
    else:
        text = rf"\frac{{{value.numerator}}}{{{value.denominator}}}"
    return text + r"\%" * (number.unit == "%")


def _as_text(text: str) -> str:
    """Spaces count only between digits, and case only in a single letter, which may be a variable."""
    text = re.sub(r"\\[,; !]|[$~]", " ", without_text_commands(text)).strip().rstrip(".。")
    text = re.sub(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}", lambda word: word[0].lower(), text)
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", text)


def _words(formula: str) -> list[str]:
    words = [word.lower() for word in _WORD.findall(without_text_commands(formula)) if word]
    return sorted(word for word in words if not (word.isascii() and _MATHEMATICS.fullmatch(word)))
