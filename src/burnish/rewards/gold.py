"""Reading a gold answer whole, or saying why that cannot be done."""

import re
from decimal import Decimal
from fractions import Fraction
from typing import Any

from burnish.data.cells import CommaCell
from burnish.rewards.extraction import BOX, box_content
from burnish.rewards.notation import plain_characters
from burnish.rewards.numbers import MONTH, Number, whole_number

_MOST_WORDS = 20  # of a bare answer
_LABEL = re.compile(
    r"(?i)(?:a ?:|(?:.*\b)?answer(?: is ?:?| ?:)|(?:.*答案|答) ?(?:[是为]:?|:)|[a-z] ?=(?!.*=))\s*(?P<answer>.+)"
)
# Spreadsheets save semicolons where the comma is decimal, but programs that write decimal points save them too.
_EITHER_MARK = re.compile(r"[^\d.,]*[1-9]\d{0,2}[.,]\d{3}\D*")
_DOUBTS = {
    "a gold answer that a spreadsheet turned into a date": re.compile(rf"(?i)\d\d?-{MONTH}(?:-\d+)?|{MONTH}-\d\d"),
    "a spreadsheet's error as the gold answer": re.compile(r"#(?:[A-Z/0]+[!?]|N/A)|#+"),
    "a gold answer in parentheses, which may mean a negative number": re.compile(
        r"[$€£]?\(\d+(?:\.\d+)?\)|[$€£]\([\d,.]+\)|\([$€£][\d,.]+\)"
    ),
}


def with_decimal_point(gold: Any) -> Any:
    """In a table with semicolons, 2,5 is 2.5 and 1.200,5 is 1200.5. Any other value is returned as it is."""
    if not isinstance(gold, CommaCell) or _EITHER_MARK.fullmatch(gold):
        return gold
    number = re.fullmatch(r"([^\d.,(\[{]*)([1-9]\d{0,2}(?:[.\s]\d{3})+|\d+)(?:,(\d+))?([eE][-+]?\d+|\D*)", gold)
    if not number:
        return str(gold)
    before, whole, decimals, after = number.groups()
    return before + re.sub(r"\D", "", whole) + (f".{decimals}" if decimals else "") + after


def gold_text(gold: Any) -> str | None:
    """The final answer of a number, a GSM8K solution, a solution with a box, or a bare answer."""
    if isinstance(gold, list) and len(gold) == 1:
        gold = gold[0]
    if isinstance(gold, int | float | Decimal) and not isinstance(gold, bool):
        number = Decimal(str(gold))
        return format(number, "f") if number.is_finite() else None
    if not isinstance(gold, str):
        return str(gold) if isinstance(gold, bool) or (gold and isinstance(gold, list | dict)) else None
    *before, rest = BOX.split(gold := with_decimal_point(gold))
    return (before and box_content(rest)) or gold.rpartition("####")[2].strip() or gold.strip() or None


def gold_number(text: str) -> Number | None:
    """Takes a `gold_text`. A solution counts if its last line is labelled as the answer: "A: 18"."""
    if re.fullmatch(r"-?[0-9]{1,99}", text):  # nearly all are, and every row is read at every start
        return Number(Fraction(int(text)))
    labelled = _LABEL.fullmatch(plain_characters(text).rpartition("\n")[2].strip())
    if labelled and "\n" in text and "=" in labelled[0]:  # perhaps the last of several values
        return None
    return whole_number(labelled["answer"] if labelled else text)


def doubt_about(gold: Any, text: str) -> str | None:
    """Why no rule can use this gold answer, whose `gold_text` is `text`."""
    if isinstance(gold, CommaCell) and _EITHER_MARK.fullmatch(gold):
        return "a gold answer like 1.200, which beside semicolons or decimal commas may mean 1200 or 1.2"
    if isinstance(gold, dict) or (isinstance(gold, list) and len(gold) > 1):
        return "a list or an object in place of one gold answer"
    boxes = BOX.split(gold)[1:] if isinstance(gold, str) else []
    if len(set(map(box_content, boxes))) > 1:
        return "a gold solution with several different boxes"
    return next((reason for reason, pattern in _DOUBTS.items() if pattern.fullmatch(plain_characters(text))), None)


def is_prose(text: str) -> bool:
    words = re.findall(r"(?<![\\a-zA-Z])[a-zA-Z]{2,}|[\u4e00-\u9fff]{2}", text)
    return len(words) > _MOST_WORDS or bool(re.search(r"(?:[a-z]{4}|\d)\.\s+[A-Z][a-z]+ \w|。\s*\S", text))
