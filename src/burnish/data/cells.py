"""A table's cells, and the lists and objects that are written in them."""

import ast
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

from burnish.config.text import MOST_NESTING
from burnish.data.errors import RowError

_TOKEN = re.compile(
    r"""(?:dtype|shape)=(?:\([\d, ]*+\)|[^,)]*+)  # an array's type and size, which say nothing new
    | ( '(?:[^'\\]++|\\.)*+' | "(?:[^"\\]++|\\.)*+" | [\w.+-]++\(? | \S )""",
    re.VERBOSE,
)
_WRAPPER = re.compile(r"(array|list|np\.\w+)\(")
_NUMBER = re.compile(r"-?(0|[1-9]\d*)(\.\d*)?(e[+-]?\d+)?")
_WORDS = {"True": True, "False": False, "np.True_": True, "np.False_": False, "None": None, "nan": None}
_CLOSING = {"[": "]", "(": ")", "{": "}"}


class Cell(str):
    """A table holds only text, so a cell may stand for a number, a list or an object. In JSON, a text is meant."""

    __slots__ = ()


class BlankCell(Cell):
    """A table has no null, so its blank may mean "no value"."""

    __slots__ = ()


class CommaCell(Cell):
    """Has a comma or a point between digits, in a table or a column where the comma may be decimal."""

    __slots__ = ()


def make_cell(text: str, *, decimal_commas: bool = False) -> Cell:
    if not text.strip():
        return BlankCell(text)
    return CommaCell(text) if decimal_commas and re.search(r"\d[.,]\d", text) else Cell(text)


def parse_cell(text: Any) -> Any:
    """The list or dict that JSON, Python or numpy text spells. Anything else comes back as it is."""
    if not isinstance(text, str) or text.lstrip()[:1] not in ("[", "{"):
        return text
    with suppress(ValueError, RecursionError):
        value = json.loads(text, parse_constant=lambda name: None if name == "NaN" else float(name))
        return text if is_too_deep(value) else value
    # pandas writes Python's text of a value, and Dataset.to_csv numpy's. `ast.literal_eval` would join ['a' 'b'].
    tokens = (match[1] for match in _TOKEN.finditer(text) if match[1])
    try:
        with catch_warnings(action="ignore"):
            value = _python_value(next(tokens), tokens, 1)
    except RowError:
        raise
    except (ValueError, SyntaxError, TypeError):
        return text
    return text if next(tokens, None) else value


def are_objects(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, Mapping) for item in value)


def is_too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(MOST_NESTING):
        children = (item.values() if isinstance(item, dict) else item for item in level)
        if not (level := [child for items in children for child in items if isinstance(child, dict | list)]):
            return False
    return True


def without_filler(value: Any) -> Any:
    """Arrow gives each object the fields of all others in its column, as nulls. This takes them out again."""
    if isinstance(value, dict):
        return {name: without_filler(item) for name, item in value.items() if item is not None}
    return [without_filler(item) for item in value] if isinstance(value, list) else value


def _python_value(token: str, tokens: Iterator[str], depth: int) -> Any:
    if token in _WORDS:
        return _WORDS[token]
    if token[0] in "'\"" and len(token) > 1:
        return ast.literal_eval(token) if "\\" in token else token[1:-1]
    if number := _NUMBER.fullmatch(token):
        return float(token) if number[2] or number[3] else int(token)
    if _WRAPPER.fullmatch(token):
        (value,) = _items(")", tokens, depth)
        return without_filler(value)
    if token not in _CLOSING:
        raise ValueError(token)
    items = _items(_CLOSING[token], tokens, depth)
    return dict(zip(items[::2], items[1::2], strict=True)) if token == "{" else items


def _items(closing: str, tokens: Iterator[str], depth: int) -> list[Any]:
    """Up to the closing bracket. A dict's keys and values alternate."""
    items: list[Any] = []
    colons = commas = 0
    for token in tokens if depth <= MOST_NESTING else ():
        if token == closing:
            break
        if token == ",":
            commas += 1
        elif token == ":":
            colons += 1
        else:
            items.append(... if token == "..." else _python_value(token, tokens, depth + 1))
    else:
        raise ValueError("not closed")
    # numpy keeps three items at each end. A person's [1, 2, 3, ..., 8, 9, 10] has commas, and is only text.
    if len(items) == 7 and items[3] is ... and (depth > 1 or not commas):
        raise RowError(
            "a list was saved with '...' in place of its middle, as to_csv saves one of over 1,000 items. "
            "Save the data with to_json or to_parquet"
        )
    if ... in items or 2 * colons != (len(items) if closing == "}" else 0):
        raise ValueError("not a list or a dict")
    is_numpy = closing == "]" and len(items) > 1 and not commas  # so it came out of Arrow
    return without_filler(items) if is_numpy else items
