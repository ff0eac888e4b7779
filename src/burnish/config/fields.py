"""The kinds of value that settings have, and what all sections share."""

import glob
import os
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    PlainValidator,
    WrapValidator,
    model_validator,
)

from burnish.config.functions import IN_MEMORY, function_name


def as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def without_nulls(value: Any) -> Any:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else value


def _fspath(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _absolute(name: str) -> str:
    return os.path.abspath(os.path.expanduser(name))  # noqa: PTH100, PTH111 - pathlib's follow links, or raise


def _anchor(name: str) -> str:
    """Makes a local path absolute, so that a saved config works from any folder. Hub ids stay as they are."""
    return _absolute(name) if name and os.path.lexists(_absolute(name)) else name


def _function(value: Any) -> Any:
    if callable(value):
        return value
    if not isinstance(value, str):
        raise ValueError(f"expected a name, file.py:function, a function or a class, not {type(value).__name__}")
    head, colon, tail = value.rpartition(":")
    if value.startswith("model:"):
        return "model:" + _anchor(value.removeprefix("model:"))
    return _anchor(head) + colon + tail if head.endswith(".py") else value


def _rows(value: Any) -> Any:
    if isinstance(value, str | os.PathLike):
        name = os.fspath(value)
        if re.search(r"[*?\[]", name) and ":" not in name and not os.path.lexists(_absolute(name)):  # a glob
            return os.path.join(glob.escape(os.getcwd()), os.path.expanduser(name))  # noqa: PTH109, PTH111, PTH118
        return _anchor(name)
    if isinstance(value, list | tuple) or hasattr(value, "column_names"):
        return value
    raise ValueError("expected a file, a folder, a hub id, task:NAME, a list of rows or a datasets object")


def _column_names(columns: dict[str, Any]) -> dict[str, Any]:
    """Each standard column has one name, and `ignore` any number."""
    for standard, value in columns.items():
        names = as_list(value) if standard == "ignore" else [value]
        if not all(type(name) in (str, int, float) and name != "" for name in names):
            raise ValueError(f"{standard} should name a column, but is {value!r:.60}")
    return {key: list(map(str, as_list(value))) if key == "ignore" else str(value) for key, value in columns.items()}


def keeping(*names: str) -> WrapValidator:
    """These words are not paths, even where a file has the same name."""
    return WrapValidator(lambda value, as_path: value if value in names else as_path(value))


Text = Annotated[str, Field(min_length=1)]
Texts = Annotated[list[Text], BeforeValidator(as_list)]
Location = Annotated[Text, BeforeValidator(_fspath), AfterValidator(_anchor)]
Folder = Annotated[Text, BeforeValidator(_fspath), AfterValidator(_absolute)]
Function = Annotated[
    str | Callable[..., Any],
    PlainValidator(_function),
    PlainSerializer(lambda value: value if isinstance(value, str) else IN_MEMORY + function_name(value)),
]
Rows = Annotated[
    Any, PlainValidator(_rows), PlainSerializer(lambda value: value if isinstance(value, str) else IN_MEMORY + "rows")
]
Beta = Annotated[float, Field(ge=0, lt=1)]
Column = Literal[
    "prompt", "context", "system", "tools", "answer", "reasoning", "label", "text",
    "chosen", "rejected", "responses", "scores", "ignore",
]  # fmt: skip
Columns = Annotated[dict[Column, Any], BeforeValidator(without_nulls), AfterValidator(_column_names)]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)

    # The key that a bare value stands for, as in `data: train.jsonl`.
    shorthand: ClassVar[str | None] = None

    def updated(self, changes: Mapping[str, Any]) -> Self:
        """A copy with these dotted keys set. The values are not validated."""
        copy = self
        for key, value in changes.items():
            name, _, inner = key.partition(".")
            copy = copy.model_copy(update={name: getattr(copy, name).updated({inner: value}) if inner else value})
        return copy

    def _fill(self, changes: Mapping[str, Any]) -> None:
        """For a validator, which completes the section before anyone else has it."""
        vars(self).update(vars(self.updated(changes)))

    @model_validator(mode="before")
    @classmethod
    def _expand(cls, value: Any) -> Any:
        if cls.shorthand and (not isinstance(value, Mapping | cls) or hasattr(value, "column_names")):
            return {cls.shorthand: value}
        if not isinstance(value, Mapping):
            return value
        given = dict(value)
        for key, item in value.items():
            field = cls.model_fields.get(key)
            if field and item is None and field.default is not None:
                del given[key]  # null restores the default
            if field and isinstance(item, bool) and field.annotation not in (bool, bool | None):
                raise ValueError(
                    f"'{key}' is not a switch, so it cannot be {str(item).lower()}; quote it if it is text"
                )
        return given
