"""The one form that every row format is read into."""

from dataclasses import dataclass, replace
from typing import Any, Self

# `role` is system, developer, user, assistant or tool, and `content` is text. Only where the row has them:
#   reasoning_content  an assistant's reasoning, given apart from its content. Inline <think> tags stay in `content`
#   tool_calls         [{"id": ... (optional), "type": "function", "function": {"name": ..., "arguments": ...}}]
#   tool_call_id, name as in OpenAI's messages
#   weight             0 on an assistant's turn that is context only
#   prefill            the start of an assistant's `content` that the prompt gives, and that is not trained
Message = dict[str, Any]
Tools = list[dict[str, Any]] | None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    tools: Tools = None

    def followed_by(self, turns: list[Message]) -> Self:
        return replace(self, messages=[*self.messages, *turns])

    def without_last(self) -> Self:
        return replace(self, messages=self.messages[:-1])

    @property
    def user_texts(self) -> list[str]:
        return [message["content"] for message in self.messages if message["role"] == "user"]
