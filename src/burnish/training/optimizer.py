"""AdamW with clipping, whose state is kept by parameter name."""

import math
from typing import Any

import torch

from burnish.config.sections import Optim
from burnish.model.forward import Model


class Optimizer:
    def __init__(self, model: Model, settings: Optim, weights: dict[str, torch.nn.Parameter] | None = None) -> None:
        self.settings, self._weights = settings, weights or model.trainable()
        # Gradients live for the whole run: they do not fragment the heap, and a skipped pass equals one of zeros.
        for weight in self._weights.values():
            weight.grad = torch.zeros_like(weight)
        embedding = model.network.get_input_embeddings()
        if model.backend and model.hardware.device.type == "cpu" and isinstance(embedding, torch.nn.Embedding):
            embedding.sparse = True  # adds the rows that were used to that gradient, not a table of zeros
        # Biases and norm gains do not decay.
        groups = [
            {"params": [w for w in self._weights.values() if (w.dim() > 1) == decays], "weight_decay": rate}
            for decays, rate in ((True, settings.weight_decay), (False, 0.0))
        ]
        fused = model.hardware.device.type in ("cpu", "cuda")
        self._adamw = torch.optim.AdamW(groups, betas=settings.betas, eps=settings.eps, fused=fused or None)

    def gradient_norm(self) -> float:
        return float(torch.nn.utils.get_total_norm([w.grad for w in self._weights.values() if w.grad is not None]))

    @torch.no_grad()
    def statistics(self) -> dict[str, dict[str, Any]]:
        """Of each trained parameter and its gradient, before clipping and the update."""
        names, rows = ("mean", "std", "min", "max", "grad_mean", "grad_std", "grad_norm"), {}
        for name, weight in self._weights.items():
            grad = weight.grad
            assert grad is not None
            values = [
                weight.mean(),
                weight.std(correction=0),
                *weight.aminmax(),
                grad.mean(),
                grad.std(correction=0),
                grad.norm(),
            ]
            rows[name] = {"shape": list(weight.shape), **dict(zip(names, torch.stack(values).tolist(), strict=True))}
        return rows

    def update(self, rate: float, gradient_norm: float) -> None:
        assert math.isfinite(gradient_norm)
        if 0 < self.settings.clip < gradient_norm:
            torch.nn.utils.clip_grads_with_norm_(
                self._weights.values(), self.settings.clip, torch.tensor(gradient_norm)
            )
        for group in self._adamw.param_groups:
            group["lr"] = rate
        self._adamw.step()

    def clear(self) -> None:
        self._adamw.zero_grad(set_to_none=False)

    def state(self) -> dict[str, Any]:
        return {name: self._adamw.state[w] for name, w in self._weights.items() if w in self._adamw.state}

    def restore(self, state: dict[str, Any]) -> None:
        names = {weight: name for name, weight in self._weights.items()}
        order = [names[weight] for group in self._adamw.param_groups for weight in group["params"]]
        by_index = {index: state[name] for index, name in enumerate(order) if name in state}
        self._adamw.load_state_dict({**self._adamw.state_dict(), "state": by_index})
