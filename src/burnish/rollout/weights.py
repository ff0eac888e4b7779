"""Linear layers made ready for many small batches, for the length of one rollout."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.model.forward import Model

_TYPICAL_ROWS = 16


@contextmanager
def prepared_weights(model: Model) -> Iterator[None]:
    """Packs weights for oneDNN on a CPU, or casts them to bf16 once. The copies die here, so none goes stale."""
    device, dtype = model.hardware.device, model.hardware.dtype
    pack = device.type == "cpu" and dtype == torch.float32 and _packing_works()
    # A layer whose `forward` someone else replaced is left alone.
    layers = [m for m in model.network.modules() if type(m) in (nn.Linear, Conv1D) and "forward" not in vars(m)]
    try:
        for layer in layers if pack or dtype != torch.float32 else ():
            weight = (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach().to(dtype)
            bias = None if layer.bias is None else layer.bias.detach().to(dtype)
            layer.forward = _packed(weight, bias) if pack else partial(_cast, weight=weight, bias=bias)
        yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)


def _cast(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return nn.functional.linear(inputs.to(weight.dtype), weight, bias)


def _packed(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS)
    linear = torch.ops.mkldnn._linear_pointwise.default
    return lambda inputs: linear(inputs, packed, bias, "none", [], "")


def _packing_works() -> bool:
    """These operators are private to PyTorch, and some builds have no oneDNN."""
    weight = torch.arange(64.0).view(8, 8)
    try:
        return torch.allclose(_packed(weight, None)(weight), weight @ weight.T)
    except (AttributeError, RuntimeError):
        return False
