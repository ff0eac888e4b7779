"""AdamW with clipping, whose state is kept by parameter name, so that any parallel layout can take it up."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from burnish.config.layout import Parallel
from burnish.config.sections import LossScale, Optim
from burnish.model.forward import Model
from burnish.parallel.optimizer_shard import OptimizerShard

Weights = dict[str, torch.nn.Parameter]

_MOMENTS = ("exp_avg", "exp_avg_sq")
_IN_FOLDER = "$steps"  # marks a state whose moments the ranks wrote themselves


@dataclass(eq=False)
class LossScaler:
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


class Optimizer:
    def __init__(
        self, model: Model, settings: Optim, weights: Weights, layout: Parallel, prefix: str, scaler: LossScaler | None
    ) -> None:
        """`prefix` starts the names of its metrics and its state."""
        self.settings, self.prefix, self.scaler = settings, prefix, scaler
        self._shard = OptimizerShard(model, weights, layout)
        self._parts, self._steps = self._shard.parts, 0
        self.has_gradients = False  # whether a pass has run since the last update
        embedding = model.network.get_input_embeddings()
        plain = isinstance(embedding, torch.nn.Embedding) and type(embedding.weight) is torch.nn.Parameter
        if model.backend and model.hardware.device.type == "cpu" and plain:
            embedding.sparse = True  # adds the rows that were used to that gradient, not a table of zeros
        exempt = {name for name, part in self._parts.items() if _is_exempt(name, part, settings.no_decay)}
        groups = [
            {"params": [w for name, w in self._parts.items() if (name not in exempt) == decays], "weight_decay": decay}
            for decays, decay in ((True, settings.weight_decay), (False, 0.0))
        ]
        fused = model.hardware.device.type in ("cpu", "cuda")
        self.adamw = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fused or None)

    def gradient_norm(self) -> float:
        """Completes the gradient over the ranks and takes the loss scale out. Once per step."""
        return self._shard.collect_gradients(1 / self.scaler.value if self.scaler else 1.0)

    @torch.no_grad()
    def statistics(self) -> dict[str, dict[str, Any]]:
        """Of each trained parameter and its gradient, before clipping and the update."""
        names, rows, mesh = ("mean", "std", "min", "max", "grad_mean", "grad_std", "grad_norm"), {}, self._shard.mesh
        for name, part in self._parts.items():
            assert part.grad is not None
            weight, grad = (self._shard.places[name].join(tensor, mesh) for tensor in (part.data, part.grad))
            values = [weight.mean(), weight.std(correction=0), *weight.aminmax()]
            values += [grad.mean(), grad.std(correction=0), grad.norm()]
            rows[name] = {"shape": list(weight.shape), **dict(zip(names, torch.stack(values).tolist(), strict=True))}
        return {name: row for stage in mesh.pipeline.gather(rows) for name, row in stage.items()}

    def update(self, learning_rate: float, gradient_norm: float) -> None:
        assert math.isfinite(gradient_norm)
        if 0 < self.settings.clip < gradient_norm:
            torch.nn.utils.clip_grads_with_norm_(self._parts.values(), self.settings.clip, torch.tensor(gradient_norm))
        for group in self.adamw.param_groups:
            group["lr"] = learning_rate
        self.adamw.step()
        self._shard.publish()
        self._steps += 1

    def before_pass(self) -> None:
        self.has_gradients = True
        self._shard.gradients.before_pass()

    def clear(self) -> None:
        self.has_gradients = False
        self._shard.clear()

    def state(self, folder: Path) -> dict[str, Any]:
        """One process returns the moments. Several write their own parts to `folder`."""
        state = {name: self.adamw.state[part] for name, part in self._parts.items() if part in self.adamw.state}
        if not self._shard.mesh.running or not self._steps:
            return state
        self._shard.save({(name, kind): moments[kind] for name, moments in state.items() for kind in _MOMENTS}, folder)
        return {_IN_FOLDER: self._steps}

    def restore(self, state: dict[str, Any], folder: Path) -> None:
        if not state:
            return
        moments = {(name, kind): torch.zeros(part.shape) for name, part in self._parts.items() for kind in _MOMENTS}
        if _IN_FOLDER in state:
            self._shard.load(moments, folder)
        for (name, kind), value in moments.items() if _IN_FOLDER not in state else ():
            value.copy_(self._shard.places[name].cut(state[name][kind], self._shard.mesh))
        self._steps = state.get(_IN_FOLDER) or int(next(iter(state.values()))["step"])
        names = {part: name for name, part in self._parts.items()}
        order = [names[part] for group in self.adamw.param_groups for part in group["params"]]
        by_index = {
            index: {"step": torch.tensor(float(self._steps)), **{kind: moments[name, kind] for kind in _MOMENTS}}
            for index, name in enumerate(order)
        }
        self.adamw.load_state_dict({**self.adamw.state_dict(), "state": by_index})


def _is_exempt(name: str, weight: torch.Tensor, no_decay: list[str] | None) -> bool:
    """By default, biases and norm gains do not decay."""
    return weight.dim() < 2 if no_decay is None else any(word.lower() in name.lower() for word in no_decay)
