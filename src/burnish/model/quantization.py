"""Frozen linear layers in 4 bits, through bitsandbytes: NF4 in blocks of 64 weights, each with a float32 scale."""

import logging
import sys
from functools import cache
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from burnish.errors import InputError
from burnish.model.multimodal import is_in_tower

_BLOCK = 64
_ALIGNMENT = 16  # bytes


def check_installed(why: str = "quantize") -> None:
    if find_spec("bitsandbytes") is None:
        raise InputError(f"{why} needs bitsandbytes. Run: pip install 'burnish[quantize]'")


@cache
def _import_bitsandbytes() -> None:
    """On some CPUs its import would fetch code from the hub and run it, for a kernel that we never call."""
    log, kernels = logging.getLogger("bitsandbytes.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], log.disabled = None, True  # type: ignore[assignment]
    try:
        import bitsandbytes  # noqa: F401
    finally:
        del sys.modules["kernels"]
        sys.modules.update({"kernels": kernels} if kernels else {})
        log.disabled = False


class QuantizedLinear(nn.Linear):
    """Its one parameter holds the codes and then the scales, as bytes viewed in the computation's type.

    So it is moved, offloaded and sharded like any other, and no mixed precision ever casts it. bitsandbytes' own
    `Linear4bit` is not used: on some CPUs, one forward pass in eval mode makes it stop passing gradients on.
    """

    packed: nn.Parameter
    transposed: bool  # it was a Conv1D

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """Computed on every reading, for DoRA and for model code that multiplies by itself."""
        import bitsandbytes

        matrix = bitsandbytes.functional.dequantize_4bit(*self._codes())
        return matrix.T if self.transposed else matrix

    def forward(self, input: Tensor) -> Tensor:
        import bitsandbytes

        codes, state = self._codes()
        output = bitsandbytes.matmul_4bit(input.to(state.dtype), codes.T, state)
        return output if self.bias is None else output + self.bias.to(output.dtype)

    def _codes(self) -> tuple[Tensor, Any]:
        import bitsandbytes

        shape, data = torch.Size([self.out_features, self.in_features]), self.packed.detach().view(torch.uint8)
        codes, scales = data[: -(-shape.numel() // 2)], data[_scales_start(shape.numel()) :].view(torch.float32)
        settings = {"blocksize": _BLOCK, "quant_type": "nf4", "dtype": self.packed.dtype}
        return codes[:, None], bitsandbytes.functional.QuantState(scales, shape, **settings)


def _scales_start(weights: int) -> int:
    return -(-weights // (2 * _ALIGNMENT)) * _ALIGNMENT


def quantizable(network: Any) -> list[Any]:
    """The text model's layers that Transformers would quantise. Ask before an adapter adds its own."""
    exact = {"score", *(network._keep_in_fp32_modules or ())}
    return [
        module
        for name, module in network.named_modules()
        if type(module) in (nn.Linear, Conv1D) and module is not network.get_output_embeddings()
        if exact.isdisjoint(name.split(".")) and not is_in_tower(name)
    ]


@torch.no_grad()
def quantize(layer: Any, dtype: torch.dtype, device: torch.device) -> None:
    """In place, so that an adapter around the layer keeps it. The work is done on `device`."""
    weight, transposed = layer._parameters.pop("weight"), isinstance(layer, Conv1D)
    matrix = weight.data.T if transposed else weight.data
    start = _scales_start(matrix.numel())
    data = torch.zeros(start + 4 * -(-matrix.numel() // _BLOCK), dtype=torch.uint8, device=weight.device)
    if not weight.is_meta:
        codes, state = _quantized(matrix.to(device))
        data[: len(codes)], data[start:] = codes[:, 0].cpu(), state.absmax.cpu().view(torch.uint8)
    layer.__class__, layer.transposed = QuantizedLinear, transposed
    layer.out_features, layer.in_features = matrix.shape
    layer.packed = nn.Parameter(data.view(dtype), requires_grad=False)
    weight.data = weight.new_empty(0)  # whoever still lists the parameter must not keep its values alive


@torch.no_grad()
def round_to_nf4(layer: Any) -> None:
    """Gives a plain layer the values that it has in 4 bits."""
    transposed = isinstance(layer, Conv1D)
    codes, state = _quantized(layer.weight.T if transposed else layer.weight)
    matrix = sys.modules["bitsandbytes"].functional.dequantize_4bit(codes, state)
    layer.weight.data = matrix.T.contiguous() if transposed else matrix


def _quantized(matrix: Tensor) -> tuple[Tensor, Any]:
    _import_bitsandbytes()
    from bitsandbytes.functional import quantize_4bit

    return quantize_4bit(matrix.float().contiguous(), blocksize=_BLOCK, quant_type="nf4")


def packed_weights(module: Any) -> set[Any]:
    return {layer.packed for layer in module.modules() if isinstance(layer, QuantizedLinear)}
