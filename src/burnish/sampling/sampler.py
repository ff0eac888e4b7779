"""From prompts to completions, whichever backend draws the tokens."""

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from burnish.config.sections import Rollout
from burnish.data.groups import Ids
from burnish.data.template import Template
from burnish.model.forward import Model
from burnish.parallel.model import mesh_of
from burnish.sampling.builtin import TreeSampler
from burnish.sampling.eager import EagerSampler
from burnish.sampling.samples import Sample, SamplingParams


class Sampler:
    """Reads the model's weights as they are at each call."""

    def __init__(self, model: Model, template: Template, cache_tokens: int, engine: str = "builtin") -> None:
        self._model, self._max_length, self.template, self.mesh = model, model.info.max_length, template, mesh_of(model)
        build = partial(TreeSampler, model, model.backend) if model.backend else partial(EagerSampler, model)
        self._backend = self._fill_at_random if engine == "dummy" else model.gathered(lambda: build(cache_tokens))

    def generate(
        self, prompts: Sequence[Ids], settings: Rollout, seed: tuple[int, ...], first_place: int = 0
    ) -> list[tuple[Sample, str]]:
        """`group_size` completions of each prompt in turn. The randomness of each comes from `seed` and its place."""
        samples = [
            Sample(
                ids,
                min(settings.max_new_tokens, self._max_length - len(ids)),
                np.random.default_rng([*seed, place, index]),
                number=place * settings.group_size + index,
            )
            for place, ids in enumerate(prompts, first_place)
            for index in range(settings.group_size)
        ]
        params = SamplingParams(settings, self.template.stop_ids, partial(self.template.decode, special=True))
        return [(sample, self._text(sample, params)) for sample in self._finish(samples, params)]

    def _finish(self, samples: list[Sample], params: SamplingParams) -> list[Sample]:
        def finish(share: Sequence[Sample]) -> list[Sample]:
            self._backend(share, params)
            return list(share)

        return self._model.gathered(lambda: self.mesh.data.spread(samples, finish))

    def _fill_at_random(self, samples: Sequence[Sample], params: SamplingParams) -> None:
        """The dummy backend: completions of full length, to profile the trainer without waiting for a sampler."""
        vocabulary = self._model.info.vocabulary
        for sample in samples:
            # Their first tokens differ, so that the tree shares nothing of them.
            rest = sample.random.integers(vocabulary, size=sample.limit - 1).tolist()
            sample.ids, sample.finished = [sample.number % vocabulary, *rest], True
            sample.logprobs = [-math.log(vocabulary)] * sample.limit

    def _text(self, sample: Sample, params: SamplingParams) -> str:
        """With the special tokens that carry meaning, such as <think>, and without those that only frame a text."""
        tokenizer = self.template.tokenizer
        framing = {*params.eos_ids, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}
        text = params.decode([token for token in sample.ids if token not in framing])
        return text if sample.truncated or sample.ids[-1] in params.eos_ids else params.trim(text)
