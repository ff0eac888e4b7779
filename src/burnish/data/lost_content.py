"""Finds the part of a conversation that a chat template left out of its text."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from burnish.data.cells import parse_cell
from burnish.data.conversation import Message, Tools

Part = tuple[str, str]  # what it is, and its text

_WORD = re.compile(r"\w+|\S")
MODE_FLAG = re.compile(r"(?<!<)/(?:(?:no_?)?think\b|system_override)")  # commands that a template may consume


def first_lost(parts: Iterable[Part], text: str) -> str | None:
    """Parts are mostly in order, so each search starts where the last one ended."""
    position = 0
    for name, part in parts:
        end = _end_of(part.strip(), text, position)
        if end is None and (end := _end_of(part.strip(), text, 0)) is None:
            return name
        position = end
    return None


def reply_parts(reply: Message, open_tag: str) -> Iterator[Part]:
    """The tag that opens the reasoning may be the prompt's."""
    yield "the reply's reasoning", reply.get("reasoning_content") or ""
    content = reply["content"].lstrip().removeprefix(open_tag)
    yield "the reply's text beside its tool call" if "tool_calls" in reply else "the reply", content
    yield from _call_parts(reply)


def context_parts(messages: list[Message], tools: Tools, close_tag: str) -> Iterator[Part]:
    """Templates drop earlier reasoning on purpose, and some count the text beside a call as reasoning."""
    for tool in tools or []:
        function = tool.get("function", tool)
        for text in (function.get("name"), function.get("description"), *_parameter_names(function.get("parameters"))):
            yield "a tool's definition", str(text or "")
    for message in messages:
        role, content = message["role"], message["content"]
        if "tool_calls" in message:
            yield from _call_parts(message)
        elif role == "assistant":
            yield "an earlier reply", content.rpartition(close_tag)[2].rpartition("</think>")[2]
        else:
            name = "a tool's result" if role == "tool" else f"a {role} turn"
            yield from ((name, piece) for piece in MODE_FLAG.split(content))


def _parameter_names(parameters: Any) -> list[Any]:
    """From a JSON schema, from xLAM's parameters by name, or from a list of named ones."""
    parameters = parse_cell(parameters)
    if isinstance(parameters, dict):
        is_schema = "properties" in parameters or isinstance(parameters.get("type"), str)
        parameters = parameters.get("properties") if is_schema else parameters
    if not isinstance(parameters, dict | list):
        return []
    return [item.get("name") if isinstance(item, dict) else item for item in parameters]


def _call_parts(message: Message) -> Iterator[Part]:
    for call in message.get("tool_calls", []):
        for text in (call["function"]["name"], *_texts(call["function"]["arguments"])):
            yield "every tool call" if len(message["tool_calls"]) > 1 else "a tool call", text


def _texts(value: Any) -> Iterator[str]:
    """Keys and values, but not those that each template spells its own way."""
    if isinstance(value, dict):
        value = [part for item in value.items() for part in item if item[1] is not None]
    if isinstance(value, list):
        for item in value:
            yield from _texts(item)
    elif value is not None and not isinstance(value, bool):
        yield str(value)


def _end_of(part: str, text: str, position: int) -> int | None:
    """A template may change the spaces in a text or escape it, so its words in their order are enough."""
    if (start := text.find(part, position)) >= 0:
        return start + len(part)
    for word in _WORD.findall(part):
        if (start := text.find(word, position)) < 0:
            word = json.dumps(word)[1:-1]
            if (start := text.find(word, position)) < 0:
                return None
        position = start + len(word)
    return position
