"""The eager fallback's sampler: the model's own `generate` and KV cache, with our draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from burnish.model.forward import Model
from burnish.sampling.draw import advance
from burnish.sampling.samples import Sample, SamplingParams


@dataclass(frozen=True)
class EagerSampler:
    model: Model
    cache_tokens: int

    def __call__(self, samples: Sequence[Sample], params: SamplingParams) -> None:
        network = self.model.network
        original, network.generation_config = network.generation_config, GenerationConfig()  # nothing may leak in
        try:
            # Prompts of one length need no padding, which some of these models cannot mask.
            for length, group in groupby(sorted(samples, key=lambda s: len(s.prompt)), lambda s: len(s.prompt)):
                alike = list(group)
                rows = max(1, self.cache_tokens // (length + alike[0].limit))
                for start in range(0, len(alike), rows):
                    self._finish(alike[start : start + rows], params)
        finally:
            network.generation_config = original

    def _finish(self, samples: list[Sample], params: SamplingParams) -> None:
        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            rows = [row for row, sample in enumerate(samples) if not sample.finished]
            if rows:
                advance([samples[row] for row in rows], logits[rows].float(), params)
            chosen = self.model.tensor([[sample.ids[-1]] for sample in samples])
            return torch.zeros_like(logits).scatter_(1, chosen, 1.0)

        def all_finished(ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.full((len(ids),), all(sample.finished for sample in samples), device=ids.device)

        prompts = torch.stack([self.model.tensor(sample.prompt) for sample in samples])
        # Sampling needs no balancing loss, and Transformers 5.17 fails to compute one beside a KV cache.
        routed = getattr(self.model.network.config, "output_router_logits", False)
        with self.model.hardware.autocast():
            self.model.network.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                generation_config=GenerationConfig(max_new_tokens=max(s.limit for s in samples), do_sample=False),
                logits_processor=LogitsProcessorList([force_our_draw]),
                stopping_criteria=StoppingCriteriaList([all_finished]),
                **({"output_router_logits": False} if routed else {}),
            )
