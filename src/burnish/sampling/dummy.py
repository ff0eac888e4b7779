"""The dummy backend: completions of full length, to profile the trainer without waiting for a sampler."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from burnish.sampling.samples import Request


@dataclass(frozen=True)
class DummySampler:
    vocabulary: int

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, requests: Sequence[Request]) -> None:
        for request in requests:
            sample = request.sample
            # Their first tokens differ, so that the tree shares nothing of them.
            rest = request.random.integers(self.vocabulary, size=sample.limit - 1).tolist()
            sample.ids, sample.finished = [request.number % self.vocabulary, *rest], True
            sample.logprobs = [-math.log(self.vocabulary)] * sample.limit
