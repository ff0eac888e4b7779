"""Rows from JSON: one object after another, an array, or one object that holds them all."""

import json
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NoReturn

from burnish.config.text import MOST_NESTING, MOST_ROW_CHARACTERS, PIECE_CHARACTERS, read_pieces
from burnish.data.rows import FileOptions, Row, check_unpacked_size, column_key, make_row
from burnish.errors import InputError, summarize
from burnish.observe.terminal import logger

MOST_OBJECT_CHARACTERS = 256_000_000  # of a file that is one object, which is held whole

_SPACE = re.compile(r"[\s\ufeff]*")  # joined files have a byte-order mark inside
_DECODER = json.JSONDecoder(parse_constant=lambda name: None if name == "NaN" else float(name))  # pandas' null
_MARGIN = 16  # characters. A number, a word or an escape that ends nearer to the window's end may be cut short
_LAX = re.compile(r",\s*[\]}]|(^|\s)(//|/\*|#|```)")
_ROLE_KEYS = frozenset({"role", "from"})
_LIST_COLUMNS = re.compile(r"src|messages|conversations|responses|(.*_)?input_ids|(prompt|chosen|rejected)_ids")


class _TooLong(InputError):
    """A value is over the limit on a row."""


class _Stream:
    """Gives `json` one value at a time, from a window on the file that grows to hold the value."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        self.path, self._pieces = path, read_pieces(path, encoding, by_line=False)
        self._window, self._at, self._ended, self.line = "", 0, False, 1
        self._brackets = 0  # in the last value's text

    def peek(self) -> str:
        """The next character that is not a space, or none at the end."""
        while True:
            space = _SPACE.match(self._window, self._at)
            assert space
            self._advance(space.end())
            if self._ended or self._at < len(self._window):
                return self._window[self._at : self._at + 1]
            self._refill()

    def value(self) -> Any:
        self.peek()
        while True:
            failure = None
            try:
                value, end = _DECODER.raw_decode(self._window, self._at)
            except json.JSONDecodeError as error:
                failure = (error.msg.removesuffix(" at"), error.pos)
                end = len(self._window) if error.msg.startswith("Unterminated") else error.pos
            except (ValueError, RecursionError) as error:
                raise InputError(f"{self.path}, line {self.line}: not usable JSON ({summarize(error)}).") from error
            if end - self._at > MOST_ROW_CHARACTERS:
                where = f"{self.path}, line {self.line}"
                raise _TooLong(f"{where}: it has over {MOST_ROW_CHARACTERS:,} characters. Split it.")
            if self._ended or end + _MARGIN < len(self._window):
                break
            value = None  # so that it is not in memory twice
            self._refill()
        if failure:
            self.fail(*failure)
        self._brackets = self._window.count("[", self._at, end) + self._window.count("{", self._at, end)
        self._advance(end)
        return value

    def row(self, item: int | None = None) -> Row:
        """The next value. `item` is its place in an array."""
        self.peek()
        where = f"{self.path}, line {self.line}" + (f", item {item}" if item else "")
        value = self.value()
        is_plain = isinstance(value, dict) and self._brackets <= MOST_NESTING  # then `make_row` has nothing to find
        return Row(where, value) if is_plain else make_row(where, value)

    def members(self) -> Iterator[str]:
        """Stops at each value of an array or an object, for the caller to read it. Yields its key, if it has one."""
        closing = "]" if self._take("[{") == "[" else "}"
        if self.peek() == closing:
            self._take(closing)
            return
        while True:
            key = ""
            if closing == "}":
                key = self.value() if self.peek() == '"' else self.fail("Expecting a name in double quotes")
                self._take(":")
            yield key
            if self._take("," + closing) == closing:
                return

    def fail(self, problem: str, position: int = 0) -> NoReturn:
        position = max(position, self._at)
        lines = self._window.count("\n", self._at, position)
        near = self._window[max(position - 20, 0) : position + 20]
        place = f" on line {self.line + lines}" if lines else ""
        hint = " JSON has no comments, no ``` lines and no comma before a closing bracket." * bool(_LAX.search(near))
        raise InputError(f"{self.path}, line {self.line}: not valid JSON ({problem}{place}, near {near!r}).{hint}")

    def _take(self, options: str) -> str:
        if not (character := self.peek()) or character not in options:
            self.fail(f"Expecting {' or '.join(map(repr, options))}")
        self._at += 1
        return character

    def _advance(self, position: int) -> None:
        self.line += self._window.count("\n", self._at, position)
        self._at = position

    def _refill(self) -> None:
        """Doubles what is left of the window, but not far past the limit on a row."""
        pieces = [self._window[self._at :]]
        size, self._ended = len(pieces[0]), True
        wanted = min(2 * size, MOST_ROW_CHARACTERS + PIECE_CHARACTERS)
        for piece in self._pieces:
            pieces.append(piece)
            if (size := size + len(piece)) > wanted:
                self._ended = False
                break
        self._window, self._at = "".join(pieces), 0


def read_jsonl(path: Path, options: FileOptions) -> Iterator[Row]:
    return _rows_of(_Stream(path, options.encoding))


def _rows_of(stream: _Stream) -> Iterator[Row]:
    if stream.peek() != "[":
        while stream.peek():
            yield stream.row()
        return
    for number, _ in enumerate(stream.members(), 1):
        yield stream.row(number)
    if stream.peek():
        stream.fail("Expecting nothing after the array of rows")


def read_json(path: Path, options: FileOptions) -> Iterator[Row]:
    """Unlike in JSONL, an object that is alone in the file may hold many rows."""
    stream = _Stream(path, options.encoding)
    if stream.peek() == "{":
        where = f"{path}, line {stream.line}"
        try:
            first = stream.value()
        except _TooLong:  # for one row
            _check_object_size(path, options.encoding, where)
            first = {key: _item_by_item(stream) for key in stream.members()}
        if not stream.peek():
            for number, item in enumerate(_rows_in(first, path, options.known_columns), 1):
                yield make_row(f"{path}, item {number}", item)
            return
        yield make_row(where, first)
    yield from _rows_of(stream)


def _check_object_size(path: Path, encoding: str | None, where: str) -> None:
    packed, size = path.stat().st_size, 0
    for piece in read_pieces(path, encoding, by_line=False):
        size += len(piece)
        check_unpacked_size(packed, size, where, allowed=MOST_ROW_CHARACTERS)
        if size > MOST_OBJECT_CHARACTERS:
            raise InputError(
                f"{where}: the object here is too long for a row, and the file has over "
                f"{MOST_OBJECT_CHARACTERS:,} characters. Save it as JSONL or as an array of rows."
            )


def _item_by_item(stream: _Stream) -> Any:
    if stream.peek() == "[":
        return [stream.value() for _ in stream.members()]
    return {key: stream.value() for key in stream.members()} if stream.peek() == "{" else stream.value()


def _rows_in(whole: dict[str, Any], path: Path, known_columns: Collection[str]) -> Iterable[Any]:
    def is_row(item: Any) -> bool:
        return isinstance(item, dict) and any(column_key(key) in known_columns for key in item)

    values = list(whole.values())
    lists = {key: value for key, value in whole.items() if isinstance(value, list)}
    if _is_by_index(values, has_known_column=is_row(whole)):
        indices = dict.fromkeys(index for value in values for index in value)  # pandas' default, by column
        return ({name: column.get(index) for name, column in whole.items()} for index in indices)
    if {"columns", "data"} <= lists.keys() and all(isinstance(row, list) for row in whole["data"]):  # orient="split"
        if any(len(row) != len(whole["columns"]) for row in whole["data"]):
            raise InputError(f"{path}: each list in 'data' needs one value for each name in 'columns'.")
        return (dict(zip(map(str, whole["columns"]), row, strict=True)) for row in whole["data"])
    if not is_row(whole):
        if values and all(map(is_row, values)):  # rows by their ids
            return values
        if any(items and isinstance(items[0], dict) for items in lists.values()) or len(lists) == 1:
            if len(lists) > 1:
                raise InputError(f"{path} holds several lists ({', '.join(lists)}). Save the one to use by itself.")
            ((name, rows),) = lists.items()  # under a wrapper, as in {"data": [...]}
            if others := [key for key in whole if key != name]:
                logger.info(f"{path}: the rows are its list '{name}'. Not read: {', '.join(others[:5])}.")
            return rows
    if not lists or len(lists) < len(whole) or any(_is_one_value(name, items) for name, items in lists.items()):
        return [whole]
    if len({len(items) for items in values}) > 1:
        lengths = ", ".join(f"{name} has {len(items)}" for name, items in lists.items())
        raise InputError(f"{path}: its columns differ in length ({lengths}). If it is one row, name the file .jsonl.")
    return (dict(zip(whole, row, strict=True)) for row in zip(*values, strict=True))


def _is_by_index(columns: list[Any], *, has_known_column: bool) -> bool:
    """Whether each column maps the rows' numbers, or the same labels as every other, to its values."""
    if not columns or not all(isinstance(column, dict) and column for column in columns):
        return False
    if all(index.isdecimal() for column in columns for index in column):
        return True
    is_message = not _ROLE_KEYS.isdisjoint(columns[0])
    are_alike = len(columns) > 1 and all(column.keys() == columns[0].keys() for column in columns)
    return has_known_column and are_alike and not is_message


def _is_one_value(name: str, items: list[Any]) -> bool:
    """Whether a list is one row's turns or tokens, rather than a column with an item for each row."""
    if not items or isinstance(items[0], list):
        return False
    is_message = isinstance(items[0], dict) and not _ROLE_KEYS.isdisjoint(map(column_key, items[0]))
    return is_message or bool(_LIST_COLUMNS.fullmatch(column_key(name)))
