"""Writes docs/keys.md from the schema and the docstring under each field."""

import ast
import inspect
import json
from collections.abc import Iterable, Iterator
from datetime import date
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import JsonValue
from pydantic.fields import FieldInfo

from burnish.config.fields import Section
from burnish.config.loading import sections_in
from burnish.config.methods import KEY_METHODS, Method
from burnish.config.online import METHOD_DEFAULTS
from burnish.config.schema import Config

PAGE = Path(__file__).parents[1] / "docs" / "keys.md"
INTRODUCTION = """# Keys

Every setting. [Configuration](configuration.md) says how to set them. A list of plain values or of sources also takes
one item alone. `scripts/key-tables` writes this page from the fields' docstrings in `src/burnish/config`.
"""
HEADER = ["| Key | Type | Default | Meaning |", "|---|---|---|---|"]
NAMES = {bool: "switch", int: "integer", float: "number", str: "text", date: "date", Any: "source"}
BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


@cache
def meanings(section: type[Section]) -> dict[str, str]:
    (definition,) = ast.parse(inspect.getsource(section)).body
    found = {
        field.target.id: " ".join(after.value.value.split())
        for field, after in pairwise(definition.body)
        if isinstance(field, ast.AnnAssign) and isinstance(after, ast.Expr)
    }
    if missing := section.model_fields.keys() - found.keys():
        raise ValueError(f"{section.__name__} needs a docstring under {', '.join(sorted(missing))}")
    return found


def limits(metadata: Iterable[Any]) -> Iterator[str]:
    for item in metadata:
        if isinstance(item, FieldInfo):
            yield from limits(item.metadata)
        yield from (f"{sign} {getattr(item, name)}" for name, sign in BOUNDS.items() if hasattr(item, name))


def type_of(annotation: Any, metadata: Iterable[Any] = ()) -> str:
    origin, arguments = get_origin(annotation), [own for own in get_args(annotation) if own is not NoneType]
    if annotation is JsonValue:
        return "any value"
    if origin is Annotated:
        return type_of(arguments[0], arguments[1:])
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (Union, UnionType):
        return type_of(arguments[0]) if len(arguments) == 1 else "function"
    if origin in (list, tuple):
        return f"{'list' if origin is list else 'pair'} of {type_of(arguments[0])}"
    if origin is dict:
        return f"map of {type_of(arguments[0])} to {type_of(arguments[1])}"
    return " ".join([NAMES[annotation], " and ".join(limits(metadata))]).strip()


def shown(value: Any) -> str:
    if value is None or value == "":
        return "unset"
    return f"`{value if isinstance(value, str) else json.dumps(value).replace('e-0', 'e-')}`"


def default_of(key: str, field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    if isinstance(field.default, Section):
        return ""
    others = (f"; {shown(values[key])} for `{method}`" for method, values in METHOD_DEFAULTS.items() if key in values)
    return shown(field.default) + "".join(others)


def methods_of(key: str) -> str:
    if key not in KEY_METHODS:
        return ""
    own = KEY_METHODS[key]
    others = [method for method in get_args(Method) if method not in own]
    start, names = ("Not for", others) if len(others) < len(own) else ("Only for", own)
    return f" {start} {', '.join(f'`{name}`' for name in names)}."


def rows(section: type[Section], prefix: str, listed: dict[type[Section], str]) -> Iterator[tuple[str, str]]:
    """Each key and its row. A section that several keys share is listed under the first."""
    for name, field in section.model_fields.items():
        key, inner = prefix + name, next(sections_in(field.annotation), None)
        meaning = meanings(section)[name] + methods_of(key)
        if inner is None:
            kind = type_of(field.annotation, field.metadata)
        elif inner in listed:
            kind = f"as [`{listed[inner]}`](#{listed[inner]})"
        else:
            kind = "list of sections" if "list[" in str(field.annotation) else "section"
            meaning += f" A bare value stands for `{inner.shorthand}`." if inner.shorthand else ""
        yield key, f"| `{key}` | {kind} | {default_of(key, field)} | {meaning} |"
        if inner and inner not in listed:
            listed[inner] = key
            yield from rows(inner, f"{key}.", listed)


def page() -> str:
    table = dict(rows(Config, "", {}))
    sections = {key.partition(".")[0] for key in table if "." in key}
    parts: dict[str, list[str]] = {}
    for key, row in table.items():
        top = key.partition(".")[0]
        parts.setdefault(f"`{top}`" if top in sections else "The run", list(HEADER)).append(row)
    return INTRODUCTION + "".join(f"\n## {title}\n\n" + "\n".join(lines) + "\n" for title, lines in parts.items())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
