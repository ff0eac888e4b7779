"""Units of measurement, as far as is needed to tell 12 km from 12 cm. Nothing is converted."""

import re

# The first name of each stands for the others. A plural in -s needs no entry.
_NAMES = """
% percent pct, ‰, ° deg degree 度, °c celsius 摄氏度, °f fahrenheit, rad radian,
mm millimeter millimetre 毫米, cm centimeter centimetre 厘米, dm decimeter 分米, m meter metre 米,
km kilometer kilometre 千米 公里, inch inches, ft foot feet, yd yard, mi mile, unit, acre, hectare 公顷,
mg milligram 毫克, g gram 克, kg kilogram 千克 公斤, 斤, ton tonne 吨, oz ounce, lb pound,
ml milliliter millilitre 毫升, l liter litre 升, gal gallon, mi/h mph, km/h kph kmh,
ms millisecond, s sec second 秒, min minute 分钟, h hr hour 小时 时, day 天 日, week 周, month 个月 月, year yr 年 岁,
am a.m, pm p.m, dollar usd 美元, cent, euro, yuan 元 块, 角, 分, kw 千瓦, kcal 千卡, kj 千焦, kpa 千帕
"""
_STANDARD = {name: names.split()[0] for names in _NAMES.split(",") for name in names.split()}
_STANDARD = {f"{name}s": unit for name, unit in _STANDARD.items() if len(name) > 1 and name.isascii()} | _STANDARD
_POWERS = {"square": "2", "sq": "2", "平方": "2", "cubic": "3", "立方": "3", "squared": "2", "cubed": "3"}

# Only a name in Latin letters has to end where the word ends.
_NAME = "|".join(
    re.escape(name) + ("(?![a-z])" if name[-1].isascii() and name[-1].isalpha() else "")
    for name in sorted(_STANDARD, key=len, reverse=True)
)
_POWERED = rf"(?:square |sq\.? |cubic |平方|立方)?(?:{_NAME})(?:\^-?\d(?!\d)|(?<=m)[23](?!\d)| squared| cubed)?"
_TEMPERATURE = r"(?:degrees? |° ?)(?=celsius|fahrenheit)"
UNIT = rf"(?i:(?:{_TEMPERATURE})?{_POWERED}(?:(?: ?/ ?| per |每){_POWERED})*)"


def standard_unit(text: str) -> str:
    """The same text for "square metres" and "m^2". Words that name no known unit lose only their plural."""
    text = re.sub(_TEMPERATURE, "", text.strip().lower())
    if not re.fullmatch(UNIT, text):
        return text.removesuffix("s")
    parts = []
    for part in re.split(r" ?/ ?| per |每", text):
        words = re.findall(rf"{'|'.join(sorted(_POWERS, reverse=True))}|{_NAME}|-?\d", part)
        name = next(_STANDARD[word] for word in words if word in _STANDARD)
        parts.append(name + "".join(_POWERS.get(word, word) for word in words if word not in _STANDARD))
    return "/".join(parts)


def units_agree(first: str, second: str) -> bool:
    """A unit may be left out, and so may the "per day" of a rate."""
    shorter, longer = sorted((first, second), key=len)
    return not shorter or f"{longer}/".startswith(f"{shorter}/")
