"""The gradients of an optimizer's weights: their memory, and their sum over the data ranks."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn import Parameter

from burnish.parallel.mesh import Axis
from burnish.parallel.placements import local

_BUCKET_NUMBERS = 2**24
_ALIGNMENT = 64


@dataclass(eq=False)
class _Bucket:
    """Gradients that are views of one tensor, which is summed in one call."""

    starts: dict[Parameter, int] = field(default_factory=dict)
    size: int = 0
    values: Tensor = field(default_factory=partial(torch.empty, 0))
    awaited: int = 0  # gradients that the backward pass has yet to finish

    def allocate(self) -> None:
        self.values = next(iter(self.starts)).new_zeros(self.size)
        for weight, start in self.starts.items():
            weight.grad = self.values.as_strided(weight.shape, torch.empty_like(weight, device="meta").stride(), start)


class Gradients:
    """They are zeros rather than None during a step, so that a skipped pass equals one of zeros.

    On a GPU they exist only from a step's first pass to its update, which leaves their room to the KV cache. On a CPU
    they stay, so that they do not fragment the heap.
    """

    def __init__(self, weights: Sequence[Parameter], replicated: Collection[Parameter], ranks: Axis) -> None:
        """`weights` are in the order in which a backward pass finishes them. The `replicated` ones are summed here."""
        self._weights, self._ranks, self._buckets = weights, ranks, list[_Bucket]()
        self._stay = all(weight.device.type == "cpu" for weight in weights)
        self._exist = self._are_summed = self._is_watching = False
        self._sums: list[Any] = []  # under way, one for each of the first buckets
        for weight in (weight for weight in weights if weight in replicated and ranks.size > 1):
            if not self._buckets or self._buckets[-1].size >= _BUCKET_NUMBERS:
                self._buckets.append(_Bucket())
            bucket = self._buckets[-1]
            bucket.starts[weight] = bucket.size
            bucket.size += weight.numel() + -weight.numel() % _ALIGNMENT
            weight.register_post_accumulate_grad_hook(partial(self._finished, bucket))
        if self._stay:
            self.allocate()

    def allocate(self) -> None:
        if self._exist:
            return
        for weight in self._weights:
            weight.grad = None
        for bucket in self._buckets:
            bucket.allocate()
        for weight in self._weights:
            weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad
        self._exist = True

    def before_pass(self) -> None:
        """After an earlier pass every rank holds the sum so far, which the next sum must count once."""
        self.allocate()
        for bucket in self._buckets if self._are_summed and self._ranks.rank else ():
            bucket.values.zero_()
        self._are_summed = False

    def sum_as_they_finish(self) -> None:
        """Before this rank's last backward pass. `sum` must follow on every rank, even after a failure."""
        self._is_watching = True
        for bucket in self._buckets:
            bucket.awaited = len(bucket.starts)

    def _finished(self, bucket: _Bucket, _: Tensor) -> None:
        bucket.awaited -= 1
        # Always in the same order, since the ranks' calls are matched by it.
        for ready in self._buckets[len(self._sums) :] if self._is_watching else ():
            if ready.awaited:
                return
            self._start_sum(ready)

    def _start_sum(self, bucket: _Bucket) -> None:
        self._sums.append(dist.all_reduce(bucket.values, group=self._ranks.group, async_op=True))

    def sum(self) -> None:
        self.allocate()
        for bucket in self._buckets[len(self._sums) :] if not self._are_summed else ():
            self._start_sum(bucket)
        for started in self._sums:
            started.wait()
        self._sums, self._are_summed, self._is_watching = [], True, False

    def clear(self) -> None:
        self._sums, self._are_summed, self._is_watching, self._exist = [], False, False, self._stay
        for weight in self._weights:
            if self._stay and weight.grad is not None:
                local(weight.grad).zero_()
            else:
                weight.grad = None
        for bucket in () if self._stay else self._buckets:
            bucket.values = torch.empty(0)
