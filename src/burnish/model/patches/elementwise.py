"""Elementwise ops: norms and gates take no matrix product to get back, and are about 40% of a Llama's activations."""

import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.kernels.elementwise import Gate, Norm
from burnish.model.patches.gradient_checkpointing import checkpointed
from burnish.model.projections import GatedProjection, is_direct, project

_GATED_PARTS = {"gate_proj", "up_proj", "down_proj", "act_fn"}


def patch_elementwise_ops(network: Any, *, kernels: bool) -> None:
    """Makes each keep only its inputs. It runs as a C kernel where a trial shows that to compute the same."""
    # As methods: `torch.compile` would compile every layer anew for a callable of its own.
    for module in network.modules():
        if type(module).__name__.endswith("RMSNorm"):
            kernel = kernels and _kernel_for(module, (_kernel_norm, _kernel_centred_norm), 1)
            module.forward = MethodType(kernel or _norm, module)
        elif type(module).__name__.endswith("RMSNormGated"):
            kernel = kernels and _kernel_for(module, (_kernel_gated_norm,), 2)
            module.forward = MethodType(kernel or _norm, module)
        elif _is_gated_block(module):
            module.forward = MethodType(_kernel_gated if kernels and _is_silu(module.act_fn) else _gated, module)


def _norm(module: Any, *arguments: Any, **keywords: Any) -> Tensor:
    return checkpointed(type(module).forward, module, *arguments, **keywords)


def _kernel_norm(module: Any, hidden_states: Tensor) -> Tensor:
    return Norm.apply(hidden_states, module.weight, epsilon_of(module))


def _kernel_centred_norm(module: Any, hidden_states: Tensor) -> Tensor:
    return Norm.apply(hidden_states, 1 + module.weight, epsilon_of(module))


def _kernel_gated_norm(module: Any, hidden_states: Tensor, gate: Tensor) -> Tensor:
    return Gate.apply(gate, _kernel_norm(module, hidden_states))


def _gated(block: Any, inputs: Tensor) -> Tensor:
    return _through(block, lambda gate, up: block.act_fn(gate) * up, inputs)


def _kernel_gated(block: Any, inputs: Tensor) -> Tensor:
    if not is_direct(block.down_proj, inputs):
        return _through(block, Gate.apply, inputs)
    return GatedProjection.apply(*project((block.gate_proj, block.up_proj), inputs), block.down_proj.weight)


def _through(block: Any, combine: Callable[[Tensor, Tensor], Tensor], inputs: Tensor) -> Tensor:
    # Recomputation stops at the last tensor that was saved, which is before the down projection multiplies.
    return checkpointed(lambda *both: block.down_proj(combine(*both)), block.gate_proj(inputs), block.up_proj(inputs))


@torch.no_grad()
def _kernel_for(module: Any, kernels: Sequence[Callable[..., Tensor]], arguments: int) -> Any:
    """The first that computes what the norm does, if any."""
    weight, epsilon = getattr(module, "weight", None), epsilon_of(module)
    if epsilon is None or not isinstance(weight, nn.Parameter) or (weight.dim(), weight.dtype) != (1, torch.float32):
        return None
    if len(inspect.signature(module.forward).parameters) != arguments:
        return None
    # The second row is small enough for epsilon to show.
    row = torch.linspace(-1, 2, len(weight))
    inputs = [row * torch.tensor([[[1], [epsilon**0.5]]]), row.flip(0).repeat(1, 2, 1)][:arguments]
    try:
        expected = module(*inputs)
        return next((k for k in kernels if torch.allclose(expected, k(module, *inputs), rtol=1e-5, atol=0)), None)
    except (TypeError, RuntimeError):
        return None


def epsilon_of(norm: Any) -> Any:
    return getattr(norm, "variance_epsilon", getattr(norm, "eps", None))


def _is_silu(activation: Any) -> bool:
    inputs = torch.linspace(-200, 200, 999)
    return not list(activation.parameters()) and torch.equal(activation(inputs.clone()), nn.functional.silu(inputs))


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
