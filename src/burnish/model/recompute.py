"""Trading computation in the backward pass for memory."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.errors import InputError

_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def recompute_layers(network: Any, layers: list[Any] | None = None) -> None:
    """Keeps only each layer's input. Transformers' own switch needs training mode, which turns dropout on."""
    names = network._no_split_modules or ()
    layers = layers or [
        m for m in network.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in names
    ]
    if not layers:
        raise InputError("recompute: this model does not mark its layers. Set recompute=false.")
    for layer in layers:
        layer.forward = partial(_recomputed, layer.forward)


def recompute_cheap_steps(network: Any) -> None:
    """Drops what takes no matrix product to get back: about 40% of a Llama's activations."""
    for module in network.modules():
        if type(module).__name__.endswith("RMSNorm"):
            module.forward = partial(_recomputed, module.forward)
        elif _is_gated_block(module):
            module.forward = partial(_gated, module)


def _recomputed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)


def _gated(block: Any, inputs: Tensor) -> Tensor:
    # Recomputation stops at the last tensor that was saved, which is before the down projection multiplies.
    return _recomputed(
        lambda gate, up: block.down_proj(block.act_fn(gate) * up), block.gate_proj(inputs), block.up_proj(inputs)
    )


@torch.no_grad()
def _is_gated_block(module: Any) -> bool:
    """Whether it computes just what `_gated` does, also on inputs large enough to meet a clamp."""
    if dict(module.named_children()).keys() != _GATED_PARTS or type(module.down_proj) is not nn.Linear:
        return False
    weight = module.down_proj.weight
    inputs = torch.linspace(-1000, 1000, len(weight)).to(weight)[None, None]
    try:
        return torch.equal(module(inputs), _gated(module, inputs))
    except (TypeError, RuntimeError):
        return False
