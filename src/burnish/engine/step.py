"""A step's update: every optimizer of a method, with its schedule and under fp16 its loss scale."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import CheckpointException

from burnish.config.layout import Parallel
from burnish.config.sections import LossScale
from burnish.engine.optimizer import Optimizer
from burnish.engine.schedules import learning_rate
from burnish.errors import InputError, summarize
from burnish.model.forward import Model
from burnish.observe.terminal import note
from burnish.store.checkpoints import Checkpoint, list_checkpoints
from burnish.training.method import Learner


@dataclass
class Scale:
    """Halves on an overflow, and doubles after a run of steps without one."""

    settings: LossScale
    value: float
    good_steps: int = 0

    def update(self, *, overflowed: bool) -> None:
        self.good_steps = 0 if overflowed else self.good_steps + 1
        if overflowed:
            self.value = max(self.settings.min, self.value / 2)
        elif self.good_steps >= self.settings.growth_interval:
            self.value, self.good_steps = min(self.settings.max, self.value * 2), 0


@dataclass(frozen=True)
class Update:
    applied: bool
    rescaled: bool  # it was skipped only because a loss scale was too high, which has now been lowered
    metrics: dict[str, float]
    statistics: dict[str, dict[str, Any]]


class Learners:
    def __init__(self, learners: list[Learner], parallel: Parallel, start: int = 0) -> None:
        """`start` is how many steps of the schedules lie before this run."""
        self._start = start
        self._optimizers = [(own, Optimizer(own.model, own.settings, own.weights, parallel)) for own in learners]
        self._scales: dict[Model, Scale] = {}  # a value head shares its policy's backward pass, and so its scale
        for own in (own for own in learners if own.model.hardware.dtype == torch.float16):
            self._scales.setdefault(own.model, Scale(own.settings.loss_scale, own.settings.loss_scale.initial))

    def loss_scale(self, model: Model) -> float:
        return self._scales[model].value if model in self._scales else 1.0

    def update(self, done: int, total: int, loss: float, *, statistics: bool) -> Update:
        """Updates every learner, or none if anything is not finite."""
        done, total = done + self._start, total + self._start
        norms = [optimizer.gradient_norm(self.loss_scale(own.model)) for own, optimizer in self._optimizers]
        finite, metrics, rows = all(map(math.isfinite, [loss, *norms])), dict[str, float](), dict[str, Any]()
        for (own, optimizer), norm in zip(self._optimizers, norms, strict=True):
            rows |= {own.prefix + name: row for name, row in (optimizer.statistics() if statistics else {}).items()}
            rate = learning_rate(own.settings, done - own.delay, total - own.delay) if done >= own.delay else 0.0
            if finite and done >= own.delay:
                optimizer.update(rate, norm)
            optimizer.clear()
            metrics |= {f"{own.prefix}grad_norm": norm, f"{own.prefix}lr": rate}
            metrics |= {f"{own.prefix}loss_scale": self.loss_scale(own.model)} if self._scales else {}
        overflowed = {
            own.model for (own, _), norm in zip(self._optimizers, norms, strict=True) if not math.isfinite(norm)
        }
        rescaled = math.isfinite(loss) and any(
            s.value > s.settings.min for m, s in self._scales.items() if m in overflowed
        )
        for model, scale in self._scales.items() if math.isfinite(loss) else ():
            scale.update(overflowed=model in overflowed)
        return Update(finite, rescaled, metrics, rows)

    def state(self, checkpoint: Path) -> dict[str, Any]:
        names = {f"{own.prefix}optimizer": optimizer for own, optimizer in self._optimizers}
        scales = [[scale.value, scale.good_steps] for scale in self._scales.values()]
        return {
            **{name: optimizer.state(checkpoint / name) for name, optimizer in names.items()},
            "loss_scales": scales,
        }

    def borrow_states(self) -> None:
        """At a run's start: the optimizers that name another run's checkpoint take up its state."""
        for own, optimizer in (pair for pair in self._optimizers if pair[0].settings.state):
            path, name = Path(str(own.settings.state)), f"{own.prefix}optimizer"
            places = [path, path.parent, *(found.path for found in list_checkpoints(path / "checkpoints")[-1:])]
            if (place := next((place for place in places if (place / "state.json").is_file()), None)) is None:
                note(f"optim.state: {path} is no Burnish checkpoint, so the optimizer starts afresh.")
                continue
            if damage := Checkpoint(place).damage():
                raise InputError(f"optim.state: the checkpoint {place} is damaged: {damage}.")
            try:
                optimizer.restore(Checkpoint(place).state()[name], place / name)
            except (KeyError, RuntimeError, CheckpointException) as error:
                raise InputError(f"optim.state: {place} is of other trained weights. {summarize(error)}") from error

    def restore(self, state: dict[str, Any], checkpoint: Path) -> None:
        for own, optimizer in self._optimizers:
            optimizer.restore(state[f"{own.prefix}optimizer"], checkpoint / f"{own.prefix}optimizer")
        for scale, saved in zip(self._scales.values(), state["loss_scales"], strict=False):
            scale.value, scale.good_steps = saved
