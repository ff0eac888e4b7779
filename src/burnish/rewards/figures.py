"""The means of scores. A failure counts as the worst outcome, so that failing never makes a figure look better."""

import statistics
from collections.abc import Iterable, Sequence

from burnish.rewards.base import Score


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return sum(known) / len(known) if known else None


def totals_or_worst(scores: Sequence[Score]) -> list[float]:
    return _or_worst([score.total for score in scores], higher_is_better=True)


def score_metrics(scores: Sequence[Score]) -> dict[str, float | None]:
    first, scored = scores[0], [score for score in scores if score.total is not None]
    metrics = {"reward": mean(totals_or_worst(scores))}
    for name in dict.fromkeys(name for score in scores for name in score.parts):
        metrics[f"reward/{name}"] = _part_mean(f"reward/{name}", [score.parts.get(name) for score in scores], scores)
    if first.cost_parts:
        costs = [score.cost for score in scores]
        metrics["cost"] = mean(_or_worst(costs, higher_is_better=False))
        metrics["unsafe"] = mean(cost is None or cost > 0 for cost in costs)
    for name in first.cost_parts:
        metrics[f"cost/{name}"] = _part_mean(f"cost/{name}", [score.cost_parts[name] for score in scores], scores)
    metrics["no_answer"] = mean(score.no_answer for score in scored)
    metrics["timed_out"] = mean(score.timed_out for score in scores)
    metrics["failed"] = len(scores) - len(scored)
    for name in sorted({name for score in scores for name in score.metrics}):
        metrics[name] = statistics.fmean(value for score in scores for value in score.metrics.get(name, ()))
    return metrics


def _part_mean(name: str, values: list[float | None], scores: Sequence[Score]) -> float | None:
    """Over the samples that the part scored or failed on, without those that it does not apply to."""
    pairs = zip(values, scores, strict=True)
    counted = [value for value, score in pairs if value is not None or name in score.failures]
    return mean(_or_worst(counted, higher_is_better=all(score.failures.get(name, True) for score in scores)))


def _or_worst(values: list[float | None], *, higher_is_better: bool) -> list[float]:
    """Each None becomes the worst of the others, or 0 if that is worse. With no others there is no figure."""
    known = [value for value in values if value is not None]
    worst = (min if higher_is_better else max)([0.0, *known])
    return [worst if value is None else value for value in values] if known else []
