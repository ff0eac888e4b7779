"""Linear layers made ready for many small batches, for the length of one rollout."""

from collections.abc import Iterator
from contextlib import contextmanager
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.model.forward import Model

_TYPICAL_ROWS = 16


class Packed:
    """A linear layer with its weights in oneDNN's layout."""

    def __init__(self, layer: Any) -> None:
        self._weight = torch.ops.mkldnn._reorder_linear_weight(_matrix(layer).contiguous(), _TYPICAL_ROWS)
        self._bias = None if layer.bias is None else layer.bias.detach()

    def __call__(self, inputs: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(inputs, self._weight, self._bias, "none", [], "")


def can_pack(model: Model) -> bool:
    """The operators are private to PyTorch, and some builds have no oneDNN."""
    if model.hardware.device.type != "cpu" or model.hardware.dtype != torch.float32:
        return False
    layer = nn.utils.skip_init(nn.Linear, 8, 8, bias=False)
    layer.weight.data = weight = torch.arange(64.0).view(8, 8)
    try:
        return torch.allclose(Packed(layer)(weight), weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False


@contextmanager
def prepared_weights(model: Model) -> Iterator[None]:
    """Packs the weights on a CPU, or casts them to bf16 once. The copies die here, so none goes stale."""
    dtype, pack = model.hardware.dtype, can_pack(model)
    # A layer whose `forward` someone else replaced is left alone.
    layers: list[Any] = [
        m for m in model.network.modules() if type(m) in (nn.Linear, Conv1D) and "forward" not in vars(m)
    ]
    try:
        for layer in (layer for layer in layers if layer.weight.numel()):  # another stage's layer has no weights
            if pack:
                layer.forward = Packed(layer)
            elif dtype != torch.float32:
                bias = None if layer.bias is None else layer.bias.detach().to(dtype)
                # A method, so that compiled layers are compiled once for all layers and rollouts.
                layer.cast_weights, layer.forward = (_matrix(layer).to(dtype), bias), MethodType(_cast, layer)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
            vars(layer).pop("cast_weights", None)


def _matrix(layer: Any) -> Tensor:
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach()


def _cast(layer: Any, inputs: Tensor) -> Tensor:
    weight, bias = layer.cast_weights
    return nn.functional.linear(inputs.to(weight.dtype), weight, bias)
