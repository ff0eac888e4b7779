"""The `reward` setting as one weighted sum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

from burnish.config.functions import load_function, refuse_placeholder
from burnish.config.rewards import RewardPart
from burnish.errors import InputError, suggest
from burnish.observe.terminal import note
from burnish.rewards.base import Answer, Scorer, Verdict
from burnish.rewards.extraction import last_box, tagged_answer
from burnish.rewards.functions import FunctionScorer
from burnish.rewards.rules import MathRule, NumberRule

if TYPE_CHECKING:
    from burnish.config.schema import Config
    from burnish.parallel.mesh import Axis

RULES = ("boxed", "number", "think_answer")
DOES_NOT_APPLY = "every reward returned None"
_RULE_SECONDS, _FUNCTION_SECONDS = 5.0, 300.0
_OWNERS = {
    "marker": "the reward number",
    "timeout": "rewards that can hang: boxed, think_answer, functions and servers",
    "input": "classifiers that Burnish did not train",
    "label": "classifiers with several labels",
    "logit": "reward models",
    "loose": "the rewards boxed and think_answer",
    **dict.fromkeys(("retries", "token_env", "protocol"), "reward servers"),
}


@dataclass(frozen=True)
class Score:
    total: float | None  # None if scoring failed. A failure is never a zero.
    parts: dict[str, float | None]
    error: str | None = None
    no_answer: bool = False
    cost: float | None = None
    cost_parts: dict[str, float | None] = field(default_factory=dict)


class Reward:
    def __init__(
        self, parts: Sequence[RewardPart], placement: Mapping[str, Any] | None = None, cost: Sequence[RewardPart] = ()
    ) -> None:
        """`placement` has the config keys that say where and how a reward model runs. `cost` is summed apart."""
        self._placement, self._cost = placement or {}, Reward(cost, placement) if cost else None
        self._parts: dict[str, tuple[float, Scorer]] = {}
        for part in parts:
            self.add(part)

    @classmethod
    def of(cls, config: "Config") -> "Reward":
        placement = {
            key: getattr(config, key) for key in ("device", "precision", "forward", "trust_remote_code", "parallel")
        }
        return cls(config.reward or [], placement, config.safety.cost if config.safety else ())

    def expect_columns(self, names: Iterable[str]) -> None:
        """The part of `check` that is needed even where the data is not at hand."""
        names = set(names)
        for scorer in self._scorers():
            scorer.expect_columns(names)

    def add(self, part: RewardPart) -> None:
        name, scorer = _build(part, self._placement)
        name = part.name or name
        self._parts[f"{name}_{len(self._parts) + 1}" if name in self._parts else name] = part.weight, scorer

    def trained_on(self, *, cost: bool = False) -> list[Scorer]:
        """The scorers of the reward, or of the cost, without those that are only logged."""
        if cost:
            return self._cost.trained_on() if self._cost else []
        return [scorer for weight, scorer in self._parts.values() if weight]

    def _scorers(self) -> list[Scorer]:
        return [scorer for _, scorer in self._parts.values()] + (self._cost._scorers() if self._cost else [])

    def check(self, rows: Iterable[tuple[str, Mapping[str, Any]]], *, every_row: bool = True) -> None:
        """Refuses data of which any row, or without `every_row` all, cannot be scored. Rows are (place, columns)."""
        rows = list(rows)
        self.expect_columns(name for _, columns in rows for name in columns)
        if self._cost:
            self._cost.check(rows, every_row=every_row)
        for name, (_, scorer) in self._parts.items():
            objections = [(where, text) for where, columns in rows if (text := scorer.objection(columns))]
            if objections and (every_row or len(objections) == len(rows)):
                raise InputError(f"{objections[0][0]}: for the reward {name}, {objections[0][1]}.")
            if rows and isinstance(scorer, FunctionScorer) and (missing := set(scorer.required) - scorer.columns):
                given = ", ".join(["prompts", "completions", "completion_ids", *sorted(scorer.columns)])
                raise InputError(f"The reward {name} needs '{min(missing)}', which is no column. It can take: {given}.")

    def unreadable_gold(self, columns: Mapping[str, Any]) -> str | None:
        """Why a part that is trained on cannot read this row's gold answer, if one cannot."""
        reasons = (self._parts[name][1].unreadable_gold(columns) for name in self._counted)
        return next(filter(None, reasons), self._cost.unreadable_gold(columns) if self._cost else None)

    def arguments(self) -> tuple[str, ...]:
        """The columns that the user's functions ask for by name."""
        functions = (scorer for scorer in self._scorers() if isinstance(scorer, FunctionScorer))
        return tuple(sorted({name for function in functions for name in function.required}))

    def memory(self) -> int:
        return sum(scorer.memory() for scorer in self._scorers())

    def load(self) -> None:
        for scorer in self._scorers():
            scorer.load()

    def score(self, answers: Sequence[Answer], ranks: "Axis | None" = None) -> list[Score]:
        """With `ranks`, each of which has the same answers, they share the work."""
        verdicts = [_verdicts(scorer, answers, ranks) for _, scorer in self._parts.values()]
        scores = [self._combine(dict(zip(self._parts, row, strict=True))) for row in zip(*verdicts, strict=True)]
        for name, own in zip(self._parts, verdicts, strict=True):
            if name not in self._counted and (errors := [verdict.error for verdict in own if verdict.error]):
                note(f"Warning: the logged reward {name} failed for {len(errors)} of {len(own)} samples: {errors[0]}")
        return list(map(_with_cost, scores, self._cost.score(answers, ranks))) if self._cost else scores

    @property
    def _counted(self) -> list[str]:
        """A part of weight 0 is only logged, so its failures cost no sample."""
        return [name for name, (weight, _) in self._parts.items() if weight] or list(self._parts)

    def _combine(self, verdicts: dict[str, Verdict]) -> Score:
        parts = {name: verdict.value for name, verdict in verdicts.items()}
        counted = {name: verdicts[name] for name in self._counted}
        if errors := [f"{name}: {verdict.error}" for name, verdict in counted.items() if verdict.error]:
            return Score(None, parts, errors[0])
        weighted = [self._parts[name][0] * own.value for name, own in counted.items() if own.value is not None]
        if not weighted or not math.isfinite(sum(weighted)):
            return Score(None, parts, "the sum is not finite" if weighted else DOES_NOT_APPLY)
        return Score(sum(weighted), parts, no_answer=any(verdict.no_answer for verdict in counted.values()))

    def close(self) -> None:
        for scorer in self._scorers():
            scorer.close()


def _verdicts(scorer: Scorer, answers: Sequence[Answer], ranks: "Axis | None") -> list[Verdict]:
    if ranks is None or ranks.size == 1 or scorer.spans_ranks():
        return scorer.score(answers)
    # A group stays together, since a function may compare its answers.
    groups = [list(group) for _, group in groupby(answers, lambda answer: id(answer.columns))]
    return ranks.spread(groups, lambda own: scorer.score(list(chain(*own))) if own else [])


def _with_cost(score: Score, cost: Score) -> Score:
    score = replace(score, cost=cost.total, cost_parts=cost.parts)
    return replace(score, total=None, error=score.error or f"the cost {cost.error}") if cost.total is None else score


def _build(part: RewardPart, placement: Mapping[str, Any]) -> tuple[str, Scorer]:
    source = part.source
    if part.is_remote:
        from burnish.rewards.client import RemoteScorer

        _allow(part, "timeout", "retries", "token_env", "protocol", "label", "logit")
        return "server", RemoteScorer(part)
    if isinstance(source, str) and source.startswith("model:"):
        from burnish.rewards.classifiers import ClassifierScorer, is_classifier  # torch, which rules do not need
        from burnish.rewards.models import ModelScorer

        if is_classifier(path := source.removeprefix("model:"), part, placement):
            _allow(part, "label", "logit", "input")
            return "model", ClassifierScorer(path, part, placement)
        _allow(part, "logit")
        return "model", ModelScorer(path, dict(placement), raw=part.logit)
    _allow(part, *(["marker"] if source == "number" else ["timeout", "loose"] if source in RULES else ["timeout"]))
    if source == "number":
        return "number", NumberRule(part.marker)
    if source in RULES:
        return str(source), MathRule(
            last_box if source == "boxed" else tagged_answer, part.timeout or _RULE_SECONDS, loose=part.loose
        )
    if isinstance(source, str):
        refuse_placeholder(source, "reward")
        if ".py" not in source:
            known = [*RULES, "model:PATH", "file.py:function", "http://HOST:PORT"]
            raise InputError(f"reward: '{source}' is unknown. {suggest(source, known)}")
    scorer = FunctionScorer(load_function(source, "reward"), part.timeout or _FUNCTION_SECONDS)
    return scorer.name, scorer


def _allow(part: RewardPart, *keys: str) -> None:
    for key in part.model_dump(exclude_defaults=True, exclude={"source", "weight", "name", *keys}):
        raise InputError(f"reward.{key} belongs to {_OWNERS[key]}. Remove it.")
