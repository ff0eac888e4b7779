"""Linear layers made ready for many small batches, for the length of one rollout."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.model.experts import cast_experts
from burnish.model.forward import Model
from burnish.model.patches.fused_layers import is_llama_shaped

_TYPICAL_ROWS = 16
_JOINING_DEVICES = ("cuda",)  # where a small product takes longer to start than to compute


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
def prepared_weights(model: Model, kept: dict[nn.Module, Any] | None = None) -> Iterator[None]:
    """Packs the weights on a CPU, or casts them to bf16 once.

    The copies die here. For CUDA graphs the casts stay in `kept`, and the next call fills the same memory.
    """
    earlier = dict(kept or {})
    dtype, pack = model.hardware.dtype, can_pack(model)
    # A layer whose `forward` someone else replaced is left alone.
    linears: list[Any] = [module for module in model.network.modules() if type(module) in (nn.Linear, Conv1D)]
    layers = [layer for layer in linears if "forward" not in vars(layer)]
    try:
        for layer in (layer for layer in layers if layer.weight.numel()):  # another stage's layer has no weights
            if pack:
                layer.forward = Packed(layer)
            elif dtype != torch.float32:
                # A method, so that compiled layers are compiled once for all layers and rollouts.
                layer.cast_weights, layer.forward = _casts(layer, dtype, earlier.get(layer)), MethodType(_cast, layer)
        if model.hardware.device.type in _JOINING_DEVICES and is_llama_shaped(model.network):
            for layer in model.network.base_model.layers:
                _join(layer.self_attn, ("q_proj", "k_proj", "v_proj"), earlier)
                _join(layer.mlp, ("gate_proj", "up_proj"), earlier)
        if kept is not None:
            kept |= {layer: layer.cast_weights for layer in layers if _is_copied(layer)}
            kept |= {
                block: block.joined_weights for block in model.network.modules() if "joined_weights" in vars(block)
            }
        with nullcontext() if dtype == torch.float32 else cast_experts(model.network, dtype, kept):
            yield
    finally:
        for module in model.network.modules():
            vars(module).pop("joined_weights", None)
        for layer in layers:
            vars(layer).pop("forward", None)
            vars(layer).pop("cast_weights", None)


def _casts(layer: Any, dtype: torch.dtype, earlier: Any) -> tuple[Tensor, Tensor | None]:
    weight, bias = _matrix(layer), None if layer.bias is None else layer.bias.detach()
    if earlier:
        return earlier[0].copy_(weight), None if bias is None else earlier[1].copy_(bias)
    return weight.to(dtype), None if bias is None else bias.to(dtype)


def _is_copied(layer: Any) -> bool:
    return hasattr(layer, "cast_weights") and layer.cast_weights[0].dtype != layer.weight.dtype


def _join(block: Any, names: tuple[str, ...], earlier: dict[nn.Module, Any]) -> None:
    """Puts the casts of projections with one input side by side. Weights that needed no copy get none."""
    parts = [getattr(block, name) for name in names]
    if block in earlier:  # the parts' casts are views of it
        block.joined_weights = earlier[block]
    elif all(map(_is_copied, parts)):
        weights, biases = zip(*(part.cast_weights for part in parts), strict=True)
        sizes, weight, bias = (
            list(map(len, weights)),
            torch.cat(weights),
            None if biases[0] is None else torch.cat(biases),
        )
        block.joined_weights = weight, bias
        for index, part in enumerate(parts):
            part.cast_weights = weight.split(sizes)[index], None if bias is None else bias.split(sizes)[index]


def _matrix(layer: Any) -> Tensor:
    return (layer.weight.T if isinstance(layer, Conv1D) else layer.weight).detach()


def _cast(layer: Any, inputs: Tensor) -> Tensor:
    weight, bias = layer.cast_weights
    return nn.functional.linear(inputs.to(weight.dtype), weight, bias)
