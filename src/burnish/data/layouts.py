"""Finding a row's prompt, under the names that people use, as a `Conversation`."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from burnish.config.fields import as_list
from burnish.data.cells import Cell, parse_cell
from burnish.data.conversation import Conversation, Message, Tools
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import (
    CONTEXT_COLUMNS,
    REPEATED,
    SYSTEM_COLUMNS,
    WEIGHT_COLUMNS,
    ColumnSettings,
    Fields,
    as_flag,
    how_to_ignore,
    is_empty,
    squeezed,
)
from burnish.data.messages import are_messages, is_transcript, text_of, to_messages, transcript_messages, unpack_cell

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = (
    *("prompt", "question", "problem", "messages", "src", "conversations", "conversation"),
    *("instruction", "query", "input", "context"),
)
GOLD_COLUMNS = ("answer", "gt_answer", "ground_truth", "solution", "tgt", "target", "output", "response", "completion")
# They tell a table's header from a title, and a row from a wrapper around rows.
KNOWN_COLUMNS = frozenset(
    {*PROMPT_COLUMNS, *GOLD_COLUMNS, "system", "tools", "history", "instances", "label", "gold", "text", "content"}
    | {"input_ids", "labels", "chosen", "rejected", "responses", "scores", "rewards", "ratings", "ranks", "safe"}
    | {"other_answer", "better", "safer", "is_safe", "is_other_safe", "response_0", "response_1"}
    | {"better_response_id", "safer_response_id", "is_response_0_safe", "is_response_1_safe"}
)
# The texts that make up a prompt, in the order in which they are joined.
_PARTS = ("instruction", "prompt", "src", *CONTEXT_COLUMNS, "question", "problem", "query", "input")
_SHORT = 20  # characters. So short a text may stand inside a prompt by chance
_SHORT_QUESTION = 3  # a prompt beside a question is mostly made from it


@dataclass(frozen=True)
class Opening:
    """What a row says apart from its reply columns. It may end with an assistant's turn."""

    conversation: Conversation
    column: str
    text: str | None = None  # the prompt, where the row gives it as text

    @property
    def is_chat(self) -> bool:
        """Whether its assistant's turns are replies. In a prompt they are context."""
        return self.column in CHAT_COLUMNS


def has_prompt(fields: Fields) -> bool:
    return any(not is_empty(fields.get(name)) for name in PROMPT_COLUMNS)


def read_opening(fields: Fields, column: str | None = None, *, transcripts: bool = True) -> Opening:
    """From `column`, or else the first that is a prompt. Without `transcripts`, hh-rlhf's text stays text."""
    column = column or _prompt_column(fields)
    if column is None:
        raise RowError(
            f"no prompt among the columns {fields}. "
            "Call it prompt, question, problem, messages or src, or set columns.prompt=NAME"
        )
    value = fields.take(column, "is the conversation" if column in CHAT_COLUMNS else "is the prompt")
    value = parse_cell(value) if column in CHAT_COLUMNS else unpack_cell(value)
    if is_empty(value) and (fields.is_named("prompt") or not isinstance(value, str)):
        raise Unusable("empty prompt")
    if exchanges := _exchanges(fields, column, value):
        return Opening(complete(fields, exchanges), "messages")
    if transcripts and is_transcript(value) and value.rstrip().endswith("\n\nAssistant:"):
        return Opening(complete(fields, transcript_messages(value)[:-1]), column)
    if isinstance(value, list | Mapping):
        return Opening(complete(fields, to_messages(value, fields)), column)
    if not isinstance(value, str):
        raise RowError(f"'{fields.names[column]}' should be text or a list of messages, but is {value!r:.60}")
    if value.startswith(("[{'role'", '[{"role"')):
        fields.fates[fields.names[column]] = "is the prompt, as text: only a table's cell is read as messages"
    if not (text := _joined(fields, column, str(value))):
        raise Unusable("empty prompt")
    return Opening(complete(fields, [*_history(fields), {"role": "user", "content": text}]), column, text)


def _prompt_column(fields: Fields) -> str | None:
    """A context is the prompt only where the row has no other, even if `columns` names it."""
    column = fields.first(name for name in PROMPT_COLUMNS if name != "context")
    has_other = column is not None and (fields.is_named(column) or fields.is_filled(column))
    return column if has_other or "context" not in fields else "context"


def _exchanges(fields: Fields, column: str, value: Any) -> list[Message]:
    """PaddleNLP's `src` and `tgt` are parallel lists. In its pairs, the last prompt is still to be answered."""
    if "tgt" not in fields or fields.names[column].lower() != "src":
        return []
    prompts, replies = _texts_in(value), _texts_in(fields.get("tgt"))
    if prompts is not None and replies is None and "sort" in fields and not is_empty(fields.get("tgt")):
        replies = [text_of(fields.get("tgt"))]
    if prompts is None or replies is None or len(prompts) - len(replies) not in (0, 1):
        if prompts is not None and len(prompts) % 2 == 0:
            raise RowError("'src' and 'tgt' should be lists of one length, with an item for each exchange")
        return []  # turns that alternate
    fields.take("tgt", "holds the replies")
    weights = parse_cell(fields.get("label"))
    if isinstance(weights, list) and len(weights) == len(replies):
        fields.take("label", "says which replies are trained")
    else:
        weights = [None] * len(replies)
    turns: list[Message] = []
    for index, prompt in enumerate(prompts):
        turns.append({"role": "user", "content": prompt})
        if index < len(replies):
            turns.append({"role": "assistant", "content": replies[index], "weight": weights[index]})
    return to_messages(turns)


def _texts_in(value: Any) -> list[str] | None:
    value = parse_cell(value) if isinstance(value, Cell) else value
    is_texts = isinstance(value, list) and all(isinstance(item, str | int | float) for item in value)
    return [text_of(item) for item in value] if is_texts else None


def _joined(fields: Fields, column: str, text: str) -> str:
    """A prompt may be spread over an instruction, a context, a question and an input."""
    names = list(_PARTS)
    if fields.is_named("prompt"):  # it takes the place of the other prompts, but not of what goes with one
        names = ["prompt", *CONTEXT_COLUMNS, "input"]
        if "instruction" in fields and fields.names["instruction"] != fields.names["prompt"]:
            names.remove("input")
            for name in fields.remaining(("instruction", "input")):
                fields.take(name, "gives way to columns.prompt")
    parts = {column: text} if text.strip() else {}
    for name in fields.remaining(names):
        value = unpack_cell(fields.get(name))
        if not isinstance(value, str | int | float) and not fields.is_named(name):
            continue  # turns or a structure, which others read or refuse
        part = "\n\n".join(_leaves(value))
        is_alpaca = name == "input" and fields.names[column].lower() == "instruction"
        is_question = name in ("question", "problem", "query")
        if not is_alpaca and any(_repeats(part, other, is_question=is_question) for other in parts.values()):
            fields.take(name, REPEATED)
            continue
        fields.take(name, "follows the instruction" if is_alpaca else "joins the prompt")
        parts = {key: other for key, other in parts.items() if is_alpaca or not _repeats(other, part)} | {name: part}
    order = sorted(parts, key=lambda name: _PARTS.index(name) if name in _PARTS else 0)
    return fields.settings.separator.join(parts[name] for name in order)


def _repeats(part: str, text: str, *, is_question: bool = False) -> bool:
    part, text = squeezed(part), squeezed(text)
    is_distinctive = len(part) >= (_SHORT_QUESTION if is_question else _SHORT)
    return part in text if is_distinctive else text == part or text.endswith(f" {part}")


def _leaves(value: Any) -> Iterator[str]:
    if isinstance(value, list | Mapping):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _leaves(item)
    elif value is not None:
        yield text_of(value)


def _history(fields: Fields) -> list[Message]:
    """Alpaca's pairs, or the turns that ColossalChat calls a context."""
    for name in fields.remaining(("history", "context")):
        turns = parse_cell(fields.get(name))
        if are_messages(turns) or (name == "history" and isinstance(turns, list)):
            fields.take(name, "holds the earlier turns")
            return to_messages([turn for item in as_list(turns) for turn in as_list(item)], fields)
    return []


def complete(fields: Fields, messages: list[Message]) -> Conversation:
    """Adds what the row's other columns say of these messages: a context, a system text and tools."""
    if not messages:
        raise Unusable("empty prompt")
    leftovers = list(fields.remaining((*_PARTS, *SYSTEM_COLUMNS)))
    said = squeezed(" ".join(message["content"] for message in messages)) if leftovers else ""
    system = []
    for name in leftovers:
        value = parse_cell(fields.get(name)) if isinstance(fields.get(name), Cell) else fields.get(name)
        if name == "context" and isinstance(value, Mapping) and _filled_keys(value) <= {"system"}:  # PaddleNLP's
            fields.take(name, "holds the system text")
            system += [text_of(value[key]) for key in _filled_keys(value)]
        elif name in SYSTEM_COLUMNS and messages[0]["role"] != "system":
            system.append(text_of(fields.take(name, "is the system text")))
        elif _is_said(value, said):
            fields.take(name, REPEATED)
        elif name == "context" and fields.is_named(name):
            messages = _with_context(messages, "\n\n".join(_leaves(fields.take(name, "joins the prompt"))), fields)
    if system and messages[0]["role"] == "system":
        system, messages = [*system, messages[0]["content"]], messages[1:]
    if system:
        messages = [{"role": "system", "content": "\n\n".join(dict.fromkeys(system))}, *messages]
    return Conversation(messages, _tools(fields))


def conversation_of(prompt: str | list[Message], columns: Mapping[str, Any]) -> Conversation:
    """From a prompt and its row's other columns, as a reward is given them."""
    fields = Fields(columns, ColumnSettings())
    return complete(fields, [*_history(fields), *to_messages(prompt)] if isinstance(prompt, str) else prompt)


def _filled_keys(value: Mapping[str, Any]) -> set[str]:
    return {key for key, item in value.items() if not is_empty(item)}


def _is_said(value: Any, said: str) -> bool:
    try:
        texts = [message["content"] for message in to_messages(value)] if are_messages(value) else _leaves(value)
        return all(squeezed(text) in said for text in texts)
    except RowError:
        return False


def _with_context(messages: list[Message], context: str, fields: Fields) -> list[Message]:
    """In the first user's turn, so that every reply sees it."""
    place = next((index for index, message in enumerate(messages) if message["role"] == "user"), 0)
    joined = messages[place] | {"content": context + fields.settings.separator + messages[place]["content"]}
    return [*messages[:place], joined, *messages[place + 1 :]]


def _tools(fields: Fields) -> Tools:
    tools = []
    for name in fields.remaining(("tools", "functions")):
        given = parse_cell(fields.take(name, "defines the tools"))
        listed = [parse_cell(tool) for tool in given] if isinstance(given, list) else [given]
        if not all(isinstance(tool, dict) and isinstance(tool.get("function", tool), dict) for tool in listed):
            column = fields.names[name]
            raise RowError(f"'{column}' should be a list of JSON function definitions. {how_to_ignore(column)}")
        for tool in listed:
            function = {"parameters" if key == "input_schema" else key: value for key, value in tool.items()}
            tools.append(tool if "function" in tool else {"type": "function", "function": function})
    return tools or None


def check_weight(fields: Fields) -> None:
    """A row's weight of 1 changes nothing, and one of 0 leaves it out. `Fields.close` refuses any other."""
    for name in fields.remaining(WEIGHT_COLUMNS):
        if (is_trained := as_flag(fields.get(name))) is not None:
            fields.take(name, "says whether the row is trained")
            if not is_trained:
                raise Unusable("a weight of 0")
    if "is_system" in fields and as_flag(fields.get("is_system")) is False:
        fields.take("is_system", "is false")


def is_marked_wrong(fields: Fields) -> bool:
    """Like `is_undesirable`, for a method that leaves the label to its rewards."""
    return as_flag(fields.get("kto_tag")) is False or str(fields.get("label")).strip().lower() == "false"


def is_undesirable(fields: Fields) -> bool:
    """KTO's verdict on the reply. Beside other columns than KTO's, a label is a class."""
    is_kto = "completion" in fields or any(name in fields for name in CHAT_COLUMNS)
    for name in fields.remaining(("kto_tag", "label") if is_kto or fields.is_named("label") else ("kto_tag",)):
        value, column = fields.get(name), fields.names[name]
        is_word = str(value).strip().lower() in ("true", "false")
        if (verdict := as_flag(value)) is None:
            continue
        if is_word or name == "kto_tag" or fields.is_named(name):
            fields.take(name, "says whether the reply is desirable")
            return not verdict
        if not verdict:
            raise RowError(
                f"'{column}' is 0, which may be a class or may mark an undesirable reply. "
                f"Set columns.label={column} to drop such rows, or columns.ignore=[{column}] to train on them"
            )
    return False
