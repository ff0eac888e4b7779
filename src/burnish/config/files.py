"""Reading YAML, TOML and JSON config files."""

import json
import re
import tomllib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from burnish.config.text import MOST_NESTING, read_text
from burnish.errors import InputError

MOST_CONFIG_CHARACTERS = 1_000_000

_TOO_DEEP = f"it is nested over {MOST_NESTING} deep"
# What copying from a page leaves in a file. A parser's message does not name it.
_PASTED = {
    r"^```": "Remove the lines of ``` around the settings",
    r"^ *\xa0|[:=]\xa0|\xa0=": "It has no-break spaces; replace them with plain ones",
}
_DEEP_TOML_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MOST_NESTING}}}""")


class _Loader(yaml.SafeLoader):
    """Plain YAML lets the last of two equal keys win silently, and a few aliases stand for any amount of text."""

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._size = self._depth = 0  # the size counts characters, with every alias written out
        self._sizes: dict[yaml.Node | None, int] = {}  # of the finished nodes that have an anchor

    def compose_node(self, parent: Any, index: Any) -> Any:
        event, before = self.peek_event(), self._size
        line = f"line {event.start_mark.line + 1}"
        self._depth += 1
        if self._depth > MOST_NESTING:
            raise ValueError(f"{line}: {_TOO_DEEP}")
        node = super().compose_node(parent, index)
        self._depth -= 1
        if not isinstance(event, yaml.AliasEvent):
            self._size += len(getattr(event, "value", "")) or 1
            if event.anchor:
                self._sizes[node] = self._size - before
        elif node in self._sizes:
            self._size += self._sizes[node]
        else:
            raise ValueError(f"{line}: the alias *{event.anchor} stands inside what it names; write the value out")
        if self._size > MOST_CONFIG_CHARACTERS:
            raise ValueError(f"{line}: with its aliases written out it has over {MOST_CONFIG_CHARACTERS:,} characters")
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _unique((str(key.value), None) for key, _ in node.value if key.value != "<<")
        return super().construct_mapping(node, deep)


def _unique(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in pairs:
        if key in values:
            raise ValueError(f"the key '{key}' is set twice; keep one")
        values[key] = value
    return values


def parse_yaml(text: str) -> Any:
    try:
        return check_nesting(yaml.load(text, _Loader))
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error
    except (LookupError, AttributeError, TypeError) as error:  # as for `!!bool maybe`
        raise ValueError("a value does not fit its !!tag") from error


def _parse_toml(text: str) -> Any:
    if _DEEP_TOML_KEY.search(text):  # tomllib takes the square of a key's length in memory
        raise ValueError(_TOO_DEEP)
    return check_nesting(tomllib.loads(text))


def check_nesting(value: Any, depth: int = 0) -> Any:
    """Returns the value. Each dot in a key is a level too."""
    if depth > MOST_NESTING:
        raise ValueError(_TOO_DEEP)
    if isinstance(value, Mapping):
        for key, item in value.items():
            check_nesting(item, depth + 1 + str(key).count("."))
    elif isinstance(value, list | tuple):
        for item in value:
            check_nesting(item, depth + 1)
    return value


def read_config_file(path: Path) -> dict[str, Any]:
    if path.is_dir():
        path = path / "config.yaml"
    parsers: dict[str, Callable[[str], Any]] = {
        ".yaml": parse_yaml,
        ".yml": parse_yaml,
        ".toml": _parse_toml,
        ".json": lambda text: check_nesting(json.loads(text, object_pairs_hook=_unique)),
    }
    if path.suffix.lower() not in parsers:
        raise InputError(f"'{path}' is neither a config file (.yaml, .toml, .json) nor a key=value setting.")
    text = read_text(path, MOST_CONFIG_CHARACTERS)
    try:
        values = parsers[path.suffix.lower()](text)
    except RecursionError as error:
        raise InputError(f"{path}: {_TOO_DEEP}") from error
    except ValueError as error:
        hints = [hint for pattern, hint in _PASTED.items() if re.search(pattern, text, re.MULTILINE)]
        raise InputError(". ".join([f"{path}: {error}", *hints])) from error
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected settings, such as 'model: NAME', at the top level.")
    return values or {}
