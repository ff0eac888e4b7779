"""RMS norms, SiLU gates and rotations through elementwise.c. None keeps more than its inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from burnish.model.kernels.library import call


class Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, gain: Tensor, epsilon: float) -> Tensor:
        assert inputs.shape[-1:] == gain.shape
        ctx.save_for_backward(inputs, gain)
        ctx.sizes, output = (inputs.numel() // len(gain), len(gain), float(epsilon)), inputs.new_empty(inputs.shape)
        call("norm", *ctx.sizes, inputs.contiguous(), gain, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, gain = ctx.saved_tensors
        grad_inputs, grad_gains = inputs.new_empty(inputs.shape), gain.new_zeros(torch.get_num_threads(), len(gain))
        call("norm_backward", *ctx.sizes, inputs.contiguous(), gain, grad.contiguous(), grad_inputs, grad_gains)
        return grad_inputs, grad_gains.sum(0), None


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        assert gate.shape == up.shape
        ctx.save_for_backward(gate, up)
        output = gate.new_empty(gate.shape)
        call("gate", gate.numel(), gate.contiguous(), up.contiguous(), output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return gate_gradients(gate, up, grad)


def gate_gradients(gate: Tensor, up: Tensor, grad: Tensor) -> tuple[Tensor, Tensor]:
    grads = grad.new_empty(grad.shape), grad.new_empty(grad.shape)
    call("gate_backward", grad.numel(), gate.contiguous(), up.contiguous(), grad.contiguous(), *grads)
    return grads


class Rotation(torch.autograd.Function):
    """Of [tokens, heads, dim], by angles that repeat in the second half of `dim`."""

    @staticmethod
    def forward(ctx: Any, heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        assert cos.shape == sin.shape == heads.shape[::2] and heads.shape[2] % 2 == 0
        ctx.angles, output = (cos.contiguous(), sin.contiguous()), heads.new_empty(heads.shape)
        call("rotate", *heads.shape, 1, heads.contiguous(), *ctx.angles, output)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        output = grad.new_empty(grad.shape)
        call("rotate", *grad.shape, -1, grad.contiguous(), *ctx.angles, output)
        return output, None, None
