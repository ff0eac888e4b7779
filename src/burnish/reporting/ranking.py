"""Which of several runs did best, by a figure that they all have."""

import statistics
from collections.abc import Sequence
from typing import Any

from burnish.config.best import BestMetric
from burnish.config.schema import Config

Lines = Sequence[dict[str, Any]]

_LAST_STEPS = 10
_MAIN_METRICS = (BestMetric("reward", True), BestMetric("accuracy", True), BestMetric("loss", False))


def rank(configs: Sequence[Config], evaluations: Sequence[Lines], steps: Sequence[Lines]) -> dict[str, Any]:
    """`rows` has each run's index, figure and step, the best first. `basis` says what was compared."""
    is_held_out = all(evaluations) and len({lines[-1].get("fingerprint") for lines in evaluations}) == 1
    logs = evaluations if is_held_out else steps
    candidates, chosen = list(_MAIN_METRICS), configs[0].best_metric
    if chosen and is_held_out and all(config.best_metric == chosen for config in configs):
        candidates.insert(0, chosen)
    shared = (each for each in candidates if all(any(line.get(each.name) is not None for line in log) for log in logs))
    if (metric := next(shared, None)) is None or (metric.name == "loss" and len(set(map(_loss_of, configs))) > 1):
        return {"basis": "The runs have no figure that means the same in all, so they are not ranked.", "rows": []}
    sign, rows = -1 if metric.higher_is_better else 1, []
    for index, (config, log) in enumerate(zip(configs, logs, strict=True)):
        points = [(line[metric.name], line["step"]) for line in log if line.get(metric.name) is not None]
        value, step = points[-1]
        if not is_held_out:
            value = statistics.fmean(value for value, _ in points[-_LAST_STEPS:])
        elif config.best_metric == metric:  # its result is that checkpoint
            value, step = min(points[1:] or points, key=lambda point: sign * point[0])
        rows.append([index, value, step])
    basis = f"By {metric.name} in the evaluation of each run's result."
    if not is_held_out:
        basis = f"By {metric.name} over the last {_LAST_STEPS} training steps, since the runs share no evaluation."
    if metric.name.startswith("reward") and len({_rewards_of(config) for config in configs}) > 1:
        basis += " Their rewards differ."
    return {"basis": basis, "metric": metric.name, "rows": sorted(rows, key=lambda row: sign * row[1])}


def _loss_of(config: Config) -> str:
    """The settings that give a loss its meaning."""
    values = config.as_dict()
    return str([config.method, *map(values.get, (config.method, "objective", "teacher"))])


def _rewards_of(config: Config) -> str:
    return str([config.env, config.agent, [part.lasting().model_dump() for part in config.reward or ()]])
