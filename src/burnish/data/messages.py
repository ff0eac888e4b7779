"""Messages as other tools write them, in the form of `conversation.Message`."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from burnish.config.fields import as_list
from burnish.data.cells import Cell, are_objects, parse_cell
from burnish.data.conversation import Message
from burnish.data.errors import RowError
from burnish.data.fields import IGNORED, MEDIA_COLUMNS, ColumnSettings, Fields, as_flag, how_to_ignore, is_empty
from burnish.data.readers import column_key
from burnish.errors import suggest

_CALLERS = ("function_call", "tool_call")  # roles whose content is a call
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "ai", "bot", "model", *_CALLERS), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "tool_response", "ipython"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_WEIGHTS = ("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "train", "training", "trainable")
_TEXT_PARTS = {"text", "input_text", "output_text"}
_PREFILLS = ("prefix", "partial")
_UNSUPPORTED = {
    **dict.fromkeys(MEDIA_COLUMNS, "holds images or other media, which are not supported"),
    **dict.fromkeys(("train_detail", "training_detail"), "masks parts of a turn, which is not supported"),
    **dict.fromkeys(("mask", "masked"), "may mean trained or not trained. Mark a turn with weight, 0 or 1"),
}
_SPEAKER = re.compile(r"\n\n(Human|Assistant):")  # of hh-rlhf's transcripts


def to_messages(value: Any, fields: Fields | None = None, *, first_role: str = "user") -> list[Message]:
    """`fields` says which of a message's fields to ignore, and learns what became of the others."""
    items = as_list(value)
    if all(isinstance(item, str) for item in items):
        roles = ("user", "assistant") if first_role == "user" else ("assistant", "user")
        return [{"role": roles[index % 2], "content": str(item)} for index, item in enumerate(items)]
    fields = fields or Fields({}, ColumnSettings())
    messages: list[Message] = []
    for item in items:
        for message in (_message(turn, fields) for turn in _turns_in(item)):
            if "tool_calls" in message and not message["content"] and messages and _takes_calls(messages[-1], message):
                messages[-1]["tool_calls"] = [*messages[-1].get("tool_calls", ()), *message["tool_calls"]]
            else:
                messages.append(message)
    return messages


def _takes_calls(earlier: Message, caller: Message) -> bool:
    """Calls that follow an assistant's turn with no result between belong to that turn."""
    is_same_kind = earlier["role"] == "assistant" and earlier.get("weight") == caller.get("weight")
    return is_same_kind and "reasoning_content" not in caller


def _turns_in(item: Any) -> list[Mapping[str, Any]]:
    if not isinstance(item, Mapping):
        raise RowError(f"a message needs a role and content, but one is {item!r:.60}")
    if item and all(key in _ROLES for key in item) and "function_call" not in item:  # {"human": ..., "assistant": ...}
        return [{"role": role, "content": text} for role, text in item.items() if text is not None]
    if not {"role", "from"} & set(map(column_key, item)):
        raise RowError(f"expected text or a message with a role, found {item!r:.60}. A data.layout can reshape it")
    return _from_blocks(item) if _are_parts(item.get("content")) else [item]


def _from_blocks(turn: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """Anthropic's messages, among others, have reasoning, calls and results as parts of their content."""
    results: list[Mapping[str, Any]] = []
    rest: dict[str, Any] = {**turn, "content": []}
    for part in turn["content"]:
        kind = part.get("type")
        if kind == "tool_result":
            call_id, result = part.get("tool_use_id"), part.get("content")
            results.append({"role": "tool", "tool_call_id": call_id, "content": "" if result is None else result})
        elif kind == "tool_use":
            rest["tool_calls"] = [*(rest.get("tool_calls") or ()), part]
        elif kind in _REASONING:
            rest[kind] = (rest.get(kind) or "") + text_of(part.get(kind) or part.get("text", part))
        else:
            rest["content"].append(part)
    return [*results, rest] if rest["content"] or not results else results


def _are_parts(content: Any) -> bool:
    return are_objects(content) and all("type" in part or "text" in part for part in content)


def _message(turn: Mapping[str, Any], fields: Fields) -> Message:
    if len(turn) == 2 and turn.get("role") in ("user", "assistant") and type(turn.get("content")) is str:
        return dict(turn)  # by far the most common
    item = {column_key(key): value for key, value in turn.items() if value is not None}
    speaker = str(item.pop("role", None) or item.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"a message has the role '{speaker}'. {suggest(speaker, set(_ROLES.values()))[:-1]}")
    content = next((item.pop(key) for key in ("content", "value", "text", "refusal") if key in item), None)
    for key in item.keys() & fields.settings.ignored:
        del item[key]
        fields.fates[f"a message's {key}"] = IGNORED

    message: Message = {"role": _ROLES[speaker]}
    calls = [call for key in ("tool_calls", "function_call") for call in as_list(parse_cell(item.pop(key, None)) or [])]
    if speaker in _CALLERS:
        calls, content = [*calls, *as_list(parse_cell(content))], ""
    if calls:
        message["tool_calls"] = [_tool_call(call) for call in calls]
    thoughts = [text_of(item.pop(key)) for key in _REASONING if key in item and message["role"] == "assistant"]
    if reasoning := "\n\n".join(dict.fromkeys(thoughts)).strip():
        message["reasoning_content"] = reasoning
    if content is None and len(message) == 1:
        raise RowError(f"a message from '{speaker}' has no content")
    message["content"] = "" if content is None else _content(content, message["role"], fields)

    is_labelled = isinstance(item.get("label"), bool)  # any other label is a class or a grade
    for key in item.keys() & {*_WEIGHTS, *["label"] * (is_labelled and message["role"] == "assistant")}:
        message |= _weight(key, item.pop(key), message["role"])
        fields.fates[f"a message's {key}"] = "says whether its turn is trained"
    if any([as_flag(item.pop(key, False)) for key in _PREFILLS]):  # noqa: C419 - each is popped
        message["prefill"] = message["content"]
    for key, value in item.items():
        if key in _UNSUPPORTED and not is_empty(value):
            raise RowError(f"a message's '{key}' {_UNSUPPORTED[key]}. {how_to_ignore(key)}")
        if key != "tool_call_id" and (key != "name" or message["role"] != "tool") and not is_empty(value):
            fields.fates[f"a message's {key}"] = "is used only if the chat template writes it"
    return {key: value for key, value in item.items() if key != "prefill"} | message


def _content(content: Any, role: str, fields: Fields) -> str:
    is_parts = are_objects(content) and all("type" in part for part in content)
    if role == "tool" and isinstance(content, list | Mapping) and not is_parts:
        return json.dumps(content, ensure_ascii=False)
    if not _are_parts(content):
        return text_of(content)
    # A table gives an image's part an empty text, and some formats give one part both.
    others = {column_key(part.get("type") or "text") for part in content if not part.get("text")} - _TEXT_PARTS
    others |= {key for part in content for key in MEDIA_COLUMNS if part.get(key) and part.get("text")}
    for kind in sorted(others):
        if kind not in fields.settings.ignored:
            raise RowError(f"a message has a part of type '{kind}', and only text is supported. {how_to_ignore(kind)}")
        fields.fates[f"a message's {kind}"] = IGNORED
    return text_of([part for part in content if part.get("text") is not None])


def _weight(key: str, value: Any, role: str) -> Message:
    trained = as_flag(value)
    if trained is None or (trained and role != "assistant"):
        raise RowError(
            f"a {role}'s message has {key}={value!r:.20}. Only an assistant's turn is trained, "
            f"with a weight of 0 or 1. {how_to_ignore(key)}"
        )
    return {"weight": 0} if role == "assistant" and not trained else {}


def _tool_call(call: Any) -> dict[str, Any]:
    function = (call.get("function") or call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise RowError(f"a tool call needs a name and arguments, but one is {call!r:.60}")
    given = (function[key] for key in ("arguments", "parameters", "args", "input") if not is_empty(function.get(key)))
    named = {"name": function["name"], "arguments": parse_cell(next(given, {}))}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": named}


def text_of(content: Any) -> str:
    if are_objects(content) and all(part.get("text") is not None for part in content):
        return "".join(str(part["text"]) for part in content)
    if not isinstance(content, str | int | float):
        raise RowError(f"expected text, found {content!r:.60}")
    return str(content) if isinstance(content, str) else json.dumps(content)


def unpack_cell(value: Any) -> Any:
    """The messages that a table's cell spells. Any other JSON is an ordinary prompt or reply, and stays text."""
    parsed = parse_cell(value) if isinstance(value, Cell) else None
    return parsed if are_messages(parsed) else value


def are_messages(value: Any) -> bool:
    with suppress(AttributeError):
        return bool(value) and all(
            str(item.get("role") or item.get("from")).strip().lower() in _ROLES and len(item) > 1
            for item in as_list(value)
        )
    return False


def is_transcript(text: Any) -> bool:
    return isinstance(text, str) and bool(_SPEAKER.match(text))


def transcript_messages(text: str) -> list[Message]:
    turns = _SPEAKER.split(text)[1:]
    roles = (_ROLES[speaker.lower()] for speaker in turns[::2])
    return [{"role": role, "content": said.strip()} for role, said in zip(roles, turns[1::2], strict=True)]
