"""The eager fallback's sampler: the model's own `generate` and KV cache, with our draw."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from burnish.model.forward import Model
from burnish.sampling.draw import append_all, choose, read
from burnish.sampling.samples import Request


@dataclass(frozen=True)
class EagerSampler:
    model: Model
    cache_tokens: int

    @contextmanager
    def running(self) -> Iterator[None]:
        network = self.model.network
        original, network.generation_config = network.generation_config, GenerationConfig()  # nothing may leak in
        try:
            yield
        finally:
            network.generation_config = original

    def step(self, requests: Sequence[Request]) -> None:
        """Prompts of one length need no padding, which some of these models cannot mask."""
        length = len(requests[0].sample.prompt)
        alike = [request for request in requests if len(request.sample.prompt) == length]
        self._finish(alike[: max(1, self.cache_tokens // (length + max(request.sample.limit for request in alike)))])

    def _finish(self, requests: list[Request]) -> None:
        samples = [request.sample for request in requests]
        for sample in samples:
            sample.prefilled = len(sample.prompt)

        def force_our_draw(_: Tensor, logits: Tensor) -> Tensor:
            if rows := [row for row, sample in enumerate(samples) if not sample.finished]:
                drawing = [requests[row] for row in rows]
                append_all(drawing, read([choose(drawing, logits[rows].float(), None)]))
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
