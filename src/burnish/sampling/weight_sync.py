"""A version of the policy's weights on its way to samplers, and the checks that it arrived."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from burnish.data.groups import Ids, TokenSequence
from burnish.errors import SamplingError
from burnish.model.forward import Model
from burnish.model.info import ModelInfo
from burnish.model.networks import stored_buffers
from burnish.objectives.terms import Outputs
from burnish.parallel.model import mesh_of
from burnish.parallel.saving import whole_weights

_BUCKET_BYTES = 2**27
_PROBE_TOKENS = 32
_EXACT_TOLERANCE = 5e-3  # of the largest gap, in float32
# In 16 bits rounding is large at a few tokens, so the mean is judged. Rounding alone brings it to about 0.1.
_ROUNDED_TOLERANCE = 0.25  # of the mean gap, or a tenth of the log-probs' standard deviation if that is more
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Bucket = dict[str, tuple[np.ndarray, torch.dtype]]  # integer views, which travel between processes without pickling


class StaleWeights(SamplingError):
    """Not worth a retry: a new rollout worker would take its weights in the same way."""


@dataclass(frozen=True)
class Version:
    number: int  # optimizer steps done
    buckets: list[Any]  # handles
    checksums: dict[str, int]
    probe: list[int]
    probe_logprobs: list[float]

    def verify(self, checksums: dict[str, int], logprobs: list[float], *, exact: bool) -> float:
        """Takes what a sampler finds in its own model. Returns the largest gap in the log-probs."""
        gaps, spread = np.abs(np.subtract(logprobs, self.probe_logprobs)), float(np.std(self.probe_logprobs))
        gap = float(gaps.max())
        agrees = gap <= _EXACT_TOLERANCE if exact else gaps.mean() <= max(_ROUNDED_TOLERANCE, spread / 10)
        wrong = next((name for name, held in checksums.items() if held != self.checksums[name]), None)
        problems = [f"the checksum of {wrong} differs"] if wrong else []
        problems += [] if agrees else [f"its log-probs differ by {gap:.2g}"]
        if problems:
            raise StaleWeights(
                f"The sampler does not have the weights of step {self.number}: {', and '.join(problems)}."
            )
        return gap


def publish(model: Model, number: int, prompt: Ids, put: Callable[[Bucket], Any]) -> Version:
    """Every rank takes part. The first hands each bucket to `put`, and only its result is complete."""
    probe = np.resize(prompt, probe_length(model.info)).tolist()  # from its start: many models need their BOS
    version = Version(number, [], {}, probe, probe_logprobs(model, probe))
    for bucket in _arriving(model):
        version.checksums.update((name, checksum(array)) for name, (array, _) in bucket.items())
        version.buckets.append(put(bucket))
    return version


def probe_length(info: ModelInfo) -> int:
    return max(2, min(_PROBE_TOKENS, info.max_length - 1))


def probe_logprobs(model: Model, ids: list[int]) -> list[float]:
    return model.infer([TokenSequence.from_parts([], ids)], Outputs(), len(ids))[0].logprobs.tolist()


def checksum(bits: np.ndarray) -> int:
    return int(bits.sum(dtype=np.int64))


def bits_of(tensor: Tensor) -> np.ndarray:
    return tensor.cpu().contiguous().view(_INTEGERS[tensor.element_size()]).numpy()


def tensors_of(bucket: Bucket) -> dict[str, Tensor]:
    with warnings.catch_warnings(action="ignore"):  # that Ray's memory is read-only
        return {name: torch.from_numpy(bits).view(dtype) for name, (bits, dtype) in bucket.items()}


def _arriving(model: Model) -> Iterator[Bucket]:
    """At the first rank: its own stage's buckets, then each later stage's."""
    mesh = mesh_of(model)
    stages, speaks = mesh.pipeline, mesh.data.rank == mesh.tensor.rank == 0
    # An adapter stays in float32, as it is in the trainer's forward pass.
    dtype = torch.float32 if model.adapter else model.hardware.dtype
    weights = ((name, weight.to(dtype)) for name, weight in whole_weights(model, trained_only=bool(model.adapter)))
    buffers = stored_buffers(model.network) if mesh.leads and not model.adapter else {}
    # Joining a weight takes all its ranks, so those that send nothing must still run through the generator.
    for bucket in _in_buckets(chain(weights, buffers.items()) if speaks else filter(lambda _: False, weights)):
        if mesh.leads:
            yield bucket
        else:
            dist.send_object_list([bucket], group=stages.group, group_dst=0)
    if speaks and not mesh.leads:
        dist.send_object_list([None], group=stages.group, group_dst=0)
    for stage in range(1, stages.size) if mesh.leads else ():
        while True:
            received: list[Any] = [None]
            dist.recv_object_list(received, group=stages.group, group_src=stage)
            if received[0] is None:
                break
            yield received[0]


def _in_buckets(weights: Iterable[tuple[str, Tensor]]) -> Iterator[Bucket]:
    bucket: Bucket = {}
    for name, weight in weights:
        bucket[name] = bits_of(weight), weight.dtype
        if sum(bits.nbytes for bits, _ in bucket.values()) >= _BUCKET_BYTES:
            yield bucket
            bucket = {}
    if bucket:
        yield bucket
