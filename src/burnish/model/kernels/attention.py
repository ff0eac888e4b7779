"""Tree attention through attention.c, in one call per layer."""

import math
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.data.tree import Tree
from burnish.model.attention import Scoring, Unsupported, sink_gradient
from burnish.model.kernels.library import build, call, structure
from burnish.model.segment_attention import SegmentAttention

_UNLIMITED = 2**31 - 1  # the kernel compares positions in 32 bits
_Arguments = structure(
    ("tokens heads key_heads", c_int64),
    ("scale", c_double),
    ("ends positions horizons query key value output normalizer sinks", c_void_p),
)


@cache
def _library(dim: int, value_dim: int) -> Any:
    return build(f"-DDIM={dim}", f"-DVALUE_DIM={value_dim}", Path(__file__).with_name("attention.c"))


def _call(name: str, tree: Tree, scoring: Scoring, tensors: tuple[Any, ...], *others: Any) -> None:
    """`tensors` are those of the structure, from the query on."""
    query, key, value = tensors[:3]
    tokens, heads, dim = query.shape
    horizons = scoring.horizon(tree.positions, _UNLIMITED).clip(max=_UNLIMITED)
    addresses: list[int | None] = [array.ctypes.data for array in (tree.ends, tree.positions, horizons)]
    addresses += [None if tensor is None else tensor.data_ptr() for tensor in tensors]
    arguments = _Arguments(tokens, heads, len(key), scoring.scale, *addresses)
    call(name, arguments, *others, library=_library(dim, value.shape[2]))


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, tree: Tree, scoring: Scoring
    ) -> Tensor:
        output, normalizer = query.new_empty(*query.shape[:2], value.shape[2]), query.new_empty(query.shape[:2])
        tensors = (query, key, value, output, normalizer, sinks)
        _call("attend", tree, scoring, tensors)
        ctx.save_for_backward(*tensors)
        ctx.tree, ctx.scoring = tree, scoring
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, output, normalizer, sinks = tensors = ctx.saved_tensors
        threads = torch.get_num_threads()
        parts = threads // math.gcd(threads, len(key))  # so that the threads get equally many
        grad_query, grad_sinks = torch.empty_like(query), None
        grad_key, grad_value = key.new_zeros(parts, *key.shape), value.new_zeros(parts, *value.shape)
        grads = (grad.contiguous(), grad_query, grad_key, grad_value)
        _call("attend_backward", ctx.tree, ctx.scoring, tensors, *grads, parts)
        if ctx.needs_input_grad[3]:
            grad_sinks = sink_gradient(sinks, normalizer.T, grad.transpose(0, 1), output.transpose(0, 1))
        return grad_query, grad_key.sum(0), grad_value.sum(0), grad_sinks, None, None


class KernelAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree, self._device = tree, device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if not query.shape[1] == key.shape[1] == len(self._tree) or len(query) % len(key):
            raise Unsupported("its attention adds or pools tokens")
        dim, value_dim = query.shape[-1], value.shape[-1]
        fits = dim == key.shape[-1] and key.shape[:2] == value.shape[:2] and dim % 8 == value_dim % 8 == 0
        if scoring.cap or not fits or not _library(dim, value_dim):
            return SegmentAttention(self._tree, self._device)(query, key, value, scoring)
        tensors = (tensor.float().contiguous() for tensor in (query.transpose(0, 1), key, value))
        sinks = None if scoring.sinks is None else scoring.sinks.float().expand(len(query)).contiguous()
        return _Attend.apply(*tensors, sinks, self._tree, scoring).transpose(0, 1).to(query.dtype)
