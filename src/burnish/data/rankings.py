"""Preference rows to groups of scored sequences. A pair is a ranking of two."""

import re
from dataclasses import dataclass, field
from os.path import commonprefix

import torch

from burnish.data.cells import parse_cell
from burnish.data.conversation import Conversation, Message
from burnish.data.errors import RowError, Unusable
from burnish.data.fields import Fields, as_flag, how_to_ignore
from burnish.data.groups import Group, TokenSequence, ordered_pairs
from burnish.data.layouts import check_weight
from burnish.data.records import Limits, Record, prompt_tokens_as_text
from burnish.data.replies import Ranking, read_ranking
from burnish.data.template import Template
from burnish.data.token_ids import labelled_ids
from burnish.data.tree import shared_length

_FORMATS = (
    "chosen and rejected; responses and scores; response_0, response_1 and better_response_id; "
    "answer, other_answer and better; messages and rejected_response; response and sort; "
    "or chosen_input_ids and rejected_input_ids. columns.chosen and the like name other columns"
)
_SENTENCE_END = re.compile(r"(?<=[.?!:])\s|(?<=[\n\u3002\uff1f\uff01])")


@dataclass(frozen=True)
class RankingReader:
    template: Template = field(repr=False)
    limits: Limits
    whole_text: bool = False  # a scorer reads the conversation as the template closes it, not up to the stop token
    cost: bool = False  # the less safe completion ranks higher
    candidates: int | None = None
    keep_ties: bool = False

    def __call__(self, fields: Fields) -> Record:
        check_weight(fields)
        ids_column = fields.first(("chosen_input_ids", "chosen_ids"))
        if ids_column and fields.is_filled(ids_column) and not fields.is_named("chosen", "rejected", "responses"):
            group, scores, labels_apply = self._from_ids(fields, ids_column), [1.0, 0.0], True
            user_texts = prompt_tokens_as_text(group[0])
        elif ranking := read_ranking(fields, safety=self.cost):
            group, user_texts = self._from_text(ranking)
            scores, labels_apply = ranking.scores, ranking.labels_apply
        else:
            raise RowError(f"no completions to compare among the columns {fields}. Give {_FORMATS}")
        for sequence, score in zip(group, scores, strict=False):
            sequence.score = 1 - score if self.cost else score
        if self.cost:
            for sequence, safe in zip(group, _safety_labels(fields, len(group), labels_apply), strict=True):
                sequence.attached["unsafe"] = torch.tensor(not safe)
        if self.whole_text and any(as_flag(fields.get(name)) is not False for name in fields.remaining(["margin"])):
            raise RowError(f"the column 'margin' is not supported. {how_to_ignore('margin')}")
        fields.close(trains_replies=True)
        return Record.of_group(self._fitted(group), user_texts, group)

    def _fitted(self, group: Group) -> Group:
        if not all(sequence.num_trained for sequence in group):
            raise Unusable("a completion with no tokens")
        tied = len({sequence.score for sequence in group}) == 1
        if tied and not self.keep_ties:
            raise Unusable("completions that are all tied")
        if not tied and not ordered_pairs(group):
            raise Unusable("identical completions")
        fitted = self.limits.fit(group)
        if len(fitted) < len(group) or not (tied or ordered_pairs(fitted)):
            raise Unusable(f"completions that are identical within max_length={self.limits.max_length}")
        return fitted

    def _from_text(self, ranking: Ranking) -> tuple[Group, list[str]]:
        prompt, replies = ranking.prompt, ranking.replies[: self.candidates]
        if prompt is None:
            texts = [reply[0]["content"] for reply in replies]
            *sentences, rest = _SENTENCE_END.split(commonprefix(texts))  # the rest may be the start of a completion
            return _after_shared_start([self.template.raw_sequence(text) for text in texts]), sentences or [rest]
        if self.whole_text:
            return [self.template.closed_sequence(prompt, reply) for reply in replies], prompt.user_texts
        return [self._sequence(prompt, reply) for reply in self.template.after_one_prompt(replies)], prompt.user_texts

    def _sequence(self, prompt: Conversation, reply: list[Message]) -> TokenSequence:
        group = self.template.dialogue(prompt.followed_by(reply), len(prompt.messages))
        if not group:
            raise Unusable("a completion with no assistant turn")
        if len(group) > 1:
            raise RowError("a completion has several turns, and the chat template rewrites the earlier ones. Keep one")
        return group[0]

    def _from_ids(self, fields: Fields, chosen: str) -> Group:
        prompt, rejected = (chosen.replace("chosen", name) for name in ("prompt", "rejected"))
        if rejected not in fields:
            raise RowError(f"there is '{chosen}' but no '{rejected}'")
        vocabulary = self.limits.vocabulary
        start = labelled_ids(fields, vocabulary, prompt)[0].ids.tolist() if fields.get(prompt) else []
        sides = [labelled_ids(fields, vocabulary, side, start) for side in (chosen, rejected)]
        group = [sequence for sequence, _ in sides]
        return group if start or all(is_masked for _, is_masked in sides) else _after_shared_start(group)


def _after_shared_start(group: Group) -> Group:
    """With no prompt given, it is what all sides start with. Each side keeps a target."""
    shared = min(min(shared_length(group[0].ids, sequence.ids), len(sequence.ids) - 1) for sequence in group)
    for sequence in group:
        sequence.trained[:shared] = False
    return group


def _safety_labels(fields: Fields, count: int, labels_apply: bool) -> list[bool]:
    fate = "says which completions are safe"
    labels = parse_cell(fields.take("safe", fate))
    if labels is None and labels_apply:
        is_pku = "is_other_safe" not in fields
        names = [f"is_response_{index}_safe" for index in range(count)] if is_pku else ["is_safe", "is_other_safe"]
        labels = [fields.take(name, fate) for name in names]
    flags = [as_flag(label) for label in labels] if isinstance(labels, list) else []
    if len(flags) != count or None in flags:
        raise RowError(
            "a cost model needs is_response_0_safe and is_response_1_safe, or a list 'safe', of true or false. "
            "Completions that columns names need the list"
        )
    return [bool(flag) for flag in flags]
