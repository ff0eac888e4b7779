"""Finding a row's replies, and telling them from its prompt, which they may repeat or contain."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from burnish.data.cells import parse_cell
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
    has_own_labels: bool = False  # whether the row's safety labels are in the order of these replies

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
    if isinstance(value, list | Mapping) and value and not _are_text_parts(value):
        return to_messages(value, fields)
    return [{"role": "assistant", "content": "" if value is None else text_of(value)}]


def _are_text_parts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(part, Mapping) and part.get("type") == "text" for part in value)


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
    return before, [
        [first | {"content": first["content"] if is_included else start + first["content"], "prefill": start}, *rest]
        for first, *rest in replies
    ]


def read_ranking(fields: Fields, *, safety: bool = False) -> Ranking | None:
    """None if the row has no replies to compare. With `safety`, the safer reply ranks higher."""
    if (found := _answers_and_scores(fields, safety)) is None:
        return None
    answers, scores, has_own_labels = found
    if any(answer is None for answer in answers):
        raise Unusable("a missing answer")
    return Ranking(*split_answers(fields, answers), scores, has_own_labels)


def split_answers(fields: Fields, answers: list[Any]) -> tuple[Conversation | None, list[list[Message]]]:
    """The prompt, and each answer's messages. Answers may repeat the prompt, or be all that the row has."""
    answers = [unpack_cell(answer) for answer in answers]
    if all(isinstance(answer, str) for answer in answers):
        start = fields.get("prompt") if isinstance(fields.get("prompt"), str) else ""
        if start and all(answer.startswith(start) for answer in answers) and is_transcript(start):
            fields.take("prompt", "is the prompt")
            answers = _transcripts(answers)
        elif (start or not has_prompt(fields)) and all(is_transcript(start + answer) for answer in answers):
            fields.take("prompt", "is the prompt")
            answers = _transcripts([start + answer for answer in answers])
        elif all(_is_whole_chat(parse_cell(answer)) for answer in answers):  # no reply has a user's turn in it
            answers = [parse_cell(answer) for answer in answers]
        elif not any(name in fields for name in PROMPT_COLUMNS):
            return None, [reply_messages(answer) for answer in answers]
    replies = [reply_messages(answer, fields) for answer in answers]
    if all(reply[0]["role"] == "assistant" for reply in replies):
        return continued(read_opening(fields).conversation, replies)
    shared = 0
    while all(shared + 1 < len(reply) and reply[shared] == replies[0][shared] for reply in replies):
        shared += 1
    if not shared or any(reply[shared]["role"] != "assistant" for reply in replies):
        raise Unusable("answers to different prompts")
    opening = [*_earlier_turns(fields, replies[0]), *replies[0][:shared]]
    return complete(fields, opening), [reply[shared:] for reply in replies]


def _earlier_turns(fields: Fields, chat: list[Message]) -> list[Message]:
    """A prompt column of messages comes before answers that have user turns, unless they repeat it."""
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


def _is_whole_chat(value: Any) -> bool:
    return isinstance(value, list) and len(value) > 1 and are_messages(value)


def _transcripts(texts: list[str]) -> list[list[Message]]:
    """What follows the last marker that all share is one reply, even if the model wrote markers into it."""
    cut = commonprefix(texts).rfind(_ASSISTANT)
    if cut <= 0:
        raise Unusable("answers to different prompts")
    prompt = transcript_messages(texts[0][:cut])
    return [[*prompt, {"role": "assistant", "content": text[cut + len(_ASSISTANT) :].strip()}] for text in texts]


def _answers_and_scores(fields: Fields, safety: bool) -> tuple[list[Any], list[float], bool] | None:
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
    # Safety labels go with their layout, since named answers may come in another order.
    has_own_labels = "response_0" not in fields and "other_answer" not in fields
    if not named_ranking and (pair := _pair(fields)):
        return pair, [1.0, 0.0], has_own_labels
    if "responses" in fields:
        return *_scored(fields, "responses", fields.first(("scores", "rewards", "ratings", "ranks"))), has_own_labels
    if "response" in fields and "sort" in fields:  # PaddleNLP's, where a reply may go on for several turns
        answers, scores = _scored(fields, "response", "sort")
        turns = [to_messages(own, first_role="assistant") if isinstance(own, list) else own for own in answers]
        return turns, scores, has_own_labels
    return None


def _judged_pair(fields: Fields, names: tuple[str, str], verdict: str, *, first_wins: bool) -> tuple[Any, Any]:
    """`first_wins` is the verdict that favours the first."""
    flag = as_flag(fields.take(verdict, "says which answer ranks higher"))
    if flag is None:
        expected = "true or false" if first_wins else "0 or 1"
        raise RowError(f"'{verdict}' should be {expected}, but is {fields.get(verdict)!r:.40}")
    return [fields.take(name, "is an answer") for name in names], [float(flag == first_wins), float(flag != first_wins)]


def _pair(fields: Fields) -> list[Any] | None:
    for chosen, rejected in _PAIRS:
        if chosen in fields and rejected in fields:
            return [fields.take(chosen, "is the better answer"), fields.take(rejected, "is the worse answer")]
    # In ms-swift's rows, the better answer is the row's own reply.
    if (rejected_column := fields.first(("rejected_response", "rejected_messages"))) is None:
        return None
    worse = fields.take(rejected_column, "is the worse answer")
    if (chat := fields.first(CHAT_COLUMNS)) is None or is_empty(fields.get(chat)):
        return [fields.take(fields.first(REPLY_COLUMNS) or "response", "is the better answer"), worse]
    messages = to_messages(parse_cell(fields.take(chat, "is the conversation, with the better answer")), fields)
    if rejected_column == "rejected_messages" or worse is None:
        return [messages, parse_cell(worse)]
    last_question = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=0)
    return [messages, [*messages[: last_question + 1], *reply_messages(worse, fields)]]


def _scored(fields: Fields, answers_column: str, scores_column: str | None) -> tuple[list[Any], list[float]]:
    scores_column = scores_column or "scores"
    given = fields.take(answers_column, "holds the answers")
    answers, scores = parse_cell(given), parse_cell(fields.take(scores_column, "ranks the answers"))
    numeric = isinstance(scores, list) and all(type(s) in (int, float) and math.isfinite(s) for s in scores)
    if not numeric or not isinstance(answers, list) or len(answers) != len(scores):
        raise RowError(
            f"'{answers_column}' and '{scores_column}' should be lists of one length, the second of finite numbers"
        )
    if len(answers) < 2:
        raise Unusable("fewer than two answers")
    sign = -1 if scores_column == "ranks" else 1  # the lowest rank is the best
    return answers, [sign * float(score) for score in scores]
