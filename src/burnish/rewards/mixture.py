"""The `reward` setting as one weighted sum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from burnish.config.functions import load_function, refuse_placeholder
from burnish.config.sections import RewardPart
from burnish.errors import InputError, suggest
from burnish.rewards.base import Answer, Scorer, Verdict
from burnish.rewards.extraction import last_box, tagged_answer
from burnish.rewards.functions import FunctionScorer
from burnish.rewards.rules import MathRule, NumberRule

RULES = ("boxed", "number", "think_answer")
_RULE_SECONDS, _FUNCTION_SECONDS = 5.0, 300.0


@dataclass(frozen=True)
class Score:
    total: float | None  # None if scoring failed. A failure is never a zero.
    parts: dict[str, float | None]
    error: str | None = None
    no_answer: bool = False


class Reward:
    def __init__(self, parts: Sequence[RewardPart], placement: Mapping[str, Any] | None = None) -> None:
        """`placement` has the config keys that say where and how a reward model runs."""
        self._parts: dict[str, tuple[float, Scorer]] = {}
        for part in parts:
            name, scorer = _build(part, placement or {})
            name = part.name or name
            self._parts[f"{name}_{len(self._parts) + 1}" if name in self._parts else name] = part.weight, scorer

    def check(self, rows: Iterable[tuple[str, Mapping[str, Any]]], *, every_row: bool = True) -> None:
        """Refuses data of which any row, or without `every_row` all, cannot be scored. Rows are (place, columns)."""
        rows = list(rows)
        for name, (_, scorer) in self._parts.items():
            objections = [(where, text) for where, columns in rows if (text := scorer.objection(columns))]
            if objections and (every_row or len(objections) == len(rows)):
                raise InputError(f"{objections[0][0]}: for the reward {name}, {objections[0][1]}.")
            if rows and isinstance(scorer, FunctionScorer) and (missing := set(scorer.required) - scorer.columns):
                given = ", ".join(["prompts", "completions", "completion_ids", *sorted(scorer.columns)])
                raise InputError(f"The reward {name} needs '{min(missing)}', which is no column. It can take: {given}.")

    def load(self) -> None:
        for _, scorer in self._parts.values():
            scorer.load()

    def score(self, answers: Sequence[Answer]) -> list[Score]:
        verdicts = [scorer.score(answers) for _, scorer in self._parts.values()]
        return [self._combine(dict(zip(self._parts, row, strict=True))) for row in zip(*verdicts, strict=True)]

    def _combine(self, verdicts: dict[str, Verdict]) -> Score:
        parts = {name: verdict.value for name, verdict in verdicts.items()}
        if errors := [f"{name}: {verdict.error}" for name, verdict in verdicts.items() if verdict.error]:
            return Score(None, parts, errors[0])
        weighted = [self._parts[name][0] * value for name, value in parts.items() if value is not None]
        if not weighted or not math.isfinite(sum(weighted)):
            return Score(None, parts, "the sum is not finite" if weighted else "every reward returned None")
        return Score(sum(weighted), parts, no_answer=any(verdict.no_answer for verdict in verdicts.values()))

    def close(self) -> None:
        for _, scorer in self._parts.values():
            scorer.close()


def _build(part: RewardPart, placement: Mapping[str, Any]) -> tuple[str, Scorer]:
    source = part.source
    if part.marker and source != "number":
        raise InputError("reward.marker belongs to the reward number. Remove it.")
    is_model = isinstance(source, str) and source.startswith("model:")
    if part.timeout and (is_model or source == "number"):
        raise InputError(f"reward.timeout: the reward {source} cannot hang, and takes no time limit. Remove it.")
    if source == "number":
        return "number", NumberRule(part.marker)
    if is_model:
        from burnish.rewards.models import ModelScorer  # imports torch, which rules do not need

        return "model", ModelScorer(str(source).removeprefix("model:"), dict(placement))
    if source in RULES:
        return str(source), MathRule(last_box if source == "boxed" else tagged_answer, part.timeout or _RULE_SECONDS)
    if isinstance(source, str):
        refuse_placeholder(source, "reward")
        if source.startswith(("http://", "https://")):
            raise InputError("reward: this version has no client for reward servers. Call yours from file.py:function.")
        if ".py" not in source:
            raise InputError(
                f"reward: '{source}' is unknown. {suggest(source, [*RULES, 'model:PATH', 'file.py:function'])}"
            )
    scorer = FunctionScorer(load_function(source, "reward"), part.timeout or _FUNCTION_SECONDS)
    return scorer.name, scorer
