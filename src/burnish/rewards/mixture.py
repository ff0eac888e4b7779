"""The `reward` setting as one weighted sum."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, groupby
from typing import TYPE_CHECKING, Any

from burnish.config.functions import load_function, refuse_placeholder
from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart
from burnish.errors import InputError, suggest
from burnish.objectives.names import logged_name
from burnish.observe.terminal import logger
from burnish.rewards.base import DOES_NOT_APPLY, Completion, Score, Scorer, Verdict
from burnish.rewards.extraction import last_box, tagged_answer
from burnish.rewards.functions import ALWAYS_GIVEN, FunctionScorer, RunCoroutine
from burnish.rewards.rules import MathRule, NumberRule
from burnish.rewards.trainer_state import TrainerState
from burnish.urls import public_url

if TYPE_CHECKING:
    from burnish.parallel.mesh import Axis

RULES = ("boxed", "number", "think_answer")
_RULE_SECONDS, _FUNCTION_SECONDS = 5.0, 300.0
_OWNERS = {
    "marker": "the reward number",
    "timeout": "rewards that can hang: boxed, think_answer, code, functions, judges and servers",
    "input": "classifiers that Burnish did not train",
    "label": "classifiers with several labels",
    "logit": "reward models",
    "normalize": "reward models with a stored normaliser",
    "loose": "the rewards boxed and think_answer",
    "protocol": "reward servers",
    **dict.fromkeys(("retries", "token_env"), "reward servers and judges"),
    **dict.fromkeys(("model", "rubric"), "judge:URL"),
}


class Reward:
    def __init__(
        self,
        parts: Sequence[RewardPart],
        runtime: Runtime | None = None,
        cost: Sequence[RewardPart] = (),
        *,
        is_cost: bool = False,
    ) -> None:
        """`runtime` is for reward models. `cost` is summed apart."""
        self._runtime, self._is_cost = runtime or Runtime(), is_cost
        self._key = "safety.cost" if is_cost else "reward"
        self._cost = Reward(cost, runtime, is_cost=True) if cost else None
        self._parts: dict[str, tuple[RewardPart, Scorer]] = {}
        for part in parts:
            self.add(part)

    @classmethod
    def for_training(cls, parts: Sequence[RewardPart], runtime: Runtime, cost: Sequence[RewardPart]) -> "Reward":
        reward = cls(parts, runtime, cost)
        for mixture in filter(None, (reward._cost, reward)):
            mixture._refuse_wrong_kinds()
        return reward

    @property
    def parts(self) -> list[RewardPart]:
        return [part for part, _ in self._parts.values()]

    def _refuse_wrong_kinds(self) -> None:
        """A run would seek harm, or avoid what is good. `score` and `serve` seek nothing, and take either kind."""
        for part, scorer in self._parts.values():
            kind = getattr(scorer, "kind", None)
            if part.weight > 0 and kind == ("reward" if self._is_cost else "cost"):
                effect, place = ("lower", "reward") if self._is_cost else ("raise", "safety.cost")
                raise InputError(
                    f"{self._key}: {part.source} is a {kind} model by its scoring.json, and the run would {effect} "
                    f"its scores. Give it as {place}, with a negative weight, or with weight 0 to only log it."
                )

    def tell(self, state: TrainerState, system_prompt: str | None) -> None:
        """What users' functions learn of the run."""
        for scorer in self._scorers():
            if isinstance(scorer, FunctionScorer):
                scorer.trainer_state, scorer.system_prompt = state, system_prompt

    def await_with(self, run: RunCoroutine) -> None:
        """Async functions then share the event loop of tools and environments, to which their clients are bound."""
        for scorer in self._scorers():
            if isinstance(scorer, FunctionScorer):
                scorer.run_coroutine = run

    def stop_at_timeouts(self) -> None:
        for scorer in self._scorers():
            scorer.stops_at_timeout = True

    def expect_columns(self, names: Iterable[str]) -> None:
        """The part of `check` that is needed even where the data is not at hand."""
        names = set(names)
        for scorer in self._scorers():
            scorer.expect_columns(names)

    def add(self, part: RewardPart) -> None:
        if part.correctness and self._is_cost:
            raise InputError("safety.cost: correctness belongs to a part of reward. Remove it.")
        name, scorer = _build(part, self._key, self._runtime)
        name = part.name or name
        self._parts[f"{name}_{len(self._parts) + 1}" if name in self._parts else name] = part, scorer

    def trained_on(self, *, cost: bool = False) -> list[Scorer]:
        """The scorers of the reward, or of the cost, without those that are only logged."""
        if cost:
            return self._cost.trained_on() if self._cost else []
        return [scorer for part, scorer in self._parts.values() if part.weight]

    def _scorers(self) -> list[Scorer]:
        return [scorer for _, scorer in self._parts.values()] + (self._cost._scorers() if self._cost else [])

    def check(self, rows: Iterable[tuple[str, Mapping[str, Any]]], *, every_row: bool = True) -> None:
        """Refuses data of which any row, or without `every_row` all, cannot be scored.

        Rows are (place, columns). They are read once, and none is kept.
        """
        parts = [*self._parts.items(), *(self._cost._parts.items() if self._cost else ())]
        refusals: dict[int, str] = {}  # by part, about its first row
        satisfied: set[int] = set()  # the parts that can score some row
        names: set[str] = set()
        for where, columns in rows:
            names.update(columns)
            for index, (name, (_, scorer)) in enumerate(parts):
                if not (objection := scorer.objection(columns)):
                    satisfied.add(index)
                    continue
                refusals.setdefault(index, f"{where}: for the reward {name}, {objection}.")
                if every_row:
                    raise InputError(refusals[index])
        self.expect_columns(names)
        for index, (name, (_, scorer)) in enumerate(parts):
            if index in refusals and index not in satisfied:
                raise InputError(refusals[index])
            if satisfied and isinstance(scorer, FunctionScorer) and (missing := set(scorer.required) - scorer.columns):
                given = ", ".join([*ALWAYS_GIVEN, *sorted(scorer.columns)])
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

    def score(self, completions: Sequence[Completion], ranks: "Axis | None" = None) -> list[Score]:
        """With `ranks`, each of which has the same completions, they share the work."""
        verdicts = [_verdicts(scorer, completions, ranks) for _, scorer in self._parts.values()]
        rows = zip(*verdicts, strict=True) if verdicts else [()] * len(completions)
        scores = [self._combine(dict(zip(self._parts, row, strict=True))) for row in rows]
        for name, batch in zip(self._parts, verdicts, strict=True):
            if name not in self._counted and (errors := [verdict.error for verdict in batch if verdict.error]):
                share = f"{len(errors)} of {len(batch)}"
                logger.warning(f"the logged reward {name} failed for {share} samples: {errors[0]}")
        return list(map(_with_cost, scores, self._cost.score(completions, ranks))) if self._cost else scores

    def failure(self, error: str) -> Score:
        """Of an episode that failed before it could be scored."""
        score = replace(self._combine(dict.fromkeys(self._parts, Verdict(error=error))), error=error)
        return _with_cost(score, self._cost.failure(error)) if self._cost else score

    @property
    def _counted(self) -> list[str]:
        """A part of weight 0 is only logged, so its failures cost no sample."""
        return [name for name, (part, _) in self._parts.items() if part.weight] or list(self._parts)

    def _combine(self, verdicts: dict[str, Verdict]) -> Score:
        counted = {name: verdicts[name] for name in self._counted}
        weighted = [self._parts[name][0].weight * v.value for name, v in counted.items() if v.value is not None]
        error = next((f"{name}: {verdict.error}" for name, verdict in counted.items() if verdict.error), None)
        if not error and not (weighted and math.isfinite(sum(weighted))):
            error = "the sum is not finite" if weighted else DOES_NOT_APPLY
        prefix = "cost" if self._is_cost else "reward"
        failed = [name for name in verdicts if verdicts[name].error or (error == DOES_NOT_APPLY and name in counted)]
        metrics = ({logged_name(name): [value] for name, value in v.metrics.items()} for v in verdicts.values())
        return Score(
            None if error else sum(weighted),
            {name: verdict.value for name, verdict in verdicts.items()},
            error,
            no_answer=not error and any(verdict.no_answer for verdict in counted.values()),
            timed_out=any(verdict.timed_out for verdict in counted.values()),
            failures={f"{prefix}/{name}": (self._parts[name][0].weight < 0) == self._is_cost for name in failed},
            metrics=_joined(metrics),
            extras={column: value for verdict in verdicts.values() for column, value in verdict.extras.items()},
        )

    def correct(self, scores: Sequence[Score], passing: float) -> list[bool] | None:
        """Which completions are correct, or None if nothing says. A failed one is not."""
        parts = {name: part for name, (part, _) in self._parts.items()}
        judges = [name for name, part in parts.items() if part.correctness]
        is_environments_yes_or_no = not parts and all(score.total in (0, 1, None) for score in scores)
        if not judges and (passing != 1 or is_environments_yes_or_no):  # or else the user's own threshold
            return [score.total is not None and score.total >= passing for score in scores]
        rules = [name for name, part in parts.items() if part.source in RULES or "code" in (part.source, part.protocol)]
        judges = judges or rules[:1]
        if not judges and len(self._counted) == 1:  # a checker of the user's own, if it only says yes or no
            [name] = self._counted
            is_checker = parts[name].weight >= 0 and not str(parts[name].source).startswith("model:")
            judges = [name] if is_checker and all(score.parts[name] in (0, 1, None) for score in scores) else []

        def passes(score: Score) -> bool:
            values = [value for name in judges if (value := score.parts[name]) is not None]
            failed = score.total is None or any(f"reward/{name}" in score.failures for name in judges)
            return not failed and bool(values) and min(values) >= passing

        return list(map(passes, scores)) if judges else None

    def close(self) -> None:
        for scorer in self._scorers():
            scorer.close()


def _verdicts(scorer: Scorer, completions: Sequence[Completion], ranks: "Axis | None") -> list[Verdict]:
    if ranks is None or ranks.size == 1 or scorer.spans_ranks():
        return scorer.score(completions)
    if completions[0].rank is not None:  # an environment cannot leave its process
        mine = [completion for completion in completions if completion.rank == ranks.rank]
        by_rank = list(map(iter, ranks.each(lambda: scorer.score(mine) if mine else [])))
        return [next(by_rank[completion.rank or 0]) for completion in completions]
    # A group stays together, since a function may compare its completions.
    groups = [list(group) for _, group in groupby(completions, lambda completion: id(completion.columns))]
    return ranks.spread(groups, lambda share: scorer.score(list(chain(*share))) if share else [])


def _joined(metrics: Iterable[dict[str, list[float]]]) -> dict[str, list[float]]:
    joined: dict[str, list[float]] = {}
    for name, values in chain.from_iterable(map(dict.items, metrics)):
        joined.setdefault(name, []).extend(values)
    return joined


def _with_cost(score: Score, cost: Score) -> Score:
    return replace(
        score,
        total=None if cost.total is None else score.total,
        error=score.error or (cost.error and f"the cost {cost.error}"),
        cost=cost.total,
        cost_parts=cost.parts,
        timed_out=score.timed_out or cost.timed_out,
        failures=score.failures | cost.failures,
        metrics=_joined([score.metrics, cost.metrics]),
        extras=score.extras | cost.extras,
    )


def _build(part: RewardPart, key: str, runtime: Runtime) -> tuple[str, Scorer]:
    source = part.source
    if part.is_remote:
        from burnish.rewards.client import RemoteScorer

        _allow(part, "timeout", "retries", "token_env", "protocol", "label", "logit")
        return "server", RemoteScorer(part, key)
    if part.is_judge:
        from burnish.rewards.judge import JudgeScorer

        _allow(part, "timeout", "retries", "token_env", "model", "rubric")
        return "judge", JudgeScorer(part, key)
    if source == "code":
        from burnish.rewards.code import CodeScorer

        _allow(part, "timeout")
        return "code", CodeScorer(runtime.sandbox.updated({"timeout": part.timeout or runtime.sandbox.timeout}))
    if isinstance(source, str) and source.startswith("model:"):
        from burnish.rewards.classifiers import ClassifierScorer, is_classifier  # torch, which rules do not need
        from burnish.rewards.models import ModelScorer

        if is_classifier(path := source.removeprefix("model:"), part, runtime):
            _allow(part, "label", "logit", "input")
            return "model", ClassifierScorer(path, part, runtime)
        _allow(part, "logit", "normalize")
        return "model", ModelScorer(path, runtime, normalize=False if part.logit else part.normalize)
    _allow(part, *(["marker"] if source == "number" else ["timeout", "loose"] if source in RULES else ["timeout"]))
    if source == "number":
        return "number", NumberRule(part.marker)
    if source in RULES:
        extract = last_box if source == "boxed" else tagged_answer
        return str(source), MathRule(extract, part.timeout or _RULE_SECONDS, loose=part.loose)
    if isinstance(source, str):
        refuse_placeholder(source, key)
        if ".py" not in source:
            known = [*RULES, "code", "model:PATH", "judge:URL", "file.py:function", "http://HOST:PORT"]
            raise InputError(f"{key}: '{public_url(source)}' is unknown. {suggest(source, known)}")
    scorer = FunctionScorer(load_function(source, key), part.timeout or _FUNCTION_SECONDS)
    return scorer.name, scorer


def _allow(part: RewardPart, *keys: str) -> None:
    for key in part.model_dump(exclude_defaults=True, exclude={"source", "weight", "name", "correctness", *keys}):
        raise InputError(f"reward.{key} belongs to {_OWNERS[key]}. Remove it.")
