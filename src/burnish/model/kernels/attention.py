"""Tree attention through attention.c, in one call per layer."""

import math
from ctypes import c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.data.tree import Tree
from burnish.model.attention import Scoring, Unsupported
from burnish.model.kernels.library import build, call, structure
from burnish.model.segment_attention import SegmentAttention

_Arguments = structure(
    ("tokens heads key_heads window", c_int64),
    ("scale", c_double),
    ("ends positions query key value output normalizer", c_void_p),
)


@cache
def _library(dim: int) -> Any:
    return build(f"-DDIM={dim}", Path(__file__).with_name("attention.c"))


def _arguments(tree: Tree, scoring: Scoring, query: Tensor, key: Tensor, *others: Tensor) -> Any:
    tokens, heads, _ = query.shape
    addresses = [tree.ends.ctypes.data, tree.positions.ctypes.data, *(t.data_ptr() for t in (query, key, *others))]
    return _Arguments(tokens, heads, len(key), min(scoring.window or tokens, tokens), scoring.scale, *addresses)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, tree: Tree, scoring: Scoring) -> Tensor:
        tensors = (query, key, value, torch.empty_like(query), query.new_empty(query.shape[:2]))
        call("attend", _arguments(tree, scoring, *tensors), library=_library(query.shape[2]))
        ctx.save_for_backward(*tensors)
        ctx.tree, ctx.scoring = tree, scoring
        return tensors[3]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, threads = ctx.saved_tensors, torch.get_num_threads()
        query, key = tensors[:2]
        parts = threads // math.gcd(threads, len(key))  # so that the threads get equally many
        grad_query, (grad_key, grad_value) = torch.empty_like(query), key.new_zeros(2, parts, *key.shape)
        arguments = _arguments(ctx.tree, ctx.scoring, *tensors)
        grads = (grad.contiguous(), grad_query, grad_key, grad_value)
        call("attend_backward", arguments, *grads, parts, library=_library(query.shape[2]))
        return grad_query, grad_key.sum(0), grad_value.sum(0), None, None


class KernelAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree, self._device = tree, device

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if not query.shape[1] == key.shape[1] == len(self._tree) or len(query) % len(key):
            raise Unsupported("its attention adds or pools tokens")
        dim = query.shape[-1]
        if scoring.cap or dim != key.shape[-1] or key.shape != value.shape or dim % 8 or not _library(dim):
            return SegmentAttention(self._tree, self._device)(query, key, value, scoring)
        tensors = (tensor.float().contiguous() for tensor in (query.transpose(0, 1), key, value))
        return _Attend.apply(*tensors, self._tree, scoring).transpose(0, 1).to(query.dtype)
