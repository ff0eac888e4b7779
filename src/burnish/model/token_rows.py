"""Under LoRA, new tokens' rows of the embedding and the output layer are trained, as PEFT's trainable tokens."""

from dataclasses import dataclass
from functools import cached_property
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn


def end_names(network: Any) -> list[str]:
    """Of the embedding and, if there is one, the output layer."""
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    return [name for name, module in network.named_modules() if module in ends]


def unwrapped(layer: Any) -> Any:
    """The model's own layer under whatever PEFT put around it."""
    layer = getattr(layer, "original_module", layer)
    return getattr(layer, "base_layer", layer)


def is_linear(layer: Any) -> bool:
    """Whether `weight` and `bias` say all that it computes. They do not for a LoRA layer."""
    return type(getattr(layer, "original_module", layer)) is nn.Linear


@dataclass(eq=False)
class WrappedLinear:
    """Reads a wrapper's weight once, since PEFT joins the trained rows and the others on every reading."""

    layer: Any

    @cached_property
    def weight(self) -> Tensor:
        return self.layer.weight

    @property
    def bias(self) -> Tensor | None:
        return getattr(self.layer, "bias", unwrapped(self.layer).bias)

    def __call__(self, states: Tensor) -> Tensor:
        return self.layer(states)


def spare_copies(network: Any) -> None:
    """PEFT's forward copies the whole matrix to put the rows in, which a sampler would pay for at every token."""
    for module in network.modules():
        if layer := module._modules.get("token_adapter"):
            module.in_features = layer.in_features  # a value head takes its width from the output layer
            tokens = list(layer.token_indices["default"])
            if tokens == list(range(tokens[0], tokens[-1] + 1)):
                layer.forward = MethodType(_project if isinstance(layer.base_layer, nn.Linear) else _embed, layer)


def _rows_of(layer: Any) -> tuple[Tensor, int, int]:
    tokens = layer.token_indices["default"]
    return layer.trainable_tokens_delta["default"], tokens[0], tokens[-1] + 1


def _embed(layer: Any, ids: Tensor) -> Tensor:
    rows, start, stop = _rows_of(layer)
    old = layer.base_layer(ids)
    new = nn.functional.embedding(ids.clamp(start, stop - 1) - start, rows).to(old.dtype)
    if (scale := getattr(layer.base_layer, "embed_scale", None)) is not None:
        new = new * (scale.to(old.dtype) if isinstance(scale, Tensor) else scale)
    return torch.where(((ids >= start) & (ids < stop))[..., None], new, old)


def _project(layer: Any, states: Tensor) -> Tensor:
    rows, start, stop = _rows_of(layer)
    old, bias = layer.base_layer(states), layer.base_layer.bias
    new = nn.functional.linear(states.to(old.dtype), rows.to(old.dtype), None if bias is None else bias[start:stop])
    return torch.cat([old[..., :start], new, old[..., stop:]], -1)
