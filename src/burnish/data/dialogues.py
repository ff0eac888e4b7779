"""Supervised rows to sequences whose targets are the assistant's turns."""

from dataclasses import dataclass, field

from burnish.data.cells import parse_cell
from burnish.data.conversation import Conversation, Message
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import Fields, is_empty
from burnish.data.groups import Group
from burnish.data.layouts import CHAT_COLUMNS, Opening, check_weight, is_undesirable, read_opening
from burnish.data.messages import are_messages, is_transcript, text_of
from burnish.data.records import Limits, Record, prompt_tokens_as_text
from burnish.data.replies import REPLY_COLUMNS, continued, read_ranking, reply_messages, split_completions
from burnish.data.template import Template
from burnish.data.token_ids import labelled_ids

_TARGETS = ("answer", "chosen", "text")  # the keys of `columns` that say what is trained


@dataclass(frozen=True)
class Dialogue:
    conversation: Conversation
    first: int  # the assistant's turns from this message on are trained


@dataclass(frozen=True)
class DialogueReader:
    template: Template = field(repr=False)
    limits: Limits
    transcripts: bool = True

    def __call__(self, fields: Fields) -> Record:
        group: Group = []
        user_texts: list[str] = []
        for instance in fields.instances():
            sequences, texts = self._read(instance)
            instance.close(trains_replies=True)
            fields.fates |= instance.fates
            group, user_texts = (
                group + [sequence for sequence in sequences if sequence.num_trained],
                user_texts or texts,
            )
        if not group:
            raise Unusable("no assistant turn or labelled token")
        return Record.of_group(self.limits.fit(group), user_texts, group)

    def _read(self, fields: Fields) -> tuple[Group, list[str]]:
        check_weight(fields)
        if is_undesirable(fields):
            raise Unusable("a false label, which marks an undesirable reply")
        if fields.is_filled("input_ids") and not fields.is_named("prompt", *_TARGETS):
            sequence, _ = labelled_ids(fields, self.limits.vocabulary)
            return [sequence], prompt_tokens_as_text(sequence)
        dialogue = read_dialogue(fields, transcripts=self.transcripts)
        if isinstance(dialogue, str):
            return [self.template.raw_sequence(dialogue)], [dialogue]
        group = self.template.dialogue(dialogue.conversation, dialogue.first, self.limits.max_length)
        return group, dialogue.conversation.user_texts


def read_dialogue(fields: Fields, *, transcripts: bool = True) -> Dialogue | str:
    """A text is trained whole, with no template."""
    column, named = fields.first(REPLY_COLUMNS), next((name for name in _TARGETS if fields.is_named(name)), None)
    chat = _chat_column(fields, has_reply=column is not None)
    has_reply = column is not None and fields.is_filled(column)
    if named == "chosen" or (not named and not has_reply and fields.is_filled("chosen")):
        if not fields.is_filled("chosen"):
            raise Unusable("an empty reply")
        prompt, [reply] = split_completions(fields, [fields.take("chosen", "is the reply")])
        return _after(prompt, reply)
    if named == "text" or (not named and not has_reply and chat is None and fields.is_filled("text")):
        if fields.get("text") is None:
            raise Unusable("an empty text")
        text = text_of(fields.take("text", "is trained whole"))
        fields.find_repeats(text)
        return text
    has_verdict = any(name in fields for name in ("other_answer", "sort", "preferred_output"))
    is_ranked = (column is None and chat is None) or has_verdict
    if not named and is_ranked and "chosen" not in fields and (ranking := read_ranking(fields)):
        return _after(ranking.prompt, ranking.best)

    opening = read_opening(fields, chat if chat and not is_empty(fields.get(chat)) else None, transcripts=transcripts)
    last = opening.conversation.messages[-1]
    is_finished = opening.is_chat and last["role"] == "assistant" and "prefill" not in last
    if (is_finished and not named) or (column is None and opening.text is None):
        if last["role"] != "assistant":
            fields.fates["what follows a chat's last reply"] = "is not trained"
        return Dialogue(opening.conversation, 1)  # a finished chat wins over the columns beside it
    if column is None and "chosen" in fields:
        raise Unusable("an empty reply")
    if column is None:
        raise RowError(
            f"no reply among the columns {fields}. "
            "Call it completion, answer, output or response, or set columns.answer=NAME"
        )
    return _with_reply(fields, opening, column, replaces_last=is_finished)


def _with_reply(fields: Fields, opening: Opening, column: str, *, replaces_last: bool) -> Dialogue:
    prompt = opening.conversation
    if replaces_last and len(prompt.messages) > 1:
        if "tgt" in fields and fields.names[column] == fields.names["tgt"]:  # PaddleNLP's lists, by name
            return Dialogue(prompt, 1)
        fields.fates["a chat's last reply"] = "gives way to columns.answer"
        prompt = prompt.without_last()
    reply = reply_messages(fields.take(column, "is the reply"), fields)
    has_call = "tool_calls" in reply[-1] or any(fields.remaining(("tool_calls", "function_call")))
    if not reply[-1]["content"].strip() and not has_call:
        raise Unusable("an empty reply")
    if opening.text is None and is_transcript(fields.get(opening.column)):  # the space belongs to "Assistant: "
        reply[0] = reply[0] | {"content": reply[0]["content"].removeprefix(" ")}
    if reply[: len(prompt.messages)] == prompt.messages:  # the whole chat, prompt and all
        reply = reply[len(prompt.messages) :] or reply
    for name in fields.remaining(("reasoning", "reasoning_content")):
        if name == "reasoning_content" or fields.is_named(name):
            reply[0] = reply[0] | {"reasoning_content": text_of(fields.take(name, "is the reply's reasoning"))}
    prompt, [reply] = continued(prompt, [reply])
    return Dialogue(prompt.followed_by(reply), len(prompt.messages))


def _after(prompt: Conversation | None, reply: list[Message]) -> Dialogue | str:
    return Dialogue(prompt.followed_by(reply), len(prompt.messages)) if prompt else reply[0]["content"]


def _chat_column(fields: Fields, *, has_reply: bool) -> str | None:
    """A named prompt takes a detected chat's place, unless only the chat has a reply."""
    chat = fields.first(CHAT_COLUMNS)
    if not fields.is_named("prompt") or (chat and fields.names[chat] == fields.names["prompt"]):
        return None if chat and fields.is_named("answer") and fields.is_filled("prompt") else chat
    prompt = parse_cell(fields.get("prompt"))
    return None if has_reply else "prompt" if isinstance(prompt, list) or are_messages(prompt) else chat
