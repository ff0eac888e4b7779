"""Linear layers in a CPU's training pass, whose products add to the gradients directly.

Autograd would write each product to a new tensor and add that in a further pass over memory.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.kernels.elementwise import Gate, gate_gradients


def project(layers: Sequence[Any], inputs: Tensor) -> Sequence[Tensor]:
    """Each layer's output."""
    if not all(is_direct(layer, inputs) for layer in layers):
        return [layer(inputs) for layer in layers]
    return _Projections.apply(inputs, *(layer.weight for layer in layers))


def is_direct(layer: Any, inputs: Tensor) -> bool:
    """Whether calling the layer would be one float32 product with a trained weight, and no more."""
    if not inputs.is_cpu or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return False
    if type(layer) is not nn.Linear or layer.bias is not None or type(layer.weight) is not nn.Parameter:
        return False
    hooks = (layer._forward_pre_hooks, layer._forward_hooks, layer._backward_pre_hooks, layer._backward_hooks)
    is_float32 = layer.weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and layer.weight.requires_grad and not any(hooks) and "forward" not in vars(layer)


def gradient_buffer(ctx: Any, index: int) -> Tensor | None:
    """The `.grad` of a function's tensor argument, if all that this backward pass would do is add to it."""
    node = ctx.next_functions[index][0]
    weight = getattr(node, "variable", None)
    if weight is None or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    try:
        return weight.grad if torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # under `torch.autograd.grad`, which returns the gradient and leaves `.grad` alone
        return None


def _weight_gradient(ctx: Any, index: int, grad: Tensor, inputs: Tensor) -> Tensor | None:
    buffer = gradient_buffer(ctx, index)
    if buffer is None:
        return _rows(grad).T @ _rows(inputs)
    buffer.addmm_(_rows(grad).T, _rows(inputs))
    return None


def _rows(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


class _Projections(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(inputs, *weights)
        return tuple(nn.functional.linear(inputs, weight) for weight in weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        inputs, *weights = ctx.saved_tensors
        grad_weights = [_weight_gradient(ctx, 1 + index, grad, inputs) for index, grad in enumerate(grads)]
        if not ctx.needs_input_grad[0]:
            return None, *grad_weights
        grad_inputs = _rows(grads[0]) @ weights[0]
        for grad, weight in zip(grads[1:], weights[1:], strict=True):
            grad_inputs.addmm_(_rows(grad), weight)
        return grad_inputs.view(inputs.shape), *grad_weights


class GatedProjection(torch.autograd.Function):
    """Of the SiLU gate's output, which is computed again in the backward pass."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return nn.functional.linear(Gate.apply(gate, up), weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        grad_weight = _weight_gradient(ctx, 2, grad, Gate.apply(gate, up))
        return *gate_gradients(gate, up, grad @ weight), grad_weight
