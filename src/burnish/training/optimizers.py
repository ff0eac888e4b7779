"""A run's optimizers, with their schedules and their state in checkpoints."""

from pathlib import Path
from typing import Any

from torch.distributed.checkpoint import CheckpointException

from burnish.algorithms.interface import OptimizerSpec
from burnish.engine.optimizer import Optimizer
from burnish.engine.schedules import learning_rate
from burnish.errors import InputError, summarize
from burnish.observe.terminal import logger
from burnish.store.checkpoints import Checkpoint, list_checkpoints


class Optimizers:
    def __init__(self, specs: dict[str, OptimizerSpec], steps_per_epoch: int) -> None:
        self._delays: dict[Optimizer, int] = {}
        for prefix, spec in specs.items():
            epochs = spec.settings.decay_epochs
            settings = spec.settings.updated({"decay_steps": epochs * steps_per_epoch} if epochs else {})
            self._delays[spec.engine.optimizer(settings, spec.parameters, prefix)] = spec.delay
        self._by_name = {f"{optimizer.prefix}optimizer": optimizer for optimizer in self._delays}
        self._scalers = list(dict.fromkeys(optimizer.scaler for optimizer in self._delays if optimizer.scaler))

    @property
    def of_policy(self) -> Any:
        return self._by_name["optimizer"].adamw

    def learning_rates(self, done: int, total: int) -> dict[Optimizer, float | None]:
        """None for an optimizer whose schedule has not started."""
        return {
            optimizer: learning_rate(optimizer.settings, done - delay, total - delay) if done >= delay else None
            for optimizer, delay in self._delays.items()
        }

    def state(self, checkpoint: Path) -> dict[str, Any]:
        moments = {name: optimizer.state(checkpoint / name) for name, optimizer in self._by_name.items()}
        return {**moments, "loss_scales": [[scaler.value, scaler.good_steps] for scaler in self._scalers]}

    def restore(self, state: dict[str, Any], checkpoint: Path) -> None:
        for name, optimizer in self._by_name.items():
            optimizer.restore(state[name], checkpoint / name)
        for scaler, saved in zip(self._scalers, state["loss_scales"], strict=False):  # the precision may have changed
            scaler.value, scaler.good_steps = saved

    def borrow_states(self) -> None:
        """At a run's start: the optimizers that name another run's checkpoint take up its state."""
        for name, optimizer in self._by_name.items():
            if not optimizer.settings.state:
                continue
            path = Path(optimizer.settings.state)
            places = [path, path.parent, *(found.path for found in list_checkpoints(path / "checkpoints")[-1:])]
            if (place := next((place for place in places if (place / "state.json").is_file()), None)) is None:
                logger.info(f"optim.state: {path} is no Burnish checkpoint, so the optimizer starts afresh.")
                continue
            if damage := Checkpoint(place).damage():
                raise InputError(f"optim.state: the checkpoint {place} is damaged: {damage}.")
            try:
                optimizer.restore(Checkpoint(place).state()[name], place / name)
            except (KeyError, RuntimeError, CheckpointException) as error:
                raise InputError(f"optim.state: {place} is of other trained weights. {summarize(error)}") from error
