"""Random answers of full length, to profile the trainer without waiting for a sampler."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from burnish.sampling.samples import Sample, SamplingParams


@dataclass(frozen=True)
class DummySampler:
    vocabulary: int

    def __call__(self, samples: Sequence[Sample], params: SamplingParams) -> None:
        for sample in samples:
            # Their first tokens differ, so that the tree shares nothing of them.
            rest = sample.random.integers(self.vocabulary, size=sample.limit - 1).tolist()
            sample.ids, sample.finished = [sample.number % self.vocabulary, *rest], True
            sample.logprobs = [-math.log(self.vocabulary)] * sample.limit
