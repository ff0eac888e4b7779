"""Names for foreign models and data, which stand in a config until they are converted."""

import os
from typing import Any
from urllib.parse import parse_qsl, urlencode

OWN_TEMPLATE_OR_NONE = "paddlenlp:auto"  # the tokenizer's chat template if it has one, else the text as it is
AS_RENDERED = "paddlenlp:rendered"  # the text as it is, under the tokenizer's template if it was rendered with that
_PATHS = ("config", "vocab", "weights", "delta", "path")


def write_spec(scheme: str, **options: Any) -> str:
    given = {name: value for name, value in options.items() if value not in (None, "") and value is not False}
    anchored = {name: os.path.abspath(value) if name in _PATHS else value for name, value in given.items()}  # noqa: PTH100
    return f"{scheme}:?{urlencode(anchored, safe='/')}"


def read_spec(scheme: str, value: Any) -> dict[str, str] | None:
    prefix = f"{scheme}:?"
    return dict(parse_qsl(value.removeprefix(prefix))) if isinstance(value, str) and value.startswith(prefix) else None
