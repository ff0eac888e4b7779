"""The built-in sampler: the trainer's own weights, shared prefixes and continuous batching."""

from collections import deque
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from burnish.data.tree import Indices, Tree, pack
from burnish.model.attention import Attention
from burnish.model.forward import Backend, Model
from burnish.rollout.cache import Cache
from burnish.rollout.draw import advance
from burnish.rollout.fused import FusedBackbone, probe_fusion
from burnish.rollout.samples import Rules, Sample
from burnish.rollout.weights import prepared_weights

# Bounds the logits, at rows x vocabulary, where the cache alone would allow more rows.
_MOST_ROWS = {"cpu": 128, "cuda": 1024}
_MOST_PROMPT_TOKENS = 32768  # in one forward pass, whose activations the cache budget does not cover


Backbone = Callable[[Tensor, Tensor, Attention], Tensor]  # ids, positions and attention to hidden states


class TreeSampler:
    def __init__(self, model: Model, backend: Backend, cache_tokens: int) -> None:
        self.model, self.backend, self.cache_tokens = model, backend, cache_tokens
        self.fusion = probe_fusion(model, backend)

    @torch.inference_mode()
    def __call__(self, samples: Sequence[Sample], rules: Rules) -> None:
        model = self.model
        backbone: Backbone = FusedBackbone(model, self.fusion) if self.fusion else model.hidden_states
        # Prompts take at most half of the cache at a time, so that answers have the rest.
        waves = pack([[sample.prompt] for sample in samples], min(self.cache_tokens // 2, _MOST_PROMPT_TOKENS))
        with prepared_weights(model, model.output_layer.linear if self.fusion else model.network):
            for wave in waves:
                self._finish([samples[index] for index in wave], rules, backbone)

    def _finish(self, samples: list[Sample], rules: Rules, backbone: Backbone) -> None:
        model, device = self.model, self.model.hardware.device
        tree = Tree.build([sample.prompt for sample in samples])
        longest = max(sample.limit for sample in samples)
        most = _MOST_ROWS.get(device.type, _MOST_ROWS["cpu"])
        capacity = max(1, min(len(samples), most, (self.cache_tokens - len(tree)) // longest))
        cache = Cache(tree, capacity, longest, device)
        attention = cache.filling(self.backend(tree, device))
        prompt_states = backbone(model.tensor(tree.ids), model.tensor(tree.positions), attention)

        waiting = deque(zip(samples, tree.paths, strict=True))
        running: list[tuple[Sample, Indices]] = []
        output_layer, changed = model.output_layer, True
        while running or waiting:
            if running and changed:
                cache.seat([path for _, path in running])
            states = [self._decode([sample for sample, _ in running], cache, backbone)] if running else []
            joining = [waiting.popleft() for _ in range(min(len(waiting), capacity - len(running)))]
            if joining:
                states.append(prompt_states[model.tensor([path[-1] for _, path in joining])])
            running += joining
            logits = output_layer.finish(output_layer.linear(torch.cat(states)))
            advance([sample for sample, _ in running], logits, rules)
            changed = _release_finished(running, cache) or bool(joining)

    def _decode(self, samples: list[Sample], cache: Cache, backbone: Backbone) -> Tensor:
        slots = [len(sample.ids) - 1 for sample in samples]
        inputs = self.model.tensor([[s.ids[-1] for s in samples], slots, [len(s.prompt) for s in samples]])
        positions = inputs[1] + inputs[2]
        return backbone(inputs[0], positions, cache.decoding(inputs[1], positions, max(slots) + 1))


def _release_finished(running: list[tuple[Sample, Indices]], cache: Cache) -> bool:
    """Moves the last rows into the gaps, so that the running ones stay a slice of the cache."""
    finished = [row for row, (sample, _) in enumerate(running) if sample.finished]
    for row in reversed(finished):
        last = running.pop()
        if row < len(running):
            cache.move(len(running), row, len(last[0].ids))
            running[row] = last
    return bool(finished)
