"""Defaults, then a file, then overrides, checked into one `Config`."""

import difflib
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from burnish.config.fields import Section
from burnish.config.files import parse_yaml, read_config_file
from burnish.config.methods import DPO_DEFAULTS
from burnish.config.online import METHOD_DEFAULTS, PRESETS
from burnish.config.schema import Config
from burnish.config.suggestions import answer_to, whole_keys
from burnish.errors import InputError, suggest

S = TypeVar("S", bound=Section)

_SHORTHANDS = {"data": "path", "eval_data": "path", "reward": "source", "cost": "source"}
_MOST_UNKNOWN_KEYS = 40  # that are answered, of one section
_FREE_TEXT = ("system_prompt", "chat_template")
_NAMED_ITEMS = ("trainer_resources", "producer_resources")  # a dot in an item's name is part of the name
# What each choice of these keys fills in.
_IMPLIED: dict[str, Mapping[str, Mapping[str, Any]]] = {
    "rl.preset": PRESETS,
    "dpo.variant": DPO_DEFAULTS,
    "method": METHOD_DEFAULTS,
}


def load_config(
    base: str | PathLike[str] | Mapping[str, Any] | None = None,
    overrides: Sequence[str] = (),
    keys: Mapping[str, Any] | None = None,
    *,
    training: bool = True,
    defaults: Mapping[str, Any] | None = None,
) -> Config:
    """Each wins over the one before: `defaults`, `base`, `overrides`, `keys`."""
    file = None if base is None or isinstance(base, Mapping) else Path(base)
    values = read_config_file(file) if file else base if isinstance(base, Mapping) else {}
    if file and file.is_dir() and "format" in values:  # a run is where it is now, even if it was made elsewhere
        values = {**values, "output": file}
    layers = (parse_overrides(overrides), keys or {})
    if "format" in values:
        values = _without_implied(values, merge(*layers))
    given = merge(values, *layers)
    config = validate(Config, merge(_without_implied(defaults, given), values, *layers) if defaults else given, file)
    config.mark_given(flatten(given))
    if training:
        try:
            config.check_training()
        except ValueError as error:
            raise InputError(f"{error}.") from error
    return config


def _without_implied(saved: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """A saved config sets every key, which would leave nothing for a new preset, variant or method to fill in."""
    kept, defaults = merge(saved), Config.model_construct()
    before, after = flatten(kept), flatten(changes)
    for choice, table in _IMPLIED.items():
        if choice not in after or after[choice] == before.get(choice):
            continue
        old, new = (table.get(str(side.get(choice) or attrgetter(choice)(defaults)), {}) for side in (before, after))
        for key in (old.keys() | new.keys()) & before.keys():
            if before[key] == old.get(key, attrgetter(key)(defaults)):
                section, _, name = key.rpartition(".")
                (kept[section] if section else kept).pop(name, None)
    return kept


def validate(schema: type[S], values: Mapping[str, Any], file: Path | None = None) -> S:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        problems = dict.fromkeys(_explain(schema, detail, values.get("method", "grpo")) for detail in details)
        raise InputError((f"{file}: " if file else "") + "\n".join(problems)) from None


def parse_overrides(overrides: Sequence[str]) -> dict[str, Any]:
    values = {}
    for override in overrides:
        key, equals, text = override.partition("=")
        if not equals or not key:
            raise InputError(f"'{override}' is not a setting. Write key=value, as in optim.lr=1e-5.")
        # Other scalars stay text, for the schema to convert: YAML would read `stop=no` as false.
        structured = text[:1] in ("[", "{") and key not in _FREE_TEXT
        try:
            parse = structured or text == "null" or key.startswith("template_kwargs.")
            values[key] = parse_yaml(text) if parse else text
        except (ValueError, RecursionError) as error:
            raise InputError(f"{key}: cannot read '{text[:80]}' as YAML ({error}).") from error
    return values


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Later layers win. Keys may be dotted, and sections merge key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, other in (("steps", "epochs"), ("epochs", "steps")):
            if layer.get(key) is not None and other not in layer:
                merged.pop(other, None)
        for key, value in layer.items():
            try:
                _assign(merged, str(key).split("."), value)
            except RecursionError:
                raise InputError(f"{str(key)[:40]}: it is nested too deep, or holds itself.") from None
    return merged


def _assign(target: dict[str, Any], path: list[str], value: Any, *, dotted: bool = True) -> None:
    key, *rest = path
    current = target.get(key)
    if not rest and type(value) is not dict:
        target[key] = value
        return
    if not rest and not value:
        target[key] = {} if current is None else current
        return
    if isinstance(current, list) and key in _SHORTHANDS and rest:
        raise InputError(f"{'.'.join(path)}: {key} is a list; set it whole, as in {key}=[{{...}}, {{...}}].")
    if type(current) is not dict:
        target[key] = {_SHORTHANDS[key]: current} if key in _SHORTHANDS and rest and current is not None else {}
    splits = -1 if dotted else 0
    for inner_path, inner in [(rest, value)] if rest else [(str(k).split(".", splits), v) for k, v in value.items()]:
        whole = [".".join(inner_path)] if key in _NAMED_ITEMS else inner_path
        _assign(target[key], whole, inner, dotted=dotted and key != "template_kwargs")  # whose values are plain data


def flatten(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in values.items():
        flat.update(flatten(value, f"{prefix}{key}.") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


@cache
def known_keys(schema: type[Section]) -> tuple[str, ...]:
    keys = []
    for name, field in schema.model_fields.items():
        keys.append(name)
        for section in sections_in(field.annotation):
            keys += [f"{name}.{key}" for key in known_keys(section)]
    return tuple(keys)


def sections_in(annotation: Any) -> Iterator[type[Section]]:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)


def _explain_unknown(schema: type[Section], key: str, value: Any, method: Any) -> str:
    known = known_keys(schema)
    is_misspelt = difflib.get_close_matches(key, known, 1, 0.8)  # a section of ours, rather than another tool's
    keys = [key] if is_misspelt else whole_keys(key, value)[:_MOST_UNKNOWN_KEYS]
    return "\n".join(f"Unknown key '{key}'. {answer_to(key[-100:], known, method)}" for key in keys)


def _explain(schema: type[Section], detail: ErrorDetails, method: Any) -> str:
    key = ".".join(part for part in detail["loc"] if isinstance(part, str) and part != "[key]")
    value = detail["input"]
    match detail["type"]:
        case "extra_forbidden":
            return _explain_unknown(schema, key, value, method)
        case "missing":
            return f"'{key}' is missing. Add {key}=... to the command or the config."
        case "literal_error":
            options = detail["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            return f"{key}: {value!r} is not available. {suggest(str(value), options)}"
        case "value_error":
            return f"{key}{': ' if key else ''}{detail['ctx']['error']}."
        case "model_type":
            return f"{key} is a section; set its keys, as in {key}.KEY=VALUE."
    return f"{key}: {detail['msg'].removeprefix('Input ')}, but is {str(value)[:80]!r}."
