"""A run's best checkpoint. It follows from the evaluations and the checkpoints, so no kill leaves it out of date."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from burnish.config.best import BestMetric
from burnish.config.schema import Config
from burnish.errors import InputError, suggest
from burnish.observe.terminal import logger
from burnish.store.checkpoints import Checkpoint, list_checkpoints
from burnish.training.run_folder import RunFolder


@dataclass(frozen=True)
class Best:
    step: int
    value: float
    evaluations_since: int


def check_metric(config: Config, evaluations: list[dict[str, Any]]) -> None:
    names = {name for line in evaluations for name, value in line.items() if not isinstance(value, str)} - {"step"}
    if (metric := config.best_metric) and evaluations and metric.name not in names:
        raise InputError(f"checkpoint.best: the evaluation has no '{metric.name}'. {suggest(metric.name, names)}")


def best_among(metric: BestMetric, evaluations: list[dict[str, Any]], steps: Collection[int]) -> Best | None:
    """Of equals, the earliest."""
    values = ((index, line.get(metric.name)) for index, line in enumerate(evaluations) if line["step"] in steps)
    known = {index: value for index, value in values if value is not None and math.isfinite(value)}
    if not known:
        return None
    sign = 1 if metric.higher_is_better else -1
    index = max(known, key=lambda place: sign * known[place])
    return Best(evaluations[index]["step"], known[index], len(evaluations) - 1 - index)


def best_so_far(folder: RunFolder, config: Config, unsaved: int = 0, *, before: float = math.inf) -> Best | None:
    """Among the steps whose weights are saved, and `unsaved`, whose weights are in memory. Step 0 is never one."""
    if (metric := config.best_metric) is None:
        return None
    evaluations = [line for line in folder.current_evaluations(config) if line["step"] < before]
    return best_among(metric, evaluations, (_saved_steps(folder, config) | {unsaved}) - {0})


def is_out_of_patience(best: Best | None, config: Config) -> bool:
    return bool(best and config.eval.patience and best.evaluations_since >= config.eval.patience)


def _saved_steps(folder: RunFolder, config: Config) -> set[int]:
    """`model/` counts too, so that it stays the best after a user has deleted its checkpoint."""
    step, steps = folder.record().step, {checkpoint.step for checkpoint in list_checkpoints(folder.checkpoints)}
    return steps | {step} if step and folder.has_result(step, config.save_precision) else steps


def result_of(folder: RunFolder, config: Config, last: Checkpoint) -> Checkpoint:
    """The checkpoint that becomes `model/`, for a run that ends at `last`."""
    if (metric := config.best_metric) is None:
        return last
    evaluations, steps = folder.current_evaluations(config), _saved_steps(folder, config)
    while best := best_among(metric, evaluations, steps):
        checkpoint = Checkpoint(folder.checkpoints / f"step-{best.step}")
        if folder.has_result(best.step, config.save_precision) or (damage := checkpoint.damage("model/")) is None:
            break
        logger.warning(f"the best checkpoint {checkpoint.path} is damaged, so the next best is taken: {damage}.")
        steps.remove(best.step)
    else:
        logger.warning(f"no saved step has a finite {metric.name}, so the model is the last step's.")
        return last
    logger.info(f"The model is that of step {best.step}, where {metric.name} was best: {best.value:.4g}.")
    if (overall := best_among(metric, evaluations, {0, best.step})) and overall.step == 0:
        logger.warning(f"no step has a better {metric.name} than the model had before training: {overall.value:.4g}.")
    return checkpoint
