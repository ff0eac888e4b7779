"""The built-in sampler: the trainer's own weights, shared prefixes and continuous batching."""

from collections import deque
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Indices, Tree, pack
from burnish.model.forward import Backend, Model
from burnish.observe.terminal import note
from burnish.parallel.model import mesh_of
from burnish.rollout.cache import Cache
from burnish.rollout.compiled import CompiledDecoder, can_compile
from burnish.rollout.draw import draw
from burnish.rollout.graphs import GraphDecoder, can_capture
from burnish.rollout.samples import Rules, Sample
from burnish.rollout.weights import prepared_weights

# Bounds the logits, at rows x vocabulary, where the cache alone would allow more rows.
_MOST_ROWS = {"cpu": 128, "cuda": 1024}
_MOST_PROMPT_TOKENS = 32768  # in one forward pass, whose activations the cache budget does not cover


class Decoder(Protocol):
    def decode(self, ids: Tensor, slots: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        """The final hidden state of one new token per row. Its keys and values are stored at `slots`."""

    def project(self, states: Tensor) -> Tensor:
        """Through the output layer's weights."""


@dataclass(frozen=True)
class StockDecoder:
    model: Model

    def decode(self, ids: Tensor, slots: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        return self.model.hidden_states(ids, positions, cache.decoding(slots, positions))

    def project(self, states: Tensor) -> Tensor:
        return self.model.project(states)


class TreeSampler:
    def __init__(self, model: Model, backend: Backend, cache_tokens: int) -> None:
        self.model, self.backend, self.cache_tokens = model, backend, cache_tokens
        self.compiled = can_compile(model) and self._kernel_agrees()
        self.graphed = can_capture(model)
        if self.graphed:
            self._drop_graphs_if(self._probe_graphs())

    @torch.inference_mode()
    def _kernel_agrees(self) -> bool:
        model, ids = self.model, np.arange(9, dtype=np.int32) * (self.model.blueprint.vocabulary // 9)
        tree = Tree.build([ids[:8]])
        cache, _ = self._prefill(tree, 1, 1)
        cache.seat(tree.paths)
        token, slot, position = model.tensor([[ids[8]], [0], [8]])
        expected, actual = (
            decoder.project(decoder.decode(token, slot, position, cache))
            for decoder in (StockDecoder(model), CompiledDecoder(model))
        )
        return bool((actual - expected).norm() < 1e-4 * expected.norm())

    @torch.inference_mode()
    def _probe_graphs(self) -> str | None:
        """Why graphs cannot be used. Later steps replay the first one's graph on other tokens, rows and prompts."""
        model, ids = self.model, np.arange(9, dtype=np.int32) * (self.model.blueprint.vocabulary // 9)
        tree = Tree.build([ids[:6], ids[4:8]])
        with prepared_weights(model):
            (plain, _), (static, _) = (self._prefill(tree, 2, 3) for _ in range(2))
            graphs, states = GraphDecoder(model, static), []
            sides: list[tuple[Decoder, Cache]] = [(StockDecoder(model), plain), (graphs, static)]
            for decoder, cache in sides:
                for slot, paths in enumerate((tree.paths, tree.paths, tree.paths[1:])):
                    cache.seat(paths)
                    cache.width = slot + 1
                    inputs = model.tensor([[ids[slot + len(path) // 2], slot, slot + len(path)] for path in paths]).T
                    states.append(decoder.decode(inputs[0], inputs[1], inputs[2], cache).float())
        expected, actual = torch.cat(states).chunk(2)
        gap = float(((actual - expected).norm(dim=1) / expected.norm(dim=1)).max())
        agrees = gap < (2e-3 if model.hardware.dtype == torch.float32 else 0.05)
        return graphs.failure or (None if agrees else f"their results differ from the model's own by {gap:.2g}")

    def _drop_graphs_if(self, reason: str | None) -> None:
        if reason:
            self.graphed = False
            note(f"Sampling without CUDA graphs, which is slower, because {reason}.")

    @torch.inference_mode()
    def __call__(self, samples: Sequence[Sample], rules: Rules) -> None:
        decoder: Decoder = CompiledDecoder(self.model) if self.compiled else StockDecoder(self.model)
        # Prompts take at most half of the cache at a time, so that answers have the rest.
        waves = pack([[sample.prompt] for sample in samples], min(self.cache_tokens // 2, _MOST_PROMPT_TOKENS))
        with nullcontext() if self.compiled else prepared_weights(self.model):
            for wave in waves:
                self._finish([samples[index] for index in wave], rules, decoder)

    def _prefill(self, tree: Tree, rows: int, new_tokens: int) -> tuple[Cache, Tensor]:
        model, cache = self.model, Cache(tree, rows, new_tokens, self.model.hardware.device)
        attention = cache.filling(self.backend(tree, model.hardware.device))
        ids, positions, ends = map(model.tensor, (tree.ids, tree.positions, np.unique([p[-1] for p in tree.paths])))
        return cache, model.hidden_states(ids, positions, attention, ends)

    def _finish(self, samples: list[Sample], rules: Rules, decoder: Decoder) -> None:
        model, device = self.model, self.model.hardware.device
        tree = Tree.build([sample.prompt for sample in samples])
        longest = max(sample.limit for sample in samples)
        most = _MOST_ROWS.get(device.type, _MOST_ROWS["cpu"])
        capacity = max(1, min(len(samples), most, (self.cache_tokens - len(tree)) // longest))
        cache, prompt_states = self._prefill(tree, capacity, longest)
        if self.graphed:
            decoder = GraphDecoder(model, cache)

        waiting = deque(zip(samples, tree.paths, strict=True))
        running: list[tuple[Sample, Indices]] = []
        changed = True
        while running or waiting:
            if running and changed:
                cache.seat([path for _, path in running])
            states = [self._decode([sample for sample, _ in running], cache, decoder)] if running else []
            joining = [waiting.popleft() for _ in range(min(len(waiting), capacity - len(running)))]
            if joining:
                states.append(prompt_states[model.tensor([path[-1] for _, path in joining])])
            running += joining
            self._advance([sample for sample, _ in running], torch.cat(states), rules, decoder)
            changed = _release_finished(running, cache) or bool(joining)
        if isinstance(decoder, GraphDecoder):
            self._drop_graphs_if(decoder.failure)

    def _advance(self, samples: list[Sample], states: Tensor, rules: Rules, decoder: Decoder) -> None:
        def draw_next() -> list[tuple[int, float]]:
            return draw(samples, self.model.output_layer.finish(decoder.project(states)), rules)

        for sample, drawn in zip(samples, mesh_of(self.model).pipeline.once(draw_next, rank=-1), strict=True):
            rules.append(sample, *drawn)

    def _decode(self, samples: list[Sample], cache: Cache, decoder: Decoder) -> Tensor:
        slots = [len(sample.ids) - 1 for sample in samples]
        cache.width = max(slots) + 1
        inputs = self.model.tensor([[s.ids[-1] for s in samples], slots, [len(s.prompt) for s in samples]])
        return decoder.decode(inputs[0], inputs[1], inputs[1] + inputs[2], cache)


def _release_finished(running: list[tuple[Sample, Indices]], cache: Cache) -> bool:
    """Moves the last rows into the gaps, so that the running ones stay a slice of the cache."""
    finished = [row for row, (sample, _) in enumerate(running) if sample.finished]
    for row in reversed(finished):
        last = running.pop()
        if row < len(running):
            cache.move(len(running), row, len(last[0].ids))
            running[row] = last
    return bool(finished)
