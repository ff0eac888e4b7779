"""Finding the final answer in a text."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+"
# A dash after a word, a digit or a bracket subtracts or joins; anywhere else it is a sign.
_NUMBER = re.compile(rf"(?P<sign>(?<![\w)\]%-])-[$€£]?)?(?P<top>{_DIGITS})(?:/(?P<bottom>\d+)(?![\d.,]\d))?", re.ASCII)
_LATEX_FRACTION = re.compile(r"(-?)\\[dt]?frac\{(-?\d{1,99})\}\{(\d+)\}")
_LONGEST_NUMBER = 1000  # digits
_TAGS = ("<think>", "</think>", "<answer>", "</answer>")


def _plain(text: str) -> str:
    text = text.replace("\N{MINUS SIGN}", "-").replace("{,}", ",").replace("\\$", "$")
    return _LATEX_FRACTION.sub(lambda match: f" {int(match[2]) * (-1 if match[1] else 1)}/{match[3]} ", text)


def _value(match: re.Match[str]) -> Fraction | None:
    if len(match[0]) > _LONGEST_NUMBER or (bottom := int(match["bottom"] or 1)) == 0:
        return None
    return Fraction(match["top"].replace(",", "")) / bottom * (-1 if match["sign"] else 1)


def final_number(text: str, marker: str | None = None) -> Fraction | None:
    """The first number after the last `marker`. With no marker: after the last ####, or else the last number."""
    _, found, after = _plain(text).rpartition(marker or "####")
    if marker:
        match = _NUMBER.search(after) if found else None
    else:
        # "#### Step 2" is a Markdown heading, not GSM8K's marker.
        marked = _NUMBER.match(after.lstrip(" \t\n*$€£")) if found else None
        match = marked or next(reversed(list(_NUMBER.finditer(_plain(text)))), None)
    return _value(match) if match else None


def whole_number(text: str) -> Fraction | None:
    """The value, if the text is one number and nothing else."""
    match = _NUMBER.fullmatch(_plain(text).strip().strip("$").strip())
    return _value(match) if match else None


def last_box(text: str) -> str | None:
    """An unclosed last box does not fall back to an earlier one."""
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest) if found else ():
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip() or None
    return None


def tagged_answer(text: str) -> str | None:
    """The answer, if each tag occurs once, in order, and only white space follows."""
    places = [text.find(tag) for tag in _TAGS]
    if any(text.count(tag) != 1 for tag in _TAGS) or places != sorted(places) or not text.rstrip().endswith(_TAGS[3]):
        return None
    answer = text[places[2] + len(_TAGS[2]) : places[3]].strip()
    return last_box(answer) or answer or None


def gold_text(gold: Any) -> str | None:
    """The final answer of a number, a GSM8K solution, a solution with a box, or a bare answer."""
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if isinstance(gold, int | float | Decimal) and not isinstance(gold, bool):
        number = Decimal(str(gold))
        return format(number, "f") if number.is_finite() else None
    if not isinstance(gold, str):
        return None
    if re.fullmatch(r"\s*-?\d+(\.\d+)?[eE][-+]?\d{1,2}\s*", gold):  # as spreadsheets save large numbers
        return format(Decimal(gold.strip()), "f")
    return last_box(gold) or gold.rpartition("####")[2].strip() or None
