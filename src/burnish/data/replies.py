"""Finding a row's replies, and telling them from its prompt, which they may repeat or contain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from burnish.data.cells import are_objects, parse_cell
from burnish.data.conversation import Conversation, Message
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import Fields, as_flag, is_empty
from burnish.data.layouts import CHAT_COLUMNS, PROMPT_COLUMNS, complete, has_prompt, read_opening
from burnish.data.messages import are_messages, is_transcript, text_of, to_messages, transcript_messages, unpack_cell

# A worked solution comes before a bare answer.
REPLY_COLUMNS = ("completion", "output", "response", "solution", "answer", "tgt", "target", "gold")
_PAIR, _RANKING = ("chosen", "rejected"), ("responses", "scores")
_PAIRS = (_PAIR, ("chosen_response", "rejected_response"), ("preferred_output", "non_preferred_output"))
_ASSISTANT = "\n\nAssistant:"


@dataclass(frozen=True)
class Ranking:
    """Replies to one prompt. Where they are plain texts with no prompt, `prompt` is None."""

    prompt: Conversation | None
    replies: list[list[Message]]
    scores: list[float]  # higher is better
    labels_apply: bool = False  # whether the row's safety labels are in the order of these replies

    @property
    def best(self) -> list[Message]:
        return self.replies[self.scores.index(max(self.scores))]


def reply_messages(value: Any, fields: Fields | None = None) -> list[Message]:
    """A reply as text, one message or several."""
    value = unpack_cell(value)
    if isinstance(value, list) and value and not isinstance(value[0], Mapping):
        if any(item != value[0] for item in value):
            raise RowError(
                f"a reply is the list {value!r:.60}, and only one can be trained. "
                "Give each a row, or choose one with a data.layout function"
            )
        value = value[0]
    are_text_parts = are_objects(value) and all(part.get("type") == "text" for part in value)
    if isinstance(value, list | Mapping) and value and not are_text_parts:
        return to_messages(value, fields)
    return [{"role": "assistant", "content": "" if value is None else text_of(value)}]


def continued(prompt: Conversation, replies: list[list[Message]]) -> tuple[Conversation, list[list[Message]]]:
    """A prompt that ends with an assistant's turn either repeats a reply, or starts each reply for the model."""
    last = prompt.messages[-1]
    if last["role"] != "assistant" or len(prompt.messages) == 1:
        return prompt, replies
    before, start = prompt.without_last(), last["content"]
    if any(reply[-1] == last for reply in replies):
        return before, replies
    if last.keys() & {"tool_calls", "reasoning_content"}:
        raise RowError("the prompt ends with an assistant's call or reasoning. Move that into the reply")
    is_included = all(reply[0]["content"].startswith(start) for reply in replies)
    lead = "" if is_included else start
    return before, [[first | {"content": lead + first["content"], "prefill": start}, *rest] for first, *rest in replies]


def read_ranking(fields: Fields, *, safety: bool = False) -> Ranking | None:
    """None if the row has no replies to compare. With `safety`, the safer reply ranks higher."""
    if (found := _completions_and_scores(fields, safety)) is None:
        return None
    completions, scores, labels_apply = found
    if any(completion is None for completion in completions):
        raise Unusable("a missing completion")
    return Ranking(*split_completions(fields, completions), scores, labels_apply)


def split_completions(fields: Fields, completions: list[Any]) -> tuple[Conversation | None, list[list[Message]]]:
    """The prompt, and each completion's messages. Completions may repeat the prompt, or be all that the row has."""
    completions = [unpack_cell(completion) for completion in completions]
    if all(isinstance(completion, str) for completion in completions):
        start = fields.get("prompt") if isinstance(fields.get("prompt"), str) else ""
        if start and all(completion.startswith(start) for completion in completions) and is_transcript(start):
            fields.take("prompt", "is the prompt")
            completions = _transcripts(completions)
        elif (start or not has_prompt(fields)) and all(is_transcript(start + completion) for completion in completions):
            fields.take("prompt", "is the prompt")
            completions = _transcripts([start + completion for completion in completions])
        elif all(map(_is_whole_chat, completions)):  # no reply has a user's turn in it
            completions = [parse_cell(completion) for completion in completions]
        elif not any(name in fields for name in PROMPT_COLUMNS):
            return None, [reply_messages(completion) for completion in completions]
    replies = [reply_messages(completion, fields) for completion in completions]
    if all(reply[0]["role"] == "assistant" for reply in replies):
        return continued(read_opening(fields).conversation, replies)
    shared = 0
    while all(shared + 1 < len(reply) and reply[shared] == replies[0][shared] for reply in replies):
        shared += 1
    if not shared or any(reply[shared]["role"] != "assistant" for reply in replies):
        raise Unusable("completions to different prompts")
    opening = [*_earlier_turns(fields, replies[0]), *replies[0][:shared]]
    return complete(fields, opening), [reply[shared:] for reply in replies]


def _earlier_turns(fields: Fields, chat: list[Message]) -> list[Message]:
    """A prompt column of messages comes before completions that have user turns, unless they repeat it."""
    value = unpack_cell(fields.get("prompt"))
    if "prompt" not in fields.remaining(["prompt"]) or not are_messages(value):
        return []
    turns = to_messages(value, fields)
    while turns and turns[-1] in chat:
        turns.pop()
    if not turns or chat[0]["role"] == "system" or turns[-1]["role"] == "user":
        return []
    fields.take("prompt", "holds the earlier turns")
    return turns


def _is_whole_chat(text: str) -> bool:
    value = parse_cell(text)
    return isinstance(value, list) and len(value) > 1 and are_messages(value)


def _transcripts(texts: list[str]) -> list[list[Message]]:
    """What follows the last marker that all share is one reply, even if the model wrote markers into it."""
    cut = commonprefix(texts).rfind(_ASSISTANT)
    if cut <= 0:
        raise Unusable("completions to different prompts")
    prompt = transcript_messages(texts[0][:cut])
    return [[*prompt, {"role": "assistant", "content": text[cut + len(_ASSISTANT) :].strip()}] for text in texts]


def _completions_and_scores(fields: Fields, safety: bool) -> tuple[list[Any], list[float], bool] | None:
    named_pair, named_ranking = fields.is_named(*_PAIR), fields.is_named(*_RANKING)
    if named_pair and named_ranking:
        raise RowError("columns names both a pair and a ranking. Keep chosen and rejected, or responses and scores")
    needed = _PAIR if named_pair else ("responses",) if named_ranking else ()
    if missing := [name for name in needed if name not in fields]:
        raise RowError(f"no '{missing[0]}' among the columns {fields}. Set columns.{missing[0]}=NAME")
    if not needed and "response_0" in fields and "response_1" in fields:
        verdict = "safer_response_id" if safety else "better_response_id"
        return *_judged_pair(fields, ("response_0", "response_1"), verdict, first_wins=False), True
    if not needed and "answer" in fields and "other_answer" in fields:
        return *_judged_pair(fields, ("answer", "other_answer"), "safer" if safety else "better", first_wins=True), True
    # Safety labels go with their row format, since named completions may come in another order.
    labels_apply = "response_0" not in fields and "other_answer" not in fields
    if not named_ranking and (pair := _pair(fields)):
        return pair, [1.0, 0.0], labels_apply
    if "responses" in fields:
        return *_scored(fields, "responses", fields.first(("scores", "rewards", "ratings", "ranks"))), labels_apply
    if "response" in fields and "sort" in fields:  # PaddleNLP's, where a reply may go on for several turns
        replies, scores = _scored(fields, "response", "sort")
        turns = [to_messages(reply, first_role="assistant") if isinstance(reply, list) else reply for reply in replies]
        return turns, scores, labels_apply
    return None


def _judged_pair(fields: Fields, names: tuple[str, str], verdict: str, *, first_wins: bool) -> tuple[Any, Any]:
    """`first_wins` is the verdict that favours the first."""
    flag = as_flag(fields.take(verdict, "says which completion ranks higher"))
    if flag is None:
        expected = "true or false" if first_wins else "0 or 1"
        raise RowError(f"'{verdict}' should be {expected}, but is {fields.get(verdict)!r:.40}")
    scores = [1.0, 0.0] if flag == first_wins else [0.0, 1.0]
    return [fields.take(name, "is a completion") for name in names], scores


def _pair(fields: Fields) -> list[Any] | None:
    for chosen, rejected in _PAIRS:
        if chosen in fields and rejected in fields:
            return [fields.take(chosen, "is the better completion"), fields.take(rejected, "is the worse completion")]
    # In ms-swift's rows, the better completion is the row's own reply.
    if (rejected_column := fields.first(("rejected_response", "rejected_messages"))) is None:
        return None
    worse = fields.take(rejected_column, "is the worse completion")
    if (chat := fields.first(CHAT_COLUMNS)) is None or is_empty(fields.get(chat)):
        return [fields.take(fields.first(REPLY_COLUMNS) or "response", "is the better completion"), worse]
    messages = to_messages(parse_cell(fields.take(chat, "is the conversation, with the better completion")), fields)
    if rejected_column == "rejected_messages" or worse is None:
        return [messages, parse_cell(worse)]
    last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [messages, [*messages[: last_question + 1], *reply_messages(worse, fields)]]


def _scored(fields: Fields, column: str, scores_column: str | None) -> tuple[list[Any], list[float]]:
    scores_column = scores_column or "scores"
    given = fields.take(column, "holds the completions")
    completions, scores = parse_cell(given), parse_cell(fields.take(scores_column, "ranks the completions"))
    numeric = isinstance(scores, list) and all(type(s) in (int, float) and math.isfinite(s) for s in scores)
    if not numeric or not isinstance(completions, list) or len(completions) != len(scores):
        raise RowError(f"'{column}' and '{scores_column}' should be lists of one length, the second of finite numbers")
    if len(completions) < 2:
        raise Unusable("fewer than two completions")
    sign = -1 if scores_column == "ranks" else 1  # the lowest rank is the best
    return completions, [sign * float(score) for score in scores]
