"""One update of several optimizers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from burnish.engine.optimizer import Optimizer


@dataclass(frozen=True)
class Update:
    applied: bool
    rescaled: bool  # it was skipped only because a loss scale was too high, which has now been lowered
    metrics: dict[str, float]
    statistics: dict[str, dict[str, Any]]  # by parameter, if they were asked for


def optim_step(learning_rates: Mapping[Optimizer, float | None], loss: float, *, statistics: bool = False) -> Update:
    """Updates every optimizer, or none if the loss or a gradient is not finite. A learning rate of None skips one."""
    norms = {optimizer: optimizer.gradient_norm() for optimizer in learning_rates}
    is_finite = all(map(math.isfinite, [loss, *norms.values()]))
    metrics, rows = dict[str, float](), dict[str, Any]()
    for optimizer, learning_rate in learning_rates.items():
        prefix = optimizer.prefix
        if statistics:
            rows |= {prefix + name: row for name, row in optimizer.statistics().items()}
        if is_finite and learning_rate is not None:
            optimizer.update(learning_rate, norms[optimizer])
        optimizer.clear()
        metrics |= {f"{prefix}grad_norm": norms[optimizer], f"{prefix}lr": learning_rate or 0.0}
        if optimizer.scaler:
            metrics[f"{prefix}loss_scale"] = optimizer.scaler.value
    if not math.isfinite(loss):  # no scale is to blame
        return Update(False, False, metrics, rows)
    overflowed = {optimizer.scaler for optimizer, norm in norms.items() if not math.isfinite(norm)}
    rescaled = any(scaler and scaler.value > scaler.settings.min for scaler in overflowed)
    for scaler in filter(None, {optimizer.scaler for optimizer in norms}):
        scaler.update(overflowed=scaler in overflowed)
    return Update(is_finite, rescaled, metrics, rows)
