"""Reading YAML, TOML and JSON config files."""

import json
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import yaml

from burnish.config.text import read_text
from burnish.errors import InputError


class _Loader(yaml.SafeLoader):
    """Plain YAML lets the last of two equal keys win silently."""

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
        return yaml.load(text, _Loader)
    except yaml.MarkedYAMLError as error:
        line = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise ValueError(f"{line}{error.problem}") from error
    except yaml.YAMLError as error:
        raise ValueError(" ".join(str(error).split())) from error


def read_config_file(path: Path) -> dict[str, Any]:
    if path.is_dir():
        path = path / "config.yaml"
    parsers: dict[str, Callable[[str], Any]] = {
        ".yaml": parse_yaml,
        ".yml": parse_yaml,
        ".toml": tomllib.loads,
        ".json": lambda text: json.loads(text, object_pairs_hook=_unique),
    }
    if path.suffix.lower() not in parsers:
        raise InputError(f"'{path}' is neither a config file (.yaml, .toml, .json) nor a key=value setting.")
    text = read_text(path)
    try:
        values = parsers[path.suffix.lower()](text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: {error}") from error
    if not isinstance(values, dict | None):
        raise InputError(f"{path}: expected settings, such as 'model: NAME', at the top level.")
    return values or {}
