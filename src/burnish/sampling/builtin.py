"""The built-in sampler: the trainer's own weights, shared prefixes and continuous batching."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Indices, Tree, pack
from burnish.errors import summarize
from burnish.model.forward import Backend, Model
from burnish.model.fusion import unfused
from burnish.observe.terminal import logger
from burnish.parallel.model import mesh_of
from burnish.sampling.compiled import CompiledDecoder, can_compile
from burnish.sampling.draw import append_all, choose, read
from burnish.sampling.graphs import GraphDecoder, Recorder, Row, decodes_on_device
from burnish.sampling.kv_cache import KVCache
from burnish.sampling.samples import Request, Sample
from burnish.sampling.weights import prepared_weights

# Bounds the logits, at rows x vocabulary, where the KV cache alone would allow more rows.
_MOST_ROWS = {"cpu": 128, "cuda": 1024}
_MOST_PROMPT_TOKENS = 32768  # in one forward pass, whose activations the KV cache budget does not cover
_STEPS_AHEAD = 16  # that a GPU takes before the host reads the tokens. What follows a sample's end is dropped.


@dataclass(frozen=True)
class StockDecoder:
    model: Model

    def decode(self, ids: Tensor, slots: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        """The final hidden state of one new token per row. Its keys and values are stored at `slots`."""
        return self.model.hidden_states(ids, positions, cache.decoding(slots, positions))

    def project(self, states: Tensor) -> Tensor:
        return self.model.project(states)


Decoder = StockDecoder | CompiledDecoder


class TreeSampler:
    def __init__(self, model: Model, backend: Backend, cache_tokens: int) -> None:
        self.model, self.backend, self.cache_tokens = model, backend, cache_tokens
        self.compiled = can_compile(model) and self._kernel_agrees()
        self.on_device = decodes_on_device(model)
        # A graph cannot hold the hooks and streams with which ranks exchange the parts of divided weights.
        graphed = self.on_device and not getattr(model, "sharding", None) and mesh_of(model).tensor.size == 1
        self.recorder = Recorder(model.hardware.device) if graphed else None
        if self.on_device and not graphed:
            logger.info("Sampling without CUDA graphs, which is slower, because parallel splits the model.")
        if self.on_device and (reason := self._probe_device()):
            self.on_device, self.recorder = False, None
            logger.info(f"Sampling without CUDA graphs and the attention kernel, which is slower, because {reason}.")

    @torch.inference_mode()
    def _kernel_agrees(self) -> bool:
        model, ids = self.model, np.arange(9, dtype=np.int32) * (self.model.info.vocabulary // 9)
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
    def _probe_device(self) -> str | None:
        """Why `GraphDecoder` cannot be used. Later steps replay the first one's graph on other tokens and rows."""
        model, ids = self.model, np.arange(9, dtype=np.int32) * (self.model.info.vocabulary // 9)
        tree = Tree.build([ids[:6], ids[4:8]])
        steps = [
            [Row(int(ids[slot + row]), slot, slot + len(tree.paths[row]), row, row) for row in rows]
            for slot, rows in enumerate(((0, 1), (0, 1), (0,)))
        ]
        expected, actual = list[Tensor](), list[Tensor]()
        with unfused():
            cache, _ = self._prefill(tree, 2, 3)
            for slot, rows in enumerate(steps):
                cache.seat(tree.paths[: len(rows)])
                cache.width = slot + 1
                tokens, slots, positions, *_ = model.tensor(rows).T
                expected += StockDecoder(model).decode(tokens, slots, positions, cache).float()
        try:
            with prepared_weights(model):
                decoder = GraphDecoder(model, self._prefill(tree, 2, 3)[0], self.recorder)
                for rows in steps:
                    decoder.seat(rows)
                    actual += decoder.decode().to(torch.float32, copy=True)
        except Exception as error:  # compilers raise anything
            return f"decoding raised {summarize(error)}"
        self.recorder = decoder.recorder
        gaps = [(found - other).norm() / other.norm() for found, other in zip(actual, expected, strict=True)]
        gap, allowed = float(torch.stack(gaps).max()), 2e-3 if model.hardware.dtype == torch.float32 else 0.05
        return None if gap < allowed else f"their results differ from the model's own by {gap:.2g}"

    def running(self) -> AbstractContextManager[None]:
        return nullcontext() if self.compiled else prepared_weights(self.model)

    @torch.inference_mode()
    def step(self, requests: Sequence[Request]) -> None:
        decoder: Decoder = CompiledDecoder(self.model) if self.compiled else StockDecoder(self.model)
        self._requests = {request.sample: request for request in requests}
        samples = list(self._requests)
        # Prompts take at most half of the KV cache at a time, so that completions have the rest.
        for wave in pack([[sample.prompt] for sample in samples], min(self.cache_tokens // 2, _MOST_PROMPT_TOKENS)):
            self._finish([samples[index] for index in wave], decoder)

    def _of(self, samples: list[Sample]) -> list[Request]:
        return [self._requests[sample] for sample in samples]

    def _prefill(self, tree: Tree, rows: int, new_tokens: int) -> tuple[KVCache, Tensor]:
        model, cache = self.model, KVCache(tree, rows, new_tokens, self.model.hardware.device)
        attention = cache.filling(self.backend(tree, model.hardware.device))
        ids, positions, ends = map(model.tensor, (tree.ids, tree.positions, np.unique([p[-1] for p in tree.paths])))
        return cache, model.hidden_states(ids, positions, attention, ends)

    def _finish(self, samples: list[Sample], decoder: Decoder) -> None:
        model, device = self.model, self.model.hardware.device
        tree = Tree.build([sample.prompt for sample in samples])
        longest = max(sample.limit for sample in samples)
        most = _MOST_ROWS.get(device.type, _MOST_ROWS["cpu"])
        capacity = max(1, min(len(samples), most, (self.cache_tokens - len(tree)) // longest))
        cache, prompt_states = self._prefill(tree, capacity, longest)
        samples[0].prefilled = len(tree)
        if self.on_device:
            self._finish_on_device(samples, cache, prompt_states)
            return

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
            self._advance([sample for sample, _ in running], torch.cat(states), decoder)
            changed = _release_finished(running, cache) or bool(joining)

    def _finish_on_device(self, samples: list[Sample], cache: KVCache, prompt_states: Tensor) -> None:
        """A sample keeps its row of the KV cache until it ends, and the host reads several steps' tokens at a time."""
        model, decoder = self.model, GraphDecoder(self.model, cache, self.recorder)
        leaves = {sample: int(path[-1]) for sample, path in zip(samples, cache.tree.paths, strict=True)}
        paths = {leaves[sample]: index for index, sample in enumerate(samples)}  # one for each distinct prompt
        waiting, free, homes = deque(samples), list(range(cache.rows)), dict[Sample, int]()
        while waiting or homes:
            if waiting and free:
                drawing = [waiting.popleft() for _ in range(min(len(waiting), len(free)))]
                homes |= {sample: free.pop() for sample in drawing}
                states = prompt_states[model.tensor([leaves[sample] for sample in drawing])]
                drawn = [choose(self._of(drawing), model.project(states), model.output_layer)]
            else:
                drawing, drawn = list(homes), []
                ends = [(s.ids[-1], len(s.ids) - 1, len(s.prompt) + len(s.ids) - 1) for s in drawing]
                decoder.seat([Row(*end, homes[s], paths[leaves[s]]) for s, end in zip(drawing, ends, strict=True)])
                for _ in range(min(_STEPS_AHEAD, *(sample.limit - len(sample.ids) for sample in drawing))):
                    drawn.append(choose(self._of(drawing), model.project(decoder.decode()), model.output_layer, drawn))
                    decoder.feed(drawn[-1].tokens[:, 0])
            append_all(self._of(drawing), read(drawn))
            free += [homes.pop(sample) for sample in drawing if sample.finished]
        self.recorder = decoder.recorder

    def _advance(self, samples: list[Sample], states: Tensor, decoder: Decoder) -> None:
        def draw_next() -> list[list[float]]:
            return read([choose(self._of(samples), decoder.project(states), self.model.output_layer)])

        append_all(self._of(samples), mesh_of(self.model).pipeline.once(draw_next, rank=-1))

    def _decode(self, samples: list[Sample], cache: KVCache, decoder: Decoder) -> Tensor:
        slots = [len(sample.ids) - 1 for sample in samples]
        cache.width = max(slots) + 1
        inputs = self.model.tensor([[s.ids[-1] for s in samples], slots, [len(s.prompt) for s in samples]])
        return decoder.decode(inputs[0], inputs[1], inputs[1] + inputs[2], cache)


def _release_finished(running: list[tuple[Sample, Indices]], cache: KVCache) -> bool:
    """Moves the last rows into the gaps, so that the running ones stay a slice of the KV cache."""
    finished = [row for row, (sample, _) in enumerate(running) if sample.finished]
    for row in reversed(finished):
        last = running.pop()
        if row < len(running):
            cache.move(len(running), row, len(last[0].ids))
            running[row] = last
    return bool(finished)
