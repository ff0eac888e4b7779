"""Finding the conversation and the gold answer in a row, under the names that people use."""

import ast
import json
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

import numpy as np
from numpy.typing import NDArray

from burnish.config.fields import as_list
from burnish.data.conversation import Message
from burnish.data.errors import RowError, Unusable
from burnish.data.readers import BlankCell, Row, column_key
from burnish.errors import InputError, suggest

PROMPT_COLUMNS = ("prompt", "question", "problem", "messages", "src", "conversations", "instruction", "query", "input")
GOLD_COLUMNS = ("answer", "gt_answer", "ground_truth", "solution", "tgt", "target", "output", "response", "completion")
KNOWN_COLUMNS = frozenset(
    {*PROMPT_COLUMNS, *GOLD_COLUMNS, "system", "tools", "history", "instances", "label", "gold", "text", "content"}
    | {"input_ids", "labels", "chosen", "rejected", "responses", "scores", "rewards", "ratings", "ranks", "safe"}
    | {
        *("other_answer", "better", "safer", "is_safe", "is_other_safe"),
        "response_0",
        "response_1",
        "better_response_id",
        "safer_response_id",
        "is_response_0_safe",
        "is_response_1_safe",
    }
)

_NAMED = "columns.*"  # a row's entry for the standard names that the user gave a column
NAMED_REPLY = "columns.answer"  # part of the data fingerprints that saved runs hold

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **{"human": "user", "prompter": "user", "gpt": "assistant", "bot": "assistant", "model": "assistant"},
    **{"observation": "tool", "function": "tool", "function_response": "tool", "function_call": "assistant"},
}


def with_standard_names(row: Row, columns: Mapping[Any, str]) -> Row:
    """Adds our names beside the row's own, which reward functions may ask for."""
    by_key = {column_key(name): value for name, value in row.fields.items()}
    fields = {key: value for key, value in by_key.items() if key in KNOWN_COLUMNS} | row.fields
    for standard, name in columns.items():
        if name not in row.fields and column_key(name) not in by_key:
            raise InputError(
                f"{row.where}: columns.{standard} is '{name}', which is missing. {suggest(name, row.fields)}"
            )
        fields[standard] = row.fields.get(name, by_key.get(column_key(name)))
    if "answer" in columns:
        fields[NAMED_REPLY] = fields["answer"]
    return Row(row.where, {**fields, _NAMED: tuple(columns)} if columns else fields)


def is_named(fields: Mapping[str, Any], *names: str) -> bool:
    """Whether `columns` names any of these. What the user named wins over what is detected."""
    return any(name in fields.get(_NAMED, ()) for name in names)


def values_of(fields: Mapping[str, Any]) -> dict[str, Any]:
    """The row without the record of which columns were named."""
    return {name: value for name, value in fields.items() if name != _NAMED}


def listed(fields: Mapping[str, Any]) -> str:
    return ", ".join(str(name) for name in fields if name not in (_NAMED, NAMED_REPLY))


def is_filled(fields: Mapping[str, Any], name: str) -> bool:
    return fields.get(name) is not None and not isinstance(fields[name], BlankCell)


def first_column(fields: Mapping[str, Any], names: Iterable[str]) -> str | None:
    """Prefers a named column, then a filled one: tables give every row all of the file's columns."""
    present = (name for name in names if name in fields)
    return max(present, key=lambda name: (is_named(fields, name), is_filled(fields, name)), default=None)


def gold_answer(fields: Mapping[str, Any]) -> Any:
    if column := first_column(fields, GOLD_COLUMNS):
        return fields[column]
    nested = fields.get("reward_model")  # verl's layout
    return nested.get("ground_truth") if isinstance(nested, Mapping) else None


def reward_columns(fields: dict[str, Any], gold: Any) -> dict[str, Any]:
    reserved = ("prompt", "prompts", "completions", "completion_ids", NAMED_REPLY)
    columns = {str(name): value for name, value in values_of(fields).items() if name not in reserved}
    columns |= {} if gold is None else {"answer": gold}
    return {name: str(value) if isinstance(value, BlankCell) else value for name, value in columns.items()}


def prompt_value(fields: Mapping[str, Any]) -> str | list[Message]:
    """The prompt as the row has it: text, or messages."""
    column = first_column(fields, PROMPT_COLUMNS)
    if column is None:
        raise RowError(
            f"no prompt among the columns {listed(fields)}. "
            "Call it prompt, question, problem, messages or src, or set columns.prompt=NAME"
        )
    value = fields[column]
    if column == "instruction" and isinstance(value, str) and fields.get("input"):
        value = f"{value}\n\n{fields['input']}"
    value = messages_in_cell(value) or (from_json_cell(value) if column in ("messages", "conversations") else value)
    if value is None or value == [] or (isinstance(value, str) and not value.strip()):
        raise Unusable("empty prompt")
    if not isinstance(value, str | list | Mapping):
        raise RowError(f"'{column}' should be text or a list of messages, but is {value!r:.60}")
    return value if isinstance(value, str) else to_messages(value)


def conversation(fields: Mapping[str, Any], value: str | list[Message]) -> list[Message]:
    messages = [{"role": "user", "content": value}] if isinstance(value, str) else value
    if isinstance(value, str) and isinstance(history := from_json_cell(fields.get("history")), list):  # Alpaca's pairs
        turns = [turn for item in history for turn in (item if isinstance(item, list) else [item])]
        messages = [*to_messages(turns), *messages]
    if fields.get("system") and messages[0]["role"] != "system":
        return [{"role": "system", "content": text_of(fields["system"])}, *messages]
    return messages


def messages_in_cell(value: Any) -> list[Message] | None:
    """Messages that a table holds as text. Other JSON is an ordinary prompt or answer, and stays text."""
    parsed = from_json_cell(value) if isinstance(value, str) else None
    with suppress(RowError):
        if parsed and all(isinstance(item, dict) for item in as_list(parsed)):
            return to_messages(parsed)
    return None


def to_messages(value: Any) -> list[Message]:
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, str) for item in items):  # turns that alternate, the user first
        return [{"role": ("user", "assistant")[index % 2], "content": item} for index, item in enumerate(items)]
    return [_message(item) for item in items]


def _message(item: Any) -> Message:
    if not isinstance(item, Mapping):
        raise RowError(f"a message needs a role and content, but one is {item!r:.60}")
    item = {column_key(key): value for key, value in item.items() if value is not None}
    speaker = str(item.pop("role", None) or item.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"a message has the role '{speaker}'. {suggest(speaker, set(_ROLES.values()))[:-1]}")
    content = item.pop("content", item.pop("value", None))
    if speaker == "function_call":
        item["tool_calls"], content = content, ""
    if calls := from_json_cell(item.pop("tool_calls", None)):
        item["tool_calls"] = [_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
    elif content is None:
        raise RowError(f"a message from '{speaker}' has no content")
    return {**item, "role": _ROLES[speaker], "content": text_of(content or "" if calls else content)}


def _tool_call(call: Any) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "name" not in function:
        raise RowError(f"a tool call needs a name and arguments, but one is {call!r:.60}")
    named = {"name": function["name"], "arguments": from_json_cell(function.get("arguments", {}))}
    return {**({"id": call["id"]} if "id" in call else {}), "type": "function", "function": named}


def tools_of(fields: Mapping[str, Any]) -> list[dict[str, Any]] | None:
    tools = from_json_cell(fields.get("tools")) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise RowError("'tools' should be a list of JSON function definitions")
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools] or None


def text_of(content: Any) -> str:
    if isinstance(content, list) and all(
        isinstance(part, Mapping) and part.get("text") is not None for part in content
    ):
        return "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float):
        raise RowError(f"expected text, found {content!r:.60}")
    return content if isinstance(content, str) else json.dumps(content)


def token_ids(fields: Mapping[str, Any], column: str, vocabulary: int) -> NDArray[np.int32]:
    values = from_json_cell(fields[column])
    skip = -100 if column == "labels" else 0
    if not isinstance(values, list) or not all(type(x) is int and (0 <= x < vocabulary or x == skip) for x in values):
        raise RowError(f"'{column}' should be a list of token ids from 0 to {vocabulary - 1}")
    return np.array(values, np.int32)


def from_json_cell(value: Any) -> Any:
    """Tables, and some JSON files, hold nested values as JSON text."""
    if isinstance(value, str) and value.lstrip()[:1] in ("[", "{"):
        for parse in (json.loads, ast.literal_eval):  # pandas saves them as Python text
            with (
                suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError),
                catch_warnings(action="ignore"),
            ):
                return parse(value)
    return value.tolist() if hasattr(value, "tolist") else value
