"""Tree attention on any device, one call per branch-free segment.

In depth-first order a segment's descendants follow it directly, so the segment is a slice of the keys, and all
who attend to it are a slice of the queries. The partial results merge by their log-sum-exp. No key is copied.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from burnish.data.tree import Tree
from burnish.model.attention import Scoring, sink_gradient
from burnish.objectives.transfer import sent

TILE = 512  # the portable kernel holds at most TILE x TILE scores per head
HIDDEN = -1e30  # finite, so that a query that sees none of a tile's keys gives no NaN

flash_forward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward


@dataclass(frozen=True)
class _FlashKernel:
    """PyTorch's CPU kernel. Its causal mask starts at the top left, so descendants see the whole segment."""

    segments: list[tuple[int, int, int]]
    scale: float

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        return ((slice(start, end), slice(start, stop)) for start, stop, end in self.segments)

    def forward(self, block: tuple[slice, slice], *tensors: Tensor) -> list[Tensor]:
        return [part[0] for part in flash_forward(*(t[None] for t in tensors), 0.0, True, scale=self.scale)]

    def backward(self, block: tuple[slice, slice], *tensors: Tensor) -> list[Tensor]:
        return [part[0] for part in _flash_backward(*(t[None] for t in tensors), 0.0, True, scale=self.scale)]


@dataclass(frozen=True)
class _PortableKernel:
    """Matrix products in float32, a tile at a time. Handles windows, chunks and caps."""

    segments: list[tuple[int, int, int]]
    tree: Tree
    positions: Tensor
    scoring: Scoring

    def blocks(self) -> Iterator[tuple[slice, slice]]:
        depth = self.tree.positions
        for start, stop, end in self.segments:
            for first in range(start, stop, TILE):
                keys = slice(first, min(first + TILE, stop))
                for queries in (slice(at, min(at + TILE, end)) for at in range(first, end, TILE)):
                    if self.scoring.earliest(depth[queries].min()) <= depth[keys.stop - 1]:
                        yield queries, keys

    def _scores(self, block: tuple[slice, slice], query: Tensor, key: Tensor) -> tuple[Tensor, Tensor | float]:
        """Masked scores as [key heads, queries per key head, queries, keys], and their slope in the raw products."""
        scale, cap = self.scoring.scale, self.scoring.cap
        scores = _grouped(query, key) @ key.float()[:, None].mT * scale
        slope: Tensor | float = scale
        if cap:
            scores = torch.tanh(scores / cap)
            scores, slope = scores * cap, (1 - scores.square()) * scale
        queries, keys = self.positions[block[0], None], self.positions[None, block[1]]
        return scores.masked_fill_((keys > queries) | (keys < self.scoring.earliest(queries)), HIDDEN), slope

    def forward(self, block: tuple[slice, slice], *tensors: Tensor) -> list[Tensor]:
        query, key, value = tensors
        scores, _ = self._scores(block, query, key)
        return [(scores.softmax(-1) @ value.float()[:, None]).flatten(0, 1), scores.logsumexp(-1).flatten(0, 1)]

    def backward(self, block: tuple[slice, slice], *tensors: Tensor) -> list[Tensor]:
        grad, query, key, value, output, normalizer = tensors
        scores, slope = self._scores(block, query, key)
        grad, weights = _grouped(grad, key), (scores - _grouped(normalizer, key)[..., None]).exp()
        expected = (grad * _grouped(output, key)).sum(-1, keepdim=True)
        grad_scores = weights * (grad @ value.float()[:, None].mT - expected) * slope
        grad_query = (grad_scores @ key.float()[:, None]).flatten(0, 1)
        return [grad_query, (grad_scores.mT @ _grouped(query, key)).sum(1), (weights.mT @ grad).sum(1)]


def _grouped(per_head: Tensor, key: Tensor) -> Tensor:
    return per_head.float().unflatten(0, (len(key), -1))


def _zeros(like: Tensor, dim: int) -> Tensor:
    """[heads, tokens, dim] with tokens outermost in memory, as the model's projections have them."""
    return like.new_zeros(like.shape[1], like.shape[0], dim, dtype=torch.float32).transpose(0, 1)


class _Merged(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None, kernel: Any) -> Tensor:
        output = _zeros(query, value.shape[-1])
        normalizer = torch.full(query.shape[:2], -torch.inf, device=query.device)
        if sinks is not None:  # a sink is a key whose value is zero
            normalizer.copy_(sinks[:, None])
        for queries, keys in kernel.blocks():
            part, part_normalizer = kernel.forward((queries, keys), query[:, queries], key[:, keys], value[:, keys])
            so_far = normalizer[:, queries]
            output[:, queries].lerp_(part.float(), torch.sigmoid(part_normalizer - so_far)[..., None])
            so_far.copy_(torch.logaddexp(so_far, part_normalizer))
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, sinks, output, normalizer)
        ctx.kernel = kernel
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, normalizer = ctx.saved_tensors
        totals = [_zeros(tensor, tensor.shape[-1]) for tensor in (query, key, value)]
        for queries, keys in ctx.kernel.blocks():
            inputs = (grad[:, queries], query[:, queries], key[:, keys], value[:, keys])
            with torch.autocast(query.device.type, enabled=False):  # as in the forward pass
                parts = ctx.kernel.backward((queries, keys), *inputs, output[:, queries], normalizer[:, queries])
            for total, where, part in zip(totals, (queries, keys, keys), parts, strict=True):
                total[:, where].add_(part)
        grad_sinks = sink_gradient(sinks, normalizer, grad, output) if ctx.needs_input_grad[3] else None
        return (*(total.to(query.dtype) for total in totals), grad_sinks, None)


class SegmentAttention:
    def __init__(self, tree: Tree, device: torch.device, *, flash: bool = True) -> None:
        self._tree, self._segments = tree, tree.segments()
        self._positions = sent(tree.positions, device)
        self._longest = int(tree.positions.max()) + 1
        self._flash = flash and device.type == "cpu"

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        kernel: _FlashKernel | _PortableKernel = _FlashKernel(self._segments, scoring.scale)
        windowed = scoring.reach is not None and scoring.reach < self._longest
        if not self._flash or windowed or scoring.cap or key.shape[-1] != value.shape[-1]:
            kernel = _PortableKernel(self._segments, self._tree, self._positions, scoring)
        with torch.autocast(query.device.type, enabled=False):
            return _Merged.apply(query, key, value, scoring.sinks, kernel)
