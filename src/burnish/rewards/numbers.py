"""The reader of numbers. It takes a number whole or not at all.

`_NUMBER` is the grammar of what has a value. `_BOUND_BEFORE` and `_BOUND_AFTER` say when the text beside a match makes
it part of something larger, such as a time, a date or a formula. All three work on `notation.plain` text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction

from burnish.rewards.notation import plain
from burnish.rewards.units import UNIT, standard_unit, units_agree

_LONGEST = 1000  # digits, as written or as a power would have them
_CONTEXT = 48  # characters on each side that can bind a number
_ROUNDED_DIGITS = 6  # a decimal with this many significant digits may stand for a longer one

_NUMERALS = {numeral: value for value, numeral in enumerate("零一二三四五六七八九")} | {"两": 2}
_SCALES = {"十": 10, "百": 100, "千": 1000, "万": 10**4, "亿": 10**8, "dozen": 12, "hundred": 100, "thousand": 1000}
_SCALES |= {"lakh": 10**5, "million": 10**6, "crore": 10**7, "billion": 10**9, "trillion": 10**12}
_PER = {"%": 100, "‰": 1000}

_NUMERAL = f"[{''.join(_NUMERALS)}]"
# 千克 is a kilogram, and 百分点 a percentage point.
_SCALE = rf"(?!千[克米瓦卡焦帕]|百分[点比率])(?:{'|'.join(name + 's?(?![a-z])' * name.isascii() for name in _SCALES)})"
_INTEGER = r"[1-9]\d{0,2}(?:(?:,\d{3})+(?!\d)|(?: \d{3})+(?![\d/]))|\d++"
_DECIMAL = rf"(?:(?:{_INTEGER})(?:\.\d++)?|(?<![a-z\d.])\.\d++)"
_FIGURE = rf"(?:{_DECIMAL}|{_NUMERAL}(?:点{_NUMERAL}++(?![十百刻分]))?)"
_AMOUNT = rf"(?>(?:{_FIGURE}|十)(?: ?{_SCALE}|(?<=[十百千万亿零]){_FIGURE}|(?<=[十百千万亿]) \d+ ?(?={_SCALE}))*)"
_SIGN = r"(?<![a-z\d)\]}%-])[-+]|\b(?:negative|minus) |负的? ?|零下 ?"
_FORMS = (
    rf"(?:(?P<whole>{_AMOUNT})(?: and | |又))?"  # a mixed number or a fraction
    rf"(?:(?P<top>{_DECIMAL}) ?/ ?(?P<bottom>-?{_DECIMAL})|(?P<parts>{_AMOUNT}|[百千万])分之(?P<taken>{_AMOUNT}))",
    rf"(?P<factor>{_DECIMAL})(?:e| ?[*x] ?10\^)(?P<tens>[-+]?\d++)",
    rf"(?P<base>{_DECIMAL})\^(?P<exponent>[-+]?\d++)",
    rf"(?P<amount>{_AMOUNT})",
)
_START = rf"(?=[-+\d.负十百千万]|{_NUMERAL}|negative|minus)"  # lets the search pass quickly over prose
_NUMBER = re.compile(
    rf"{_START}(?P<sign>{_SIGN})?(?P<body>{'|'.join(_FORMS)})(?:(?<=\d)(?:st|nd|rd|th)\b| ?(?P<unit>{UNIT}))?",
    re.IGNORECASE | re.ASCII,
)

MONTH = (
    r"(?:Jan(?:uary)?|Feb(?:ruary)?|Mar(?:ch)?|Apr(?:il)?|(?-i:May)|June?|July?|Aug(?:ust)?|Sep(?:t|tember)?"
    r"|Oct(?:ober)?|Nov(?:ember)?|Dec(?:ember)?)\b"
)
_OPERAND = rf"(?:[\d)\]}}π%]|(?<![a-z'])[a-z]|\\[a-z]+|{_NUMERAL}|{_SCALE}|\d ?(?:[a-z]+|[\u4e00-\u9fff]{{1,2}}))"
_OPERATION = (
    "(?:plus|minus|times|over|x|point|mod|out of|(?:divided|multiplied) by|to the(?: power(?: of)?)?"
    "|or|and|to|per|in|r|remainder)"
)
_JOINT = rf"(?:[.,:'点比又到至或和余加减乘除以]*| : | | {_OPERATION} )"  # 3:30, 2,5, 1 2, 5 or 7
_BOUND_BEFORE = re.compile(
    "(?:"
    + "|".join(
        (
            rf"(?:\d|{_NUMERAL}|{_SCALE}){_JOINT}",
            rf"\d ?{UNIT}(?: and)? ?",  # 2 hours 30 minutes
            r"[(\[{] ?-?[\d./]+(?:, ?-?[\d./]+)*, ?",  # a point or an interval
            r"\d, \d+, (?:and |or )?|(?:\d|(?<![a-z<])[a-z])[<>] ?",  # 3, 4, 5 and x>5
            r"(?:[\^_/√∛±÷≤≥≠]|[<>]=| [<>]|\\[a-z]+|根号|分之) ?[({\[]?|[}\]]\{",
            rf"{_OPERAND} ?[-+*] ?\(?|\d[(x]|[a-z][-*(]|\S [-+*] ",
            r"-\(|\|-|正负",
            r"\b(?:sqrt|log|ln|exp|sin|cos|tan|root of|half of) ?\(?",
            rf"\b{MONTH}\.?[ -](?:\d+(?:st|nd|rd|th)?, )?",
        )
    )
    + r")(?:[-+]|minus |负)?\Z",
    re.IGNORECASE | re.ASCII,
)
_BOUND_AFTER = re.compile(
    "|".join(
        (
            rf"{_JOINT}(?:\d|{_NUMERAL})",
            r"[a-z(]|[)}]* ?(?:[\^√π±÷_]|\.?\\(?!end|checkmark)[a-z])|\}\{",
            r"(?: [a-z]+|[\u4e00-\u9fff]{1,2})? ?[-+*] ?\d",  # 16 eggs - 3 eggs
            rf"[)}}]* ?[-+*/] ?(?:-?\.?\d|[(\\√π十负]|{_NUMERAL}|[b-z](?![a-z]))",
            rf"[)}}]*[ -]?(?:{_SCALE}|{MONTH}|of {MONTH})|个?半|多(?!少)|余|分之|的(?:平方|立方|.{{1,3}}次方|倒数)",
            r"[ -](?:squared|cubed|factorial|pi|sqrt|halves|thirds|[a-z]+illion|mil|[bm]n|k"
            r"|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
            r"|(?:half|third|fourth|fifth)(?![ -][a-z])"
            r"|and (?:a|one)[ -](?:half|third|quarter)|or (?:more|less|fewer)|below zero)\b",
        )
    ),
    re.IGNORECASE | re.ASCII,
)
_COUNTED = re.compile(r"(?: [a-z]{3,}|/[a-z]{2,})(?: [a-z]+){0,3}| ?[\u4e00-\u9fff]{1,6}", re.IGNORECASE)
_MEASURE_WORD = "[个只本人名位条张件次辆台棵种倍岁元天年米]"


@dataclass(frozen=True)
class Number:
    value: Fraction
    unit: str = ""
    last_place: Fraction = Fraction(0)  # of a decimal that is long enough to be a rounded value

    def equals(self, other: "Number") -> bool:
        """50% is both 50, with its unit left out, and 0.5."""
        if not units_agree(self.unit, other.unit):
            return False
        return self._same_value(other) or self._as_share()._same_value(other._as_share())

    def _as_share(self) -> "Number":
        per = _PER.get(self.unit, 1)
        return Number(self.value / per, "", self.last_place / per)

    def _same_value(self, other: "Number") -> bool:
        if self.value.denominator == 1 or other.value.denominator == 1:
            return self.value == other.value
        return self.value == other.value or abs(self.value - other.value) < max(self.last_place, other.last_place)


def whole_number(text: str) -> Number | None:
    """The number, if the text is nothing else but for a unit or what is counted: "5 m^2", "18 eggs"."""
    in_dollars = text.count("$") == 1
    text = plain(text).strip().removesuffix(".").removesuffix("。").strip()
    match = _NUMBER.match(text)
    if not match or not (number := _read(match)):
        return None
    rest = text[match.end() :]
    if rest and (not _COUNTED.fullmatch(rest) or len(list(_candidates(text))) > 1):
        return None
    return replace(number, unit=number.unit or ("dollar" if in_dollars else standard_unit(rest)))


def starts_with_number(text: str) -> bool:
    return bool(_NUMBER.match(plain(text).lstrip(" \n*")))


def first_number(text: str) -> Number | None:
    match = next(_candidates(plain(text)), None)
    return _read(match) if match else None


def last_number(text: str) -> Number | None:
    """If the last one cannot be read whole, no earlier one takes its place."""
    for line in reversed(plain(text).split("\n")):
        if found := list(_candidates(line)):
            return _read(found[-1])
    return None


def _candidates(text: str) -> Iterator[re.Match[str]]:
    return (match for match in _NUMBER.finditer(text) if not _is_in_a_word(match))


def _is_in_a_word(match: re.Match[str]) -> bool:
    """As the 2 of CO2 is, and the 三 of 三角形, a triangle."""
    start, end = match.span("body")
    before, after = match.string[max(0, start - _CONTEXT) : start], match.string[end : end + 1]
    if match["body"] in _NUMERALS or match["body"] == "十":
        starts_word = not before[-1:].isalpha() or before[-1] in "是为于有共负下"
        counts = match["body"] != "一" and re.match(_MEASURE_WORD, after)
        return not (starts_word and (counts or not after.isalpha()))
    follows_letter = before[-1:].isascii() and before[-1:].isalpha()
    return follows_letter and match["body"][0].isdigit() and not re.search(r"[\\\d][a-z]+\Z", before)


def _read(match: re.Match[str]) -> Number | None:
    text, start, end = match.string, match.start("body"), match.end()
    after = text[end : end + _CONTEXT]
    if _BOUND_BEFORE.search(text[max(0, start - _CONTEXT) : start]) or _BOUND_AFTER.match(after):
        return None
    if match["unit"] and re.match(rf" and \d+ ?{UNIT}", after):
        return None
    if match["unit"] == "M" and text[end - 2].isdigit():  # millions or metres
        return None
    try:
        value = _value(match) * (1 if match["sign"] in (None, "+") else -1)
    except (ValueError, ZeroDivisionError):
        return None
    if match["parts"] == "百":  # 百分之五十 is how 50% is read aloud
        return Number(value * 100, "%")
    written = match["amount"] or match["factor"] or ""
    digits = re.sub(r"\D", "", written).lstrip("0")
    is_rounded = len(digits) >= _ROUNDED_DIGITS and re.fullmatch(r"[\d, ]*\.\d+", written)
    if "." in written and after.startswith("...") and not is_rounded:  # 0.33... goes on
        return None
    return Number(value, standard_unit(match["unit"] or ""), abs(value) / int(digits) if is_rounded else Fraction(0))


def _value(match: re.Match[str]) -> Fraction:
    if len(match["body"]) > _LONGEST:
        raise ValueError
    if match["amount"]:
        return _amount(match["amount"])
    if match["factor"]:
        return _amount(match["factor"]) * _power("10", match["tens"])
    if match["base"]:
        return _power(match["base"], match["exponent"])
    bottom = match["bottom"] or match["parts"]
    fraction = _amount(match["top"] or match["taken"]) / _amount(bottom) * (-1 if bottom[0] == "-" else 1)
    if match["whole"] and not (0 < fraction < 1 and _amount(match["whole"]).denominator == 1):
        raise ValueError
    return fraction + _amount(match["whole"] or "0")


def _power(base: str, exponent: str) -> Fraction:
    if len(base) * abs(int(exponent)) > 2 * _LONGEST:
        raise ValueError
    return _amount(base) ** int(exponent)


def _amount(text: str) -> Fraction:
    """Figures and scale words in either language: 1.5 million, 3万5千, 一百零五."""
    terms: list[tuple[Fraction, int]] = []  # each with its scale, which falls from one to the next
    figure: Fraction | None = None
    tokens = re.findall(rf"{_SCALE}|{_FIGURE}", text.lower())
    for token in tokens:
        if scale := _SCALES.get(token.removesuffix("s")):
            smaller = [value for value, size in terms if size < scale] + ([] if figure is None else [figure])
            terms = [term for term in terms if term[1] >= scale]
            if terms and (terms[-1][1] == scale or sum(smaller) * scale >= terms[-1][1]):
                raise ValueError
            terms.append((sum(smaller, Fraction(0 if smaller else 1)) * scale, scale))
            figure = None
        else:
            digits = "".join(str(_NUMERALS.get(character, character)) for character in token)
            figure = Fraction(re.sub("[, ]", "", digits).replace("点", "."))
    if terms and figure:
        if len(tokens[-1]) == 1 and tokens[-2] != "零":  # 两万五 leaves out the next lower scale
            figure *= Fraction(terms[-1][1], 10)
        if figure >= terms[-1][1]:
            raise ValueError
    return sum((value for value, _ in terms), figure or Fraction(0))
