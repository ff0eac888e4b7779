"""The stacked weights of a mixture of experts. Autocast does not reach the grouped products that use them."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.parametrize import is_parametrized

_MATRICES = ("gate_up_proj", "up_proj", "down_proj")


def experts_of(network: Any) -> dict[str, Any]:
    """By name, the modules that go through Transformers' interface for experts."""
    return {name: module for name, module in network.named_modules() if hasattr(module, "_apply_gate")}


def matrices_of(experts: Any) -> dict[str, Tensor]:
    """Each has one matrix for every expert."""
    return {name: weight for name in _MATRICES if isinstance(weight := getattr(experts, name, None), Tensor)}


def expert_matrices(network: Any) -> dict[str, Tensor]:
    """By their names in the network."""
    modules = experts_of(network).items()
    return {f"{prefix}.{name}": weight for prefix, module in modules for name, weight in matrices_of(module).items()}


def autocast_experts(network: Any) -> None:
    """Makes experts compute in autocast's type, as linear layers do."""
    for experts in experts_of(network).values():
        experts.forward = MethodType(_forward, experts)


@contextmanager
def cast_experts(network: Any, dtype: torch.dtype, kept: dict[Any, Any] | None = None) -> Iterator[None]:
    """Casts the weights once, for many small forward passes. Casts in `kept` stay there, and are filled again."""
    modules = experts_of(network).values()
    try:
        for experts in modules:
            casts = experts.cast_matrices = {} if kept is None else kept.setdefault(experts, {})
            for name, weight in matrices_of(experts).items():
                reused = name in casts and weight.dtype != dtype
                casts[name] = casts[name].copy_(weight.detach()) if reused else weight.detach().to(dtype)
        yield
    finally:
        for experts in modules:
            vars(experts).pop("cast_matrices", None)


class _WithMatrices:
    """Stands for the module in its own forward, with other matrices."""

    def __init__(self, experts: Any, matrices: dict[str, Tensor]) -> None:
        vars(self).update(matrices, _experts=experts)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._experts, name)


def _forward(experts: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    forward, device = type(experts).forward, hidden_states.device.type
    if not torch.is_autocast_enabled(device):
        return forward(experts, hidden_states, *arguments, **keywords)
    dtype = torch.get_autocast_dtype(device)
    # PEFT adds an adapter to the weights as a parametrization, for the length of one call.
    is_cast = hasattr(experts, "cast_matrices") and not is_parametrized(experts)
    matrices = experts.cast_matrices if is_cast else {name: w.to(dtype) for name, w in matrices_of(experts).items()}
    return forward(_WithMatrices(experts, matrices), hidden_states.to(dtype), *arguments, **keywords)
