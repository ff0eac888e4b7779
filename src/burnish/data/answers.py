"""Telling a row's answers from its prompt, which they may repeat or contain."""

import re
from collections.abc import Mapping
from os.path import commonprefix
from typing import Any

from burnish.data.conversation import Message
from burnish.data.errors import Unusable
from burnish.data.layouts import PROMPT_COLUMNS, conversation, messages_in_cell, prompt_value, text_of, to_messages

_SPEAKER = re.compile(r"\n\n(Human|Assistant):")  # of hh-rlhf's transcripts


def reply_messages(value: Any) -> list[Message]:
    """An answer as text, one message or several."""
    if isinstance(value, list) and value and not isinstance(value[0], Mapping):
        value = value[0]  # a list of acceptable answers
    if messages := messages_in_cell(value):
        return messages
    if isinstance(value, list | Mapping) and value:
        return to_messages(value)
    return [{"role": "assistant", "content": "" if value == [] else text_of(value)}]


def split_candidates(fields: Mapping[str, Any], answers: list[Any]) -> tuple[list[Message], list[Any]]:
    """The prompt, and each answer's messages. Answers may repeat the prompt, or be all that the row has.
    Where they are plain texts with no prompt, the prompt is empty and they stay texts."""
    has_prompt = any(fields.get(name) for name in PROMPT_COLUMNS)
    if all(isinstance(answer, str) for answer in answers):
        start = fields.get("prompt") if isinstance(fields.get("prompt"), str) else ""
        if (start or not has_prompt) and all(_SPEAKER.match(start + answer) for answer in answers):
            answers = _transcripts([start + answer for answer in answers])
        elif not has_prompt and not any(name in fields for name in PROMPT_COLUMNS) and not messages_in_cell(answers[0]):
            return [], answers
    replies = [reply_messages(answer) for answer in answers]
    if all(reply[0]["role"] == "assistant" for reply in replies):
        prompt = conversation(fields, prompt_value(fields))
        if prompt[-1]["role"] == "assistant" and len(prompt) > 1 and prompt[-1:] == replies[0][-1:]:
            prompt = prompt[:-1]  # a chat column that repeats the chosen reply
        return prompt, replies
    shared = 0
    while all(shared + 1 < len(reply) and reply[shared] == replies[0][shared] for reply in replies):
        shared += 1
    if not shared or any(reply[shared]["role"] != "assistant" for reply in replies):
        raise Unusable("answers to different prompts")
    return conversation(fields, replies[0][:shared]), [reply[shared:] for reply in replies]


def _transcripts(texts: list[str]) -> list[list[Message]]:
    """What follows the last marker that all share is one reply, even if the model wrote markers into it."""
    cut = commonprefix(texts).rfind("\n\nAssistant:")
    if cut <= 0:
        raise Unusable("answers to different prompts")
    parts = _SPEAKER.split(texts[0][:cut])[1:]
    prompt = [{"role": role, "content": text.strip()} for role, text in zip(parts[::2], parts[1::2], strict=True)]
    return [[*prompt, {"role": "assistant", "content": _SPEAKER.sub("", text[cut:], 1).strip()}] for text in texts]
