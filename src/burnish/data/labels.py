"""Rows whose completion is marked desirable or undesirable, for KTO. A desirable sequence has a positive score."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from burnish.config.methods import Kto
from burnish.data.dialogues import read_dialogue
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import Fields, is_empty
from burnish.data.groups import Group, TokenSequence
from burnish.data.layouts import check_weight
from burnish.data.rankings import RankingReader
from burnish.data.records import Limits, Record, prompt_tokens_as_text
from burnish.data.replies import read_ranking
from burnish.data.template import Template
from burnish.data.token_ids import labelled_ids
from burnish.errors import InputError
from burnish.observe.terminal import logger

_WORDS = (
    *(("true", "false"), ("t", "f"), ("yes", "no"), ("y", "n"), ("good", "bad"), ("desirable", "undesirable")),
    *(("up", "down"), ("thumbsup", "thumbsdown"), ("upvote", "downvote"), ("like", "dislike"), ("👍", "👎")),
    *(("positive", "negative"), ("chosen", "rejected"), ("accepted", "rejected"), ("correct", "incorrect")),
)
_SCORES = {word: score for pair in _WORDS for word, score in zip(pair, (1.0, 0.0), strict=True)}
_DECORATION = dict.fromkeys(map(ord, " _-\ufe0f🏻🏼🏽🏾🏿"))
_MOST_DESIRABLE_WEIGHT = 4 / 3  # of the undesirable completions' total weight, as KTO's paper advises


@dataclass(frozen=True)
class LabelReader:
    template: Template = field(repr=False)
    limits: Limits
    transcripts: bool = True

    def __call__(self, fields: Fields) -> Record:
        column = fields.first(("label", "kto_tag"))
        if not fields.is_named("label") and _compares_completions(fields):
            return self._pair(fields)
        if column is None:
            raise RowError(
                f"no label among the columns {fields}. "
                "Call it label or set columns.label=NAME, or give pairs in chosen and rejected"
            )
        check_weight(fields)
        score = _score(fields, column)
        sequence, user_texts = self._completion(fields)
        fields.close(trains_replies=True)
        if not sequence.num_trained:
            raise Unusable("a completion with no tokens")
        group = [replace(sequence, score=score)]
        return Record.of_group(self.limits.fit(group), user_texts, group)

    def _pair(self, fields: Fields) -> Record:
        record = RankingReader(self.template, self.limits)(fields)
        if len(record.value) > 2:
            raise RowError(
                f"the row ranks {len(record.value)} completions, which does not say which are desirable. "
                "Give each a row with a label, or use method=dpo"
            )
        best = max(sequence.score for sequence in record.value)
        return replace(record, value=[replace(s, score=float(s.score == best)) for s in record.value])

    def _completion(self, fields: Fields) -> tuple[TokenSequence, list[str]]:
        if fields.is_filled("input_ids") and not fields.is_named("prompt", "answer"):
            sequence, is_masked = labelled_ids(fields, self.limits.vocabulary)
            if not is_masked:
                raise RowError("nothing says where the prompt of input_ids ends. Add labels or completion_mask")
            return sequence, prompt_tokens_as_text(sequence)
        dialogue = read_dialogue(fields, transcripts=self.transcripts)
        if isinstance(dialogue, str):
            raise RowError(
                f"no prompt and completion among the columns {fields}. Set columns.prompt and columns.answer"
            )
        conversation, first = dialogue.conversation, dialogue.first
        if first == 1 and not fields.is_taken("completion"):  # a chat's label judges only its last reply
            first = 1 + max((at for at, turn in enumerate(conversation.messages) if turn["role"] == "user"), default=0)
        group = self.template.dialogue(conversation, first)
        if not group:
            raise Unusable("a completion with no assistant turn")
        if len(group) > 1:
            raise RowError("a completion has several turns, and the chat template rewrites the earlier ones. Keep one")
        return group[0], conversation.user_texts


def _compares_completions(fields: Fields) -> bool:
    """A table of both kinds of row gives each all of the columns, so those that are filled decide."""
    if any(fields.remaining(("label", "kto_tag"))) and not any(fields.remaining(("chosen", "chosen_input_ids"))):
        return False
    if any(fields.remaining(("chosen_input_ids", "chosen_ids"))):
        return True
    return read_ranking(Fields(fields.row, fields.settings)) is not None


def _score(fields: Fields, column: str) -> float:
    """1, or for an undesirable completion 0 or -1, as the row has it."""
    value = fields.take(column, "says whether the completion is desirable")
    text = str(value).strip().lower()
    if is_empty(value) or text in ("nan", "null", "none"):
        raise Unusable("no label")
    if (number := text.removeprefix("+").removesuffix(".0")) in ("1", "0", "-1"):
        return float(number)
    if (score := _SCORES.get(text.translate(_DECORATION))) is None:
        raise RowError(
            f"'{fields.names[column]}' is {value!r:.40}, and should say whether the completion is desirable: true or "
            "false, 1 or 0, 1 or -1, yes or no, good or bad, up or down. A data.layout function can convert ratings"
        )
    return score


def check_labels(data: Iterable[Group], settings: Kto) -> None:
    counts = Counter(sequence.score for group in data for sequence in group)
    if counts[0] and counts[-1]:
        raise InputError(
            f"data: {counts[-1]} labels are -1 and {counts[0]} are 0 or false, so 0 may mean no verdict. "
            "Remove the neutral rows, or write every undesirable one the same way."
        )
    desirable, undesirable = counts[1], counts[0] + counts[-1]
    if not (desirable and undesirable):
        kind = "desirable" if desirable else "undesirable"
        logger.warning(f"every completion is {kind}, so KTO has nothing to set them against. Check the labels.")
        return
    even = undesirable * settings.undesirable_weight / desirable
    if not 0.9 * even <= settings.desirable_weight <= 1.1 * _MOST_DESIRABLE_WEIGHT * even:
        logger.warning(
            f"{desirable} completions are desirable and {undesirable} are not. To balance them, "
            f"set kto.desirable_weight between {even:.3g} and {_MOST_DESIRABLE_WEIGHT * even:.3g}."
        )


def prompt_length(sequence: TokenSequence) -> int:
    return int(np.argmax(sequence.trained))


def longest_mismatch(groups: Iterable[Group]) -> int:
    """The longest prompt with the longest completion."""
    prompt = completion = 0
    for sequence in (sequence for group in groups for sequence in group):
        start = prompt_length(sequence)
        prompt, completion = max(prompt, start), max(completion, len(sequence.ids) - start)
    return prompt + completion


def mismatched(groups: list[Group], max_length: int) -> list[Group]:
    """For each sequence, its prompt with the completion of the nearest row before it that has another prompt.

    The first row follows the last. Where all have one prompt, every group is empty.
    """
    prompts = [group[0].ids[: prompt_length(group[0])].tobytes() for group in groups]
    found = []
    for index, group in enumerate(groups):
        earlier = range(index - 1, index - len(groups), -1)
        donors = next((groups[other] for other in earlier if prompts[other] != prompts[index]), [])
        joined = [_joined(own, donors[place % len(donors)]) for place, own in enumerate(group) if donors]
        found.append([sequence.cut(max_length) for sequence in joined])
    return found


def _joined(asked: TokenSequence, answered: TokenSequence) -> TokenSequence:
    end, start = prompt_length(asked), prompt_length(answered)
    ids = np.concatenate([asked.ids[:end], answered.ids[start:]])
    return TokenSequence(ids, np.concatenate([asked.trained[:end], answered.trained[start:]]))
