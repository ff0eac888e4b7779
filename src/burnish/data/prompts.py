"""Prompts to sample from."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from burnish.data import layouts
from burnish.data.conversation import Message
from burnish.data.errors import Unusable
from burnish.data.groups import Ids
from burnish.data.readers import Row
from burnish.data.template import Template


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    value: str | list[Message]  # as the row had it, for reward functions
    columns: dict[str, Any]
    where: str
    opening: str  # "<think>" if the prompt ends by opening that tag
    had_reply: bool  # whether a final assistant turn was taken off


def read_prompt(row: Row, template: Template, max_length: int, vocabulary: int) -> Prompt:
    """A prompt is never cut: that would lose the question or the assistant's header."""
    fields, gold = row.fields, layouts.gold_answer(row.fields)
    value: str | list[Message]
    had_reply = False
    if layouts.is_filled(fields, "input_ids") and not layouts.is_named(fields, "prompt"):
        ids = layouts.token_ids(fields, "input_ids", vocabulary)
        if layouts.is_filled(fields, "labels"):
            targets = np.flatnonzero(layouts.token_ids(fields, "labels", vocabulary) != -100)
            ids = ids[: targets[0]] if len(targets) else ids
        value = template.decode(ids)
    else:
        value = layouts.prompt_value(fields)
        if isinstance(value, list) and value[-1]["role"] == "assistant":  # a worked row: its reply is the gold answer
            gold, value = value[-1]["content"] if gold is None else gold, value[:-1]
            had_reply = True
        if not value:
            raise Unusable("empty prompt")
        ids = template.prompt_ids(layouts.conversation(fields, value), layouts.tools_of(fields))
    if not len(ids):
        raise Unusable("empty prompt")
    if len(ids) >= max_length:
        raise Unusable(f"a prompt that fills max_length={max_length}")
    opening = "<think>" if template.decode(ids[-10:], special=True).rstrip().endswith("<think>") else ""
    return Prompt(ids, value, layouts.reward_columns(fields, gold), row.where, opening, had_reply)
