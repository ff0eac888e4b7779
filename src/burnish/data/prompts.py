"""Prompts to sample from, with their gold answers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from burnish.data.cells import Cell, CommaCell, parse_cell
from burnish.data.conversation import Conversation, Message, Tools
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import TEXT_COLUMNS, UNUSED, WEIGHT_COLUMNS, Fields
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.layouts import (
    GOLD_COLUMNS,
    KNOWN_COLUMNS,
    check_weight,
    complete,
    has_prompt,
    is_marked_wrong,
    read_opening,
)
from burnish.data.messages import is_transcript
from burnish.data.records import Record
from burnish.data.replies import read_ranking
from burnish.data.template import Template
from burnish.data.token_ids import labelled_ids

TO_REWARDS = "goes to the rewards"
_RESERVED = ("prompt", "prompts", "completions", "completion_ids")
_BLANK = Conversation([{"role": "user", "content": ""}])


@dataclass(frozen=True)
class Prompt:
    ids: Ids
    value: str | list[Message]  # as the row had it, for reward functions
    columns: dict[str, Any]
    where: str
    opening: str  # "<think>" if the prompt ends by opening that tag
    conversation: Conversation | None = None  # what a multi-turn episode goes on from


@dataclass(frozen=True)
class Question:
    conversation: Conversation
    value: str | list[Message]
    reply: Message | None = None  # the row's own, which was taken off


@dataclass(frozen=True)
class PromptReader:
    """A prompt is never cut: that would lose the question or the assistant's header."""

    template: Template = field(repr=False)
    max_length: int
    max_prompt_tokens: int | None
    vocabulary: int
    transcripts: bool = True
    reward_arguments: tuple[str, ...] = ()

    def __call__(self, fields: Fields) -> Record:
        for name in fields.remaining(name for name in WEIGHT_COLUMNS if name in self.reward_arguments):
            fields.take(name, TO_REWARDS)
        check_weight(fields)
        value: str | list[Message]
        question = None
        if self._reads_ids(fields):
            sequence, is_masked = labelled_ids(fields, self.vocabulary)
            ids = sequence.ids[: np.argmax(sequence.trained)] if is_masked and sequence.num_trained else sequence.ids
            value = self.template.decode(ids)
            user_texts, gold = [ids.tobytes().hex()], gold_answer(fields)
        else:
            question = self._question(fields)
            ids, value = self._ids_of(question), question.value
            reply = question.reply["content"] if question.reply else None
            user_texts, gold = question.conversation.user_texts, gold_answer(fields, reply)
        fields.close(trains_replies=False, for_rewards=self._passed_on(fields))
        fields.fates |= {name: TO_REWARDS for name, fate in fields.fates.items() if fate == UNUSED}
        if not len(ids):
            raise Unusable("empty prompt")
        if len(ids) >= self.max_length:
            raise Unusable(f"a prompt that fills max_length={self.max_length}")
        if len(ids) > (self.max_prompt_tokens or len(ids)):
            raise Unusable(f"a prompt over rollout.max_prompt_tokens={self.max_prompt_tokens}")
        opening = "<think>" if self.template.decode(ids[-10:], special=True).rstrip().endswith("<think>") else ""
        prompt = Prompt(ids, value, reward_columns(fields, gold), fields.where, opening)
        return self._record(prompt, question, user_texts)

    def _reads_ids(self, fields: Fields) -> bool:
        return fields.is_filled("input_ids") and not fields.is_named("prompt")

    def _question(self, fields: Fields) -> Question:
        return read_question(fields, transcripts=self.transcripts)

    def _ids_of(self, question: Question) -> Ids:
        return self.template.prompt_ids(question.conversation)

    def _passed_on(self, fields: Fields) -> tuple[str, ...]:
        """The columns that the user's code is known to read."""
        return self.reward_arguments

    def _record(self, prompt: Prompt, question: Question | None, user_texts: list[str]) -> Record:
        return Record(prompt, user_texts, len(prompt.ids), len(prompt.ids))


@dataclass(frozen=True)
class EpisodeReader(PromptReader):
    """For multi-turn episodes, which go on from messages. An environment may write the whole prompt."""

    tools: Tools = None  # the run's
    needs_prompt: bool = True

    def _reads_ids(self, fields: Fields) -> bool:
        return False

    def _question(self, fields: Fields) -> Question:
        if self.needs_prompt or has_prompt(fields):
            question = super()._question(fields)
        else:
            conversation = complete(fields, [{"role": "user", "content": ""}])
            question = Question(conversation, conversation.messages)
        if self.tools and question.conversation.tools:
            fields.fates["a row's own tools"] = "are replaced by the run's"
        tools = self.tools or question.conversation.tools
        return replace(question, conversation=replace(question.conversation, tools=tools))

    def _record(self, prompt: Prompt, question: Question | None, user_texts: list[str]) -> Record:
        assert question
        texts = user_texts if any(user_texts) else [repr(prompt.columns)]  # by which rows are held out
        return super()._record(replace(prompt, conversation=question.conversation), question, texts)


@dataclass(frozen=True)
class AgentReader(EpisodeReader):
    """An agent writes its own prompts. So no other column joins the row's, and the template never sees it."""

    needs_prompt: bool = False

    def _question(self, fields: Fields) -> Question:
        for name in fields.remaining(name for name in TEXT_COLUMNS if not fields.is_named(name)):
            fields.take(name, "goes to the agent")
        try:
            return super()._question(fields)
        except RowError:  # its input or messages may be of any shape
            if "prompt" in fields:
                raise
            return Question(_BLANK, _BLANK.messages)

    def _ids_of(self, question: Question) -> Ids:
        return self.template.prompt_ids(_BLANK)

    def _passed_on(self, fields: Fields) -> tuple[str, ...]:
        return tuple(fields.row)


def sequences_of(record: Prompt | Group) -> Group:
    """A record's tokens, as far as they are known before training."""
    return [TokenSequence.from_parts(record.ids, [])] if isinstance(record, Prompt) else record


def read_question(fields: Fields, column: str | None = None, *, transcripts: bool = True) -> Question:
    """Of a ranked row, only the prompt is used. Of a worked row, the last reply is taken off."""
    if (not has_prompt(fields) or is_transcript(fields.get("chosen"))) and (ranking := read_ranking(fields)):
        if ranking.prompt is None:
            raise Unusable("completions with no prompt")
        return Question(ranking.prompt, ranking.prompt.messages)
    opening = read_opening(fields, column, transcripts=transcripts)
    conversation, last = opening.conversation, opening.conversation.messages[-1]
    if opening.text is not None:
        return Question(conversation, opening.text)
    if last["role"] != "assistant" or "prefill" in last:
        return Question(conversation, conversation.messages)
    if len(conversation.messages) == 1:
        raise Unusable("empty prompt")
    fields.fates["a prompt's last assistant turn"] = "is taken off, and the model writes that turn anew"
    return Question(conversation.without_last(), conversation.messages[:-1], last)


def gold_answer(fields: Fields, reply: str | None = None) -> Any:
    """verl scores by `reward_model.ground_truth`, whatever else its rows still have. `reply` is the last resort."""
    fate, nested = "is the gold answer", parse_cell(fields.get("reward_model"))
    if not fields.is_named("answer") and isinstance(nested, Mapping) and nested.get("ground_truth") is not None:
        fields.take("reward_model", "holds the gold answer")
        return nested["ground_truth"]
    is_ranked = "sort" in fields  # in PaddleNLP's pairs, no reply is a gold answer
    names = [name for name in GOLD_COLUMNS if not (is_ranked and name in ("tgt", "response"))]
    if is_marked_wrong(fields) and (reply is not None or "completion" in fields):  # KTO's undesirable reply
        names, reply = [name for name in names if name != "completion"], None
    column = fields.first(name for name in names if fields.is_named(name) or not fields.is_taken(name))
    if column is None or fields.get(column) is None:
        return reply
    gold = fields.take(column, fate)
    if fields.names[column].lower() == "tgt" and isinstance(gold, list):  # PaddleNLP's, one for each exchange
        return reply if reply is not None else gold[0] if len(gold) == 1 else gold or None
    return gold


def reward_columns(fields: Fields, gold: Any) -> dict[str, Any]:
    """The row's own columns, and the same under their standard names."""
    standard = {name: fields.get(name) for name in fields.names if name in KNOWN_COLUMNS or fields.is_named(name)}
    named = {name: fields.get(name) for name in fields.settings.named}
    columns = standard | {str(name): value for name, value in fields.row.items()} | named
    columns |= {} if gold is None else {"answer": gold}
    return {name: _plain(value) for name, value in columns.items() if name not in _RESERVED}


def _plain(value: Any) -> Any:
    """The rules need to know where a comma may be decimal."""
    return str(value) if isinstance(value, Cell) and not isinstance(value, CommaCell) else value
