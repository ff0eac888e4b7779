"""A call's arguments, cast to the types that its tool declares. Some formats write every value as text."""

import json
from contextlib import suppress
from typing import Any

from burnish.data.call_formats import python_value
from burnish.data.conversation import Tools

UNREADABLE = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)  # the last is Python's parser's limit
_DEEPEST = 32
_KINDS = {bool: "boolean", int: "integer", float: "number", str: "string", list: "array", dict: "object"}


def cast_arguments(name: str, arguments: Any, tools: Tools) -> dict[str, Any]:
    """A value that cannot be cast stays as it is, for the tool to refuse."""
    if not isinstance(arguments, dict):
        raise ValueError("the arguments must be an object, with a name for each")
    functions = (tool.get("function", tool) for tool in tools or ())
    schema = next((function.get("parameters") for function in functions if function.get("name") == name), None)
    return checked_arguments(_cast(arguments, schema))


def checked_arguments(arguments: Any) -> Any:
    """Raises ValueError for what a template or a log could not write, such as half of a surrogate pair."""
    level = [arguments]
    for _ in range(_DEEPEST):
        nested = (value for value in level if isinstance(value, dict | list | tuple))
        if not (level := [item for value in nested for item in (value.values() if isinstance(value, dict) else value)]):
            return json.loads(json.dumps(arguments, ensure_ascii=False, allow_nan=False).encode())
    raise ValueError(f"the arguments are nested over {_DEEPEST} deep")


def _cast(value: Any, schema: Any) -> Any:
    if not isinstance(schema, dict):
        return value
    choices = _choices(schema)
    if choices and not _fits(value, choices):
        value = next((other for other in _readings(value) if _fits(other, choices)), value)
    if isinstance(value, dict) and isinstance(properties := choices.get("object", schema).get("properties"), dict):
        return {key: _cast(item, properties.get(key)) for key, item in value.items()}
    if isinstance(value, list):
        return [_cast(item, choices.get("array", schema).get("items")) for item in value]
    return value


def _choices(schema: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The schema of each type that is allowed."""
    declared = schema.get("type")
    kinds = declared if isinstance(declared, list) else [declared]
    choices = {kind: schema for kind in kinds if isinstance(kind, str)}
    if schema.get("nullable"):  # as Transformers marks an optional argument
        choices["null"] = schema
    for union in (schema.get("anyOf"), schema.get("oneOf")):
        for choice in union if isinstance(union, list) else ():
            choices |= _choices(choice) if isinstance(choice, dict) else {}
    return choices


def _fits(value: Any, choices: dict[str, Any]) -> bool:
    kind = "null" if value is None else _KINDS.get(type(value))
    return kind in choices or (kind == "integer" and "number" in choices)


def _readings(value: Any) -> list[Any]:
    if not isinstance(value, str):
        is_whole = isinstance(value, float) and value.is_integer()
        return [*([int(value)] if is_whole else []), *([] if value is None else [json.dumps(value)])]
    for read in (json.loads, python_value):
        with suppress(*UNREADABLE):
            parsed = read(value)
            return [] if isinstance(parsed, str) else [parsed, *_readings(parsed)]
    return []
