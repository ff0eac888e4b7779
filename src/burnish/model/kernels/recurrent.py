"""Causal convolutions and the gated delta rule through convolution.c and delta_rule.c, on trees and in the sampler."""

from ctypes import c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from burnish.data.tree import Indices
from burnish.model.kernels.library import build, call, structure
from burnish.model.recurrent.segments import Segments

_LONGEST = 16  # tokens whose states the backward pass holds at a time
_ACTIVATES = {None: 0, "silu": 1, "swish": 1}

# As in delta_rule.c.
_Inputs = structure(
    ("heads key_heads segments roots", c_int64), ("stops sources after query key value log_decay beta", c_void_p)
)
_Gradients = structure(("query key value log_decay beta", c_void_p))


@cache
def _convolution_library() -> Any:
    return build(Path(__file__).with_name("convolution.c"))


@cache
def _delta_library(key_dim: int, value_dim: int) -> Any:
    sizes = f"-DKEY_DIM={key_dim}", f"-DVALUE_DIM={value_dim}", f"-DLONGEST={_LONGEST}"
    return build(*sizes, Path(__file__).with_name("delta_rule.c"))


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor, activates: int, windows: Indices) -> Tensor:
        assert weight.shape == (windows.shape[1], inputs.shape[1])
        ctx.save_for_backward(inputs, weight, bias)
        ctx.windows, output = windows, inputs.new_empty(len(windows), inputs.shape[1])
        ctx.sizes = (*output.shape, len(weight), activates, windows.ctypes.data)
        call("convolve", *ctx.sizes, inputs, weight, bias, output, library=_convolution_library())
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        grads = [torch.zeros_like(tensor) for tensor in tensors]
        call("convolve_backward", *ctx.sizes, *tensors, grad.contiguous(), *grads, library=_convolution_library())
        return *grads, None, None


def convolve(inputs: Tensor, layer: nn.Conv1d, activation: str | None, windows: Indices) -> Tensor:
    """`inputs` are [rows, channels], and `windows` has the rows that each token reads."""
    bias = inputs.new_zeros(inputs.shape[1]) if layer.bias is None else layer.bias
    return _Convolve.apply(inputs, layer.weight.squeeze(1).T.contiguous(), bias, _ACTIVATES[activation], windows)


def convolve_step(inputs: Tensor, layer: nn.Conv1d, activation: str | None, pool: Tensor, slots: Tensor) -> Tensor:
    """`inputs` are [rows, channels], and `pool` is [slots, channels, taps]."""
    assert pool.shape[1:] == (inputs.shape[1], layer.weight.shape[2]) and len(layer.weight) == inputs.shape[1]
    output, slots, bias = inputs.new_empty(inputs.shape), slots.contiguous(), 0 if layer.bias is None else layer.bias
    sizes = (*inputs.shape, pool.shape[2], _ACTIVATES[activation], slots.data_ptr())
    call("convolve_step", *sizes, inputs.contiguous(), layer.weight, bias, pool, output, library=_convolution_library())
    return output


def _inputs(tensors: tuple[Tensor, ...], counts: tuple[int, int], *tables: int) -> tuple[Any, Any]:
    """The structure that points at the tensors, and the library for their sizes."""
    query, key, value, log_decay, beta = tensors
    (tokens, key_heads, key_dim), (_, heads, value_dim) = key.shape, value.shape
    assert query.shape == key.shape and log_decay.shape == beta.shape == value.shape[:2] == (tokens, heads)
    assert all(tensor.dtype == torch.float32 for tensor in tensors)
    if heads % key_heads or key_dim % 2 or value_dim % 8:
        raise ValueError("the kernel takes keys of an even size and values of a multiple of 8")
    inputs = _Inputs(heads, key_heads, *counts, *tables, *(tensor.data_ptr() for tensor in tensors))
    return inputs, _delta_library(key_dim, value_dim)


def _tree_inputs(tensors: tuple[Tensor, ...], segments: Segments) -> tuple[Any, Any]:
    assert len(tensors[0]) == segments.tokens
    tables = (table.ctypes.data for table in (segments.stops, segments.sources, segments.after))
    return _inputs(tensors, (len(segments), segments.roots), *tables)


class _DeltaRule(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, starts: Tensor, segments: Segments, *tensors: Tensor) -> tuple[Tensor, Tensor]:
        inputs, library = _tree_inputs(tensors, segments)
        assert starts.shape == (segments.roots, inputs.heads, tensors[1].shape[2], tensors[2].shape[2])
        output, states = torch.empty_like(tensors[2]), starts.new_empty(len(starts) + len(segments), *starts.shape[1:])
        states[: len(starts)] = starts
        call("delta_rule", inputs, states, output, library=library)
        ctx.save_for_backward(*tensors)
        ctx.mark_non_differentiable(states)
        ctx.set_materialize_grads(False)
        ctx.starts, ctx.segments = starts, segments
        return output, states

    @staticmethod
    def backward(ctx: Any, grad: Tensor, _: None) -> tuple[Tensor | None, ...]:
        tensors, whole, starts = ctx.saved_tensors, ctx.segments, ctx.starts.contiguous()
        cuts = range(_LONGEST - 1, whole.tokens, _LONGEST)
        segments = whole.table("short", lambda: Segments(whole.ends, whole.device, cuts))
        inputs, library = _tree_inputs(tensors, segments)
        (tokens, key_heads, key_dim), room = tensors[1].shape, segments.roots + len(segments) + _LONGEST
        by_key_head = grad.new_empty(2, tokens, key_heads, inputs.heads // key_heads, key_dim)
        grads = [*by_key_head, *map(torch.empty_like, tensors[2:])]
        scratch = grad.new_empty(torch.get_num_threads(), room, *starts.shape[2:])
        targets = _Gradients(*(tensor.data_ptr() for tensor in grads))
        call("delta_rule_backward", inputs, starts, grad.contiguous(), scratch, targets, library=library)
        return None, None, *(by_key_head.sum(3) if inputs.heads > key_heads else by_key_head.squeeze(3)), *grads[2:]


def delta_rule(tensors: tuple[Tensor, ...], starts: Tensor, segments: Segments) -> tuple[Tensor, Tensor]:
    """Of the tokens' queries, keys, values, log decays and betas. Also returns the states, by their numbers."""
    return _DeltaRule.apply(starts, segments, *(tensor.contiguous() for tensor in tensors))


def delta_rule_step(tensors: tuple[Tensor, ...], pool: Tensor, slots: Tensor) -> Tensor:
    tensors, slots = tuple(tensor.contiguous() for tensor in tensors), slots.contiguous()
    inputs, library = _inputs(tensors, (len(slots), 0), 0, slots.data_ptr(), 0)
    assert pool.shape[1:] == (inputs.heads, tensors[1].shape[2], tensors[2].shape[2]) and len(slots) == len(tensors[0])
    output = torch.empty_like(tensors[2])
    call("delta_rule_step", inputs, pool, output, library=library)
    return output
