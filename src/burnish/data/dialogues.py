"""Supervised rows to sequences whose targets are the assistant's turns."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.data import layouts
from burnish.data.answers import reply_messages, split_candidates
from burnish.data.conversation import Message, Tools
from burnish.data.errors import RowError, Unusable
from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.template import Template
from burnish.data.tree import shared_length

# A worked solution comes before a bare answer.
_REPLY_COLUMNS = ("completion", "output", "response", "solution", "answer", "tgt", "target", "gold")
_TARGETS = ("answer", "chosen", "text")  # the keys of `columns` that say what is trained


@dataclass(frozen=True)
class Limits:
    max_length: int
    overlong: str
    vocabulary: int

    def fit(self, group: Group) -> Group:
        """Cuts answers at their end. A prompt is never cut, so a group's members keep the same one."""
        if all(len(sequence.ids) <= self.max_length for sequence in group):
            return group
        if self.overlong == "drop":
            raise Unusable(f"a length over max_length={self.max_length}")
        cut = [sequence.cut(self.max_length) for sequence in group]
        if not any(sequence.num_trained for sequence in cut):
            raise Unusable(f"a prompt that fills max_length={self.max_length}")
        return [sequence for sequence in cut if sequence.num_trained]


def read_dialogue(fields: Mapping[str, Any], template: Template, limits: Limits) -> Group:
    if str(fields.get("label")).strip().lower() in ("false", "0") and _has_verdict_label(fields):
        raise Unusable("a false label, which marks an undesirable reply")
    instances = None if layouts.is_named(fields, *_TARGETS) else fields.get("instances")
    if layouts.is_filled(fields, "input_ids") and not layouts.is_named(fields, "prompt", *_TARGETS):
        group = [labelled_ids(fields, limits.vocabulary)]
    elif isinstance(instances, list) and all(isinstance(i, Mapping) for i in instances):
        group = [sequence for instance in instances for sequence in _sequences({**fields, **instance}, template)]
    else:
        group = _sequences(fields, template)
    if not any(sequence.num_trained for sequence in group):
        raise Unusable("no assistant turn or labelled token")
    return limits.fit([sequence for sequence in group if sequence.num_trained])


def _has_verdict_label(fields: Mapping[str, Any]) -> bool:
    """KTO's layouts. Beside other columns, a label is more likely a class."""
    return not layouts.is_named(fields, *_TARGETS) and any(
        name in fields for name in ("messages", "conversations", "completion")
    )


def labelled_ids(fields: Mapping[str, Any], vocabulary: int) -> TokenSequence:
    sequence = TokenSequence.from_parts([], layouts.token_ids(fields, "input_ids", vocabulary))
    if layouts.is_filled(fields, "labels"):
        labels = layouts.token_ids(fields, "labels", vocabulary)
        if len(labels) != len(sequence.ids) or ((labels != -100) & (labels != sequence.ids)).any():
            raise RowError("each of the labels must be its own input id or -100. Do not shift them")
        sequence.trained &= labels != -100
    return sequence


def _sequences(fields: Mapping[str, Any], template: Template) -> Group:
    column, tools = layouts.first_column(fields, _REPLY_COLUMNS), layouts.tools_of(fields)
    chat = _chat_column(fields, has_reply=column is not None)
    named = next((name for name in _TARGETS if layouts.is_named(fields, name)), None)
    if named == "chosen" or (not named and column is None and layouts.is_filled(fields, "chosen")):
        if not layouts.is_filled(fields, "chosen"):
            raise Unusable("an empty reply")
        prompt, [reply, *_] = split_candidates(fields, [fields["chosen"]])
        return [template.raw_sequence(reply)] if isinstance(reply, str) else _turns(template, prompt, reply, tools)
    if named == "text" or (column is None and chat is None and fields.get("text") is not None):
        if fields["text"] is None:
            raise Unusable("an empty text")
        return [template.raw_sequence(layouts.text_of(fields["text"]))]

    if chat and fields[chat] and not named:  # a finished chat wins over the columns beside it
        messages = layouts.conversation(fields, layouts.prompt_value({chat: fields[chat]}))
        if column is None or messages[-1]["role"] == "assistant":
            return _turns(template, messages[:1], messages[1:], tools)
    value = layouts.prompt_value(fields)
    messages = layouts.conversation(fields, value)
    if column is None and not isinstance(value, str):
        return _turns(template, messages[:1], messages[1:], tools)
    if messages[-1]["role"] == "assistant" and len(messages) > 1:
        messages = messages[:-1]  # the reply column takes this turn's place
    if column is None and "chosen" in fields:
        raise Unusable("an empty reply")
    if column is None:
        raise RowError(
            f"no reply among the columns {layouts.listed(fields)}. "
            "Call it completion, answer, output or response, or set columns.answer=NAME"
        )
    reply = reply_messages("" if fields[column] is None else fields[column])
    if not reply[-1]["content"].strip() and "tool_calls" not in reply[-1]:
        raise Unusable("an empty reply")
    return _turns(template, messages, reply, tools)


def _chat_column(fields: Mapping[str, Any], *, has_reply: bool) -> str | None:
    """A named prompt takes a detected chat's place, unless only the chat has a reply."""
    chat = layouts.first_column(fields, ("messages", "conversations"))
    if not layouts.is_named(fields, "prompt") or (chat and fields[chat] == fields["prompt"]):
        return chat
    if has_reply:
        return None
    return "prompt" if isinstance(fields["prompt"], list) or layouts.messages_in_cell(fields["prompt"]) else chat


def _turns(template: Template, prompt: list[Message], rest: list[Message], tools: Tools) -> Group:
    """Each reply is trained after exactly the prompt that would ask for it. That is one sequence, unless the
    template rewrites earlier turns, as those that drop old reasoning do."""
    group: Group = []
    for index, message in enumerate(rest):
        if message["role"] == "assistant":
            sequence = template.reply_sequence([*prompt, *rest[:index]], message, tools)
            if group and _starts_with(sequence.ids, group[-1].ids):
                earlier = group.pop()
                sequence.trained[: len(earlier.ids)] |= earlier.trained
            group.append(sequence)
    return group


def reply_of_several_turns(
    template: Template, prompt: list[Message], rest: list[Message], tools: Tools
) -> TokenSequence:
    group = _turns(template, prompt, rest, tools)
    if not group:
        raise Unusable("an answer with no assistant turn")
    if len(group) > 1:
        raise RowError("an answer has several turns, and the chat template rewrites the earlier ones. Keep one turn")
    return group[0]


def _starts_with(ids: Ids, start: Ids) -> bool:
    return shared_length(ids, start) == len(start)
