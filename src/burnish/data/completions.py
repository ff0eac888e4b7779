"""Rows that already have their completions, for `burnish score`."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from burnish.data.cells import parse_cell
from burnish.data.conversation import Message
from burnish.data.errors import RowError
from burnish.data.fields import Fields
from burnish.data.layouts import CHAT_COLUMNS, has_prompt
from burnish.data.prompts import gold_answer, read_question, reward_columns
from burnish.data.replies import read_ranking, reply_messages


@dataclass(frozen=True)
class Completions:
    prompt: str | list[Message]
    texts: list[str]  # several where the row ranks them
    columns: dict[str, Any]
    ids: list[int]
    best: int = 0  # which of them the row ranks highest


def read_completions(fields: Fields, reward_arguments: Sequence[str]) -> Completions:
    """The first of `completion`, ranked completions, a chat's last reply, `response` and `output` is scored."""
    prompt: str | list[Message] = ""
    best = 0
    if "completion" not in fields and (ranking := read_ranking(fields)):
        prompt = ranking.prompt.messages if ranking.prompt else ""
        texts, best = [_text(reply) for reply in ranking.replies], ranking.scores.index(max(ranking.scores))
    else:
        is_chat = "completion" not in fields and not fields.is_named("prompt")
        chat = next(fields.remaining(CHAT_COLUMNS), None) if is_chat else None  # it may have a `problem` beside it
        question = read_question(fields, chat) if has_prompt(fields) else None
        prompt = question.value if question else ""
        if "completion" not in fields and question and question.reply is not None:
            texts = [_text([question.reply])]
        elif column := next((name for name in ("completion", "response", "output") if name in fields), None):
            if fields.get(column) is None:
                raise RowError(f"'{column}' is null, so there is nothing to score")
            texts = [_text(reply_messages(fields.take(column, "is scored"), fields))]
        else:
            raise RowError(f"there is no 'completion' column to score, nor a chat or a ranking, among {fields}")
    if prompt:  # with none, only the completion is judged, and no column is missing from a prompt
        fields.close(trains_replies=False, for_rewards=reward_arguments)
    columns = reward_columns(fields, gold_answer(fields))
    columns.pop("completion", None)
    return Completions(prompt, texts, columns, parse_cell(fields.get("completion_ids")) or [], best)


def _text(reply: list[Message]) -> str:
    """As a model would have written it."""
    reasoning = reply[-1].get("reasoning_content")
    return (f"<think>{reasoning}</think>" if reasoning else "") + reply[-1]["content"]
