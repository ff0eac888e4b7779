"""The settings of a data source."""

from collections.abc import Mapping
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, PositiveFloat, PositiveInt

from burnish.config.fields import Columns, Function, Rows, Section, Text

# Every layout's rows have one of these, and no source has such a setting.
_ROW_COLUMNS = frozenset(
    {"prompt", "question", "problem", "messages", "src", "conversations", "conversation", "instruction", "query"}
    | {"input", "context", "text", "content", "chosen", "input_ids", "chosen_input_ids", "chosen_ids"}
)


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except (LookupError, ValueError):
        raise ValueError(f"'{name}' is no text encoding; the usual ones are utf-8, cp1252 and gb18030") from None
    return name


class DataSource(Section):
    shorthand = "path"

    path: Rows
    """A file, a folder, a glob, a hub id, `task:NAME`, or from Python a list of rows or a `datasets` object."""
    weight: PositiveFloat | None = None
    """The source's share of the rows drawn, given to all sources or to none. Unset: its size."""
    proportion: PositiveFloat = 1.0
    """How much of the source is used: whole copies, then a seeded draw of the rest."""
    split: Text | None = None
    """Of a folder, a glob, a hub dataset or a task. Unset: `train`; for evaluation `test`, else `validation`."""
    subset: Text | None = None
    """A hub dataset's configuration."""
    revision: Text | None = None
    """Of a hub dataset: a branch, a tag or a commit. Unset: `main`."""
    subfolder: Text | None = None
    """A folder inside a hub dataset."""
    encoding: Annotated[Text, AfterValidator(_encoding)] = "utf-8"
    """Of the source's text files, such as `cp1252` or `gb18030`. A byte-order mark wins over it."""
    sheet: Text | None = None
    """Of an Excel file. Unset: the one visible sheet that has data."""
    count: PositiveInt | None = None
    """As `proportion`, in records."""
    layout: Function | None = None
    """Your own function that reshapes this source's rows."""
    unique: bool = False
    """Keeps only the last row with each prompt."""
    separator: str | None = None
    """Between Alpaca's `instruction` and `input`. Unset: a blank line."""
    columns: Columns = {}
    """Your names for the standard columns, for this source."""
    name: Text | None = None
    """The source's label. Unset: the file's stem."""


def _sources(value: Any) -> Any:
    """A list is a list of sources, unless its items are rows."""
    if not isinstance(value, list | tuple):
        return [value]
    first = value[0] if value else {}
    return [value] if isinstance(first, Mapping) and _is_row(first) else list(value)


def _is_row(item: Mapping[str, Any]) -> bool:
    """A row may have a `path` column too. Any other key beside `path` is a setting, so that a typo is reported."""
    return "path" not in item or any(str(name).strip().lower() in _ROW_COLUMNS for name in item)


def _named_sources(value: Any) -> Any:
    """A mapping with no `path` names its sources."""
    is_mapping = isinstance(value, Mapping) and not hasattr(value, "column_names")
    if not is_mapping or "path" in value or value.keys() <= DataSource.model_fields.keys():
        return _sources(value)
    return [{**(item if isinstance(item, dict) else {"path": item}), "name": name} for name, item in value.items()]


Sources = Annotated[list[DataSource], BeforeValidator(_sources)]
NamedSources = Annotated[list[DataSource], BeforeValidator(_named_sources)]
