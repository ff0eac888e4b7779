"""Decoding by CUDA graphs: a step's thousands of small kernels are recorded once, and then launched in one call."""

import warnings
from collections.abc import Callable
from functools import lru_cache, partial

import torch
from torch import Tensor

from burnish.errors import summarize
from burnish.model.attention import Scoring
from burnish.model.forward import Model
from burnish.parallel.model import mesh_of
from burnish.rollout.cache import Cache

Step = Callable[[], Tensor]


_FEWEST_ROWS = 16  # a smaller step would not win back the time of its capture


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
    """A model that waits for the device raises here, and spoils no capture."""
    step()  # compilers and libraries set themselves up, and may wait as they do
    before = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode(before)


class GraphDecoder:
    """The model's layers on fixed buffers. Its graphs hold addresses, so it serves one cache in one rollout."""

    def __init__(self, model: Model, cache: Cache) -> None:
        self._model, device = model, model.hardware.device
        self._inputs = torch.zeros(3, cache.rows, dtype=torch.int64, device=device)  # ids, slots and positions
        self._paths = torch.zeros(cache.rows, max(map(len, cache.tree.paths)), dtype=torch.int64, device=device)
        self._seated: Tensor | None = None
        self._recorder = Recorder(device)
        self._replays: dict[int, Step] = {}  # by the number of rows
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
        """A graph's spare rows have no prompt. They write to slot 0 of free rows, as the next sample there will."""
        self._inputs.zero_()[:, : inputs.shape[1]] = inputs
        if cache.paths is not self._seated:
            self._seated, (rows, depth) = cache.paths, cache.paths.shape
            self._paths[:rows, :depth] = self._model.tensor(cache.paths)

    def _replay_for(self, rows: int, cache: Cache) -> Step | None:
        rows = min(cache.rows, max(_FEWEST_ROWS, 1 << (rows - 1).bit_length()))  # up to a power of two
        if rows not in self._replays:
            try:
                self._replays[rows] = self._recorder.capture(partial(self._step, rows, cache))
            except Exception as error:  # model code and compilers raise anything
                self.failure = f"capture raised {summarize(error)}"
        return self._replays.get(rows)

    def _step(self, rows: int, cache: Cache) -> Tensor:
        """Reads nothing that changes but the buffers and the cache. Running it twice stores the same keys twice."""
        from burnish.rollout import paged  # Triton comes only with PyTorch's builds for GPUs

        (ids, slots, positions), layers = self._inputs[:, :rows], iter(cache.layers)

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return paged.attend(next(layers), self._paths, slots, positions, query, key, value)

        return self._model.hidden_states(ids, positions, attention)
