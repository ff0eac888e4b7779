"""Decoding by CUDA graphs: a step's thousands of small kernels are recorded once, and then launched in one call."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.errors import summarize
from burnish.model.forward import Model
from burnish.parallel.model import mesh_of
from burnish.rollout.cache import Cache, Span

Step = Callable[[], Tensor]


class Bucket(NamedTuple):
    """The sizes that one graph is recorded for."""

    rows: int
    width: int  # answer tokens per row
    prompt_tokens: int  # per span


_SMALLEST = Bucket(16, 128, 1024)  # a smaller step would not win back the time of its capture


def can_capture(model: Model) -> bool:
    return model.hardware.device.type == "cuda" and model.has_all_layers and not mesh_of(model).running


class Recorder:
    """All that needs CUDA. Its graphs share memory, so one's output lasts only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _side_stream(device), torch.cuda.graph_pool_handle()

    def capture(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        self._stream.wait_stream(torch.cuda.current_stream(self._stream.device))
        try:
            with torch.cuda.stream(self._stream):  # `graph` does not put the stream back if it fails
                _warm_up(step)
                with torch.cuda.graph(graph, self._pool, self._stream, capture_error_mode="thread_local"):
                    output = step()
        finally:
            self._stream.synchronize()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


@lru_cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same one, because cuBLAS keeps a workspace for every stream that it has met."""
    return torch.cuda.Stream(device)


def _warm_up(step: Step) -> None:
    """Libraries set themselves up here. A model that waits for the device raises here, and spoils no capture."""
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


class GraphDecoder:
    """The model's own layers on fixed buffers. Its graphs hold addresses, so it serves one cache in one rollout."""

    def __init__(self, model: Model, cache: Cache) -> None:
        self._model, device = model, model.hardware.device
        self._largest = Bucket(cache.rows, cache.new_tokens, len(cache.tree))
        self._inputs = torch.zeros(3, cache.rows, dtype=torch.int64, device=device)  # ids, slots and positions
        spans = -(-cache.rows // cache.rows_per_span)
        self._tokens = torch.zeros(spans, len(cache.tree), dtype=torch.int64, device=device)
        self._depths = torch.empty(cache.rows, len(cache.tree), dtype=torch.int32, device=device)
        self._seated: list[Span] | None = None
        self._recorder = Recorder(device)
        self._replays: dict[Bucket, Step] = {}
        self.failure: str | None = None  # why it has gone back to launching each kernel

    def decode(self, ids: Tensor, slots: Tensor, positions: Tensor, cache: Cache) -> Tensor:
        if not self.failure:
            self._load(torch.stack([ids, slots, positions]), cache)
            if replay := self._replay_for(len(ids), cache):
                return replay()[: len(ids)].clone()
        return self._model.hidden_states(ids, positions, cache.decoding(slots, positions))

    def project(self, states: Tensor) -> Tensor:
        return self._model.project(states)

    def _load(self, inputs: Tensor, cache: Cache) -> None:
        """A bucket's spare rows see no prompt. They write to slot 0 of free rows, as the next sample there will."""
        self._inputs.zero_()[:, : inputs.shape[1]] = inputs
        if cache.spans is self._seated:
            return
        self._seated = cache.spans
        self._depths.fill_(-1)
        every = torch.arange(len(cache.tree), device=inputs.device)
        for tokens, span in zip(self._tokens, cache.spans, strict=False):
            count = span.depths.shape[1]
            tokens[:count], self._depths[span.rows, :count] = every[span.tokens], span.depths

    def _replay_for(self, rows: int, cache: Cache) -> Step | None:
        sizes = (rows, cache.width, max(span.depths.shape[1] for span in cache.spans))
        bucket = Bucket(*map(_round_up, sizes, _SMALLEST, self._largest))
        if bucket not in self._replays:
            try:
                self._replays[bucket] = self._recorder.capture(partial(self._step, bucket, cache))
            except Exception as error:  # model code raises anything
                self.failure = f"capture raised {summarize(error)}"
        return self._replays.get(bucket)

    def _step(self, bucket: Bucket, cache: Cache) -> Tensor:
        """Reads nothing that changes but the buffers and the cache. Running it twice stores the same keys twice."""
        ids, slots, positions = self._inputs[:, : bucket.rows]
        spans = []
        for tokens, start in zip(self._tokens, range(0, bucket.rows, cache.rows_per_span), strict=False):
            rows = slice(start, min(start + cache.rows_per_span, bucket.rows))
            spans.append(Span(rows, tokens[: bucket.prompt_tokens], self._depths[rows, : bucket.prompt_tokens]))
        return self._model.hidden_states(ids, positions, cache.decoding_within(spans, bucket.width, slots, positions))


def _round_up(size: int, least: int, most: int) -> int:
    """To a power of two."""
    return min(most, max(least, 1 << (size - 1).bit_length()))
