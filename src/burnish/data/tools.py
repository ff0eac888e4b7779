"""Tool definitions and calls as plain text, for chat templates that would leave them out."""

import json
from typing import Any

from burnish.data.conversation import Message

_INTRODUCTION = "You can call these functions, by writing a name and arguments as JSON inside <tool_call> tags:"


def with_definitions_as_text(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    text = "\n".join([_INTRODUCTION, *(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)])
    if messages[0]["role"] == "system":
        return [{"role": "system", "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def with_calls_as_text(message: Message) -> Message:
    if message["role"] == "tool":
        return {"role": "user", "content": f"<tool_response>\n{message['content']}\n</tool_response>"}
    if "tool_calls" not in message:
        return message
    calls = (json.dumps(call["function"], ensure_ascii=False) for call in message["tool_calls"])
    parts = [message["content"], *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
    return {"role": message["role"], "content": "\n".join(filter(None, parts))}
