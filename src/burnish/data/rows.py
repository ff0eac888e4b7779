"""A row of data. It remembers where it came from, for error messages."""

import re
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from burnish.config.text import MOST_NESTING, check_row_size
from burnish.errors import InputError


class Row(NamedTuple):
    where: str
    fields: dict[str, Any]


class FileOptions(NamedTuple):
    known_columns: Collection[str]  # these tell a header from a title, and a row from a wrapper around rows
    encoding: str | None
    sheet: str | None


def column_key(name: str) -> str:
    """Column names match whatever their letter case and spacing."""
    return re.sub(r"[\s-]+", "_", str(name).strip().lower())


def make_row(where: str, value: Any) -> Row:
    """Within the limits, with NaN as null and arrays as lists."""
    if not isinstance(value, Mapping):
        raise InputError(f'{where}: expected an object such as {{"prompt": "..."}}, found {type(value).__name__}.')
    size = 0

    # The size is counted on the way, since a few lists that hold each other can stand for any number of items.
    def plain(item: Any, depth: int) -> Any:
        nonlocal size
        if isinstance(item, str | bytes):
            check_row_size(size := size + (len(item) or 1), where)
            return item
        if hasattr(item, "tolist"):  # numpy's and torch's
            check_row_size(item.numel() if hasattr(item, "numel") else getattr(item, "size", 0), where)
            item = item.tolist()
        check_row_size(size := size + 1, where)
        if not isinstance(item, Mapping | list | tuple):
            is_missing = item != item if isinstance(item, float) else type(item).__name__ in ("NAType", "NaTType")
            return None if is_missing else item
        if depth > MOST_NESTING:
            raise InputError(f"{where}: it is nested over {MOST_NESTING} deep. Flatten it.")
        if isinstance(item, Mapping):
            return {key: plain(child, depth + 1) for key, child in item.items()}
        if set(map(type, item)) == {int}:  # token ids, at the speed of C
            check_row_size(size := size + len(item), where)
            return item
        children = [plain(child, depth + 1) for child in item]
        return tuple(children) if isinstance(item, tuple) else children

    return Row(where, plain(value, 1))


def check_unpacked_size(packed: int, unpacked: int, where: str, allowed: int = 128_000_000) -> None:
    """For what is unpacked at once, so that its rows cannot be measured first. Any ratio is `allowed` to that size."""
    if unpacked > max(allowed, 100 * packed):
        raise InputError(
            f"{where}: {packed:,} bytes unpack to over {allowed // 10**6} MB, and to over 100 times their size. "
            "Split any huge row, or save the data as JSONL."
        )
