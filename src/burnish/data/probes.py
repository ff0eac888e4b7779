"""Made-up messages. What a chat template makes of them shows what it can write, and how."""

from typing import Any

from burnish.data.conversation import Message

QUESTION, ANSWER, REASONING, ARGUMENT, RESULT, DESCRIPTION, RULE = (f"Probe{letter}" for letter in "ABCDEFG")
_CALL_ID = "a" * 9  # the length that Mistral's templates demand

SYSTEM: Message = {"role": "system", "content": RULE}
DEVELOPER: Message = {"role": "developer", "content": RULE}
USER: Message = {"role": "user", "content": QUESTION}
REPLY: Message = {"role": "assistant", "content": ANSWER}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"id": _CALL_ID, "type": "function", "function": {"name": "f", "arguments": {"x": ARGUMENT}}}],
}
TOOL: Message = {"role": "tool", "name": "f", "tool_call_id": _CALL_ID, "content": RESULT}
_PARAMETERS = {"type": "object", "properties": {"x": {"type": "string", "description": "x"}}, "required": ["x"]}
TOOLS: list[dict[str, Any]] = [
    {"type": "function", "function": {"name": "f", "description": DESCRIPTION, "parameters": _PARAMETERS}}
]
