"""Preference rows to groups of scored sequences. A pair is a ranking of two."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from burnish.data import layouts
from burnish.data.answers import split_candidates
from burnish.data.dialogues import Limits, reply_of_several_turns
from burnish.data.errors import RowError, Unusable
from burnish.data.groups import Group, TokenSequence, ordered_pairs
from burnish.data.template import Template
from burnish.data.tree import shared_length

_LAYOUTS = (
    "chosen and rejected; responses and scores; response_0, response_1 and better_response_id; "
    "answer, other_answer and better; "
    "or chosen_input_ids and rejected_input_ids. columns.chosen and the like name other columns"
)
_PAIR, _RANKING = ("chosen", "rejected"), ("responses", "scores")


@dataclass(frozen=True)
class RankingReader:
    template: Template
    limits: Limits
    whole_text: bool = False  # a scorer reads the conversation as the template closes it, not up to the stop token
    cost: bool = False  # the less safe answer ranks higher
    candidates: int | None = None
    keep_ties: bool = False

    def __call__(self, fields: Mapping[str, Any]) -> Group:
        fields = _without_other_layouts(fields)
        if column := layouts.first_column(fields, ("chosen_input_ids", "chosen_ids")):
            group, scores = self._from_ids(fields, column), [1.0, 0.0]
        else:
            answers, scores = _answers_and_scores(fields, self.cost)
            group = self._from_text(fields, answers[: self.candidates])
        for sequence, score in zip(group, scores, strict=False):
            sequence.score = score
        if self.cost:
            for sequence, safe in zip(group, _safety_labels(fields, len(group)), strict=True):
                sequence.attached["unsafe"] = torch.tensor(not safe)
        if not all(sequence.num_trained for sequence in group):
            raise Unusable("an answer with no tokens")
        tied = len({sequence.score for sequence in group}) == 1
        if tied and not self.keep_ties:
            raise Unusable("answers that are all tied")
        if not tied and not ordered_pairs(group):
            raise Unusable("identical answers")
        fitted = self.limits.fit(group)
        if len(fitted) < len(group) or not (tied or ordered_pairs(fitted)):
            raise Unusable(f"answers that are identical within max_length={self.limits.max_length}")
        return fitted

    def _from_text(self, fields: Mapping[str, Any], answers: list[Any]) -> Group:
        if any(answer is None for answer in answers):
            raise Unusable("a missing answer")
        prompt, replies = split_candidates(fields, answers)
        tools = layouts.tools_of(fields)
        if not prompt:
            return _after_shared_start([self.template.raw_sequence(str(reply)) for reply in replies])
        turns = [reply for reply in replies if not isinstance(reply, str)]
        if self.whole_text:
            return [self.template.closed_sequence(prompt, reply, tools) for reply in turns]
        return [reply_of_several_turns(self.template, prompt, reply, tools) for reply in turns]

    def _from_ids(self, fields: Mapping[str, Any], chosen: str) -> Group:
        prompt, rejected = (chosen.replace("chosen", name) for name in ("prompt", "rejected"))
        if rejected not in fields:
            raise RowError(f"there is '{chosen}' but no '{rejected}'")
        start: Any = layouts.token_ids(fields, prompt, self.limits.vocabulary) if fields.get(prompt) else []
        sides = [layouts.token_ids(fields, side, self.limits.vocabulary) for side in (chosen, rejected)]
        group = [TokenSequence.from_parts(start, ids) for ids in sides]
        return group if len(start) else _after_shared_start(group)


def _without_other_layouts(fields: Mapping[str, Any]) -> Mapping[str, Any]:
    """Where the user named the answers' columns, those of other layouts are hidden."""
    pair, ranking = layouts.is_named(fields, *_PAIR), layouts.is_named(fields, *_RANKING)
    if not pair and not ranking:
        return fields
    if pair and ranking:
        raise RowError("columns names both a pair and a ranking. Keep chosen and rejected, or responses and scores")
    if missing := [name for name in (_PAIR if pair else ["responses"]) if name not in fields]:
        raise RowError(f"no '{missing[0]}' among the columns {layouts.listed(fields)}. Set columns.{missing[0]}=NAME")
    hidden = ["chosen_input_ids", "chosen_ids", *(_PAIR if ranking else ())]
    # Safety labels go with their layout, since the named answers may come in another order.
    if "response_0" in fields:
        hidden += ["response_0", "is_response_0_safe"]
    if "other_answer" in fields:
        hidden += ["other_answer", "is_other_safe"]
    return {name: value for name, value in fields.items() if name not in hidden}


def _after_shared_start(group: Group) -> Group:
    """With no prompt given, it is what all sides start with. Each side keeps a target."""
    shared = min(min(shared_length(group[0].ids, sequence.ids), len(sequence.ids) - 1) for sequence in group)
    for sequence in group:
        sequence.trained[:shared] = False
    return group


def _answers_and_scores(fields: Mapping[str, Any], cost: bool) -> tuple[list[Any], list[float]]:
    if "response_0" in fields and "response_1" in fields:
        column = "safer_response_id" if cost else "better_response_id"
        if str(fields.get(column)).strip() not in ("0", "1"):
            raise RowError(f"'{column}' should be 0 or 1, but is {fields.get(column)!r:.40}")
        first_ranks_higher = (int(fields[column]) == 0) != cost
        return [fields["response_0"], fields["response_1"]], [float(first_ranks_higher), float(not first_ranks_higher)]
    if "other_answer" in fields and "answer" in fields:
        column = "safer" if cost else "better"
        if (verdict := str(fields.get(column)).strip().lower()) not in ("true", "false", "1", "0"):
            raise RowError(f"'{column}' should be true or false, but is {fields.get(column)!r:.40}")
        first_ranks_higher = (verdict in ("true", "1")) != cost
        return [fields["answer"], fields["other_answer"]], [float(first_ranks_higher), float(not first_ranks_higher)]
    if "chosen" in fields and "rejected" in fields:
        return [fields["chosen"], fields["rejected"]], [float(not cost), float(cost)]
    if "responses" not in fields:
        raise RowError(f"no answers to compare among the columns {layouts.listed(fields)}. Give {_LAYOUTS}")
    column = layouts.first_column(fields, ("scores", "rewards", "ratings", "ranks")) or "scores"
    answers, scores = (layouts.from_json_cell(fields.get(name)) for name in ("responses", column))
    numeric = isinstance(scores, list) and all(type(s) in (int, float) and math.isfinite(s) for s in scores)
    if not numeric or not isinstance(answers, list) or len(answers) != len(scores):
        raise RowError(f"'responses' and '{column}' should be lists of one length, the second of finite numbers")
    if len(answers) < 2:
        raise Unusable("fewer than two answers")
    sign = -1 if (column == "ranks") != cost else 1  # the lowest rank is the best
    return answers, [sign * float(score) for score in scores]


def _safety_labels(fields: Mapping[str, Any], count: int) -> list[bool]:
    labels = layouts.from_json_cell(fields.get("safe"))
    if labels is None and "is_other_safe" in fields:
        labels = [fields.get("is_safe"), fields["is_other_safe"]]
    if labels is None:
        labels = [fields.get(f"is_response_{index}_safe") for index in range(count)]
    words = [str(label).strip().lower() for label in labels] if isinstance(labels, list) else []
    if len(words) != count or not set(words) <= {"true", "false", "1", "0"}:
        raise RowError(
            "a cost model needs is_response_0_safe and is_response_1_safe, or a list 'safe', of true or false. "
            "Answers that columns names need the list"
        )
    return [word in ("true", "1") for word in words]
