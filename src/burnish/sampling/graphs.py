"""Decoding on CUDA. A step's hundreds of small kernels are recorded as a graph, and then launched in one call."""

import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.errors import summarize
from burnish.model.attention import Scoring
from burnish.model.forward import Model
from burnish.observe.terminal import logger
from burnish.sampling.kv_cache import KVCache

Step = Callable[[], Tensor]

_FEWEST_ROWS = 16  # a smaller step would not win back the time of its capture
_MOST_SPARE_ROWS = 128


def decodes_on_device(model: Model) -> bool:
    return model.hardware.device.type == "cuda" and model.has_all_layers


class Recorder:
    """All that needs CUDA. Its graphs share memory, so one's output lasts only until the next replay of any."""

    def __init__(self, device: torch.device) -> None:
        self._stream, self._pool = _side_stream(device), torch.cuda.graph_pool_handle()
        self._graphs: dict[int, torch.cuda.CUDAGraph] = {}  # the latest of each size, which keep the pool alive

    def capture(self, step: Step, rows: int) -> Step:
        """Only the first step of each size is warmed up. Later ones cost what one step without a graph would."""
        graph, current = torch.cuda.CUDAGraph(), torch.cuda.current_stream(self._stream.device)
        self._stream.wait_stream(current)
        try:
            with torch.cuda.stream(self._stream):
                if rows not in self._graphs:
                    _warm_up(step)
                    torch.cuda.empty_cache()  # the pool may have to grow, and nothing can be freed during a capture
                graph.capture_begin(self._pool, capture_error_mode="thread_local")
                try:
                    output = step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(self._stream)
        self._graphs[rows] = graph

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


class Row(NamedTuple):
    """A running sample's latest token, and where its context is."""

    token: int
    slot: int  # how many tokens of the completion come before it
    position: int
    home: int  # its row in the KV cache
    path: int  # of its prompt, among the tree's. Rows with the same one read the prompt together.


class GraphDecoder:
    """The model's layers on fixed buffers. Its graphs hold addresses, so it serves one KV cache in one rollout."""

    def __init__(self, model: Model, cache: KVCache, recorder: Recorder | None) -> None:
        self._model, self._cache, device = model, cache, model.hardware.device
        self._paths = model.tensor(pad_sequence(list(map(torch.from_numpy, cache.tree.paths)), batch_first=True))
        self._ids = torch.zeros(_rounded_up(cache.rows), dtype=torch.int64, device=device)
        self._table, self._rows = self._ids.new_zeros(len(self._ids), 4), 0
        self._replays: dict[int, Step] = {}  # by the number of rows
        self.recorder = recorder  # None launches each kernel by itself

    def seat(self, rows: Sequence[Row]) -> None:
        values, self._rows = self._model.tensor(rows), len(rows)
        self._ids.zero_()[: len(rows)] = values[:, 0]
        self._table.zero_()[: len(rows)] = values[:, 1:]

    def feed(self, tokens: Tensor) -> None:
        """Moves every row on to its next token, which the host need not know."""
        self._ids[: self._rows] = tokens
        self._table[: self._rows, :2] += 1

    def decode(self) -> Tensor:
        """Each row's final hidden state, which the next call may overwrite."""
        rows = _rounded_up(self._rows)
        step = partial(self._step, rows)
        if self.recorder and rows not in self._replays:
            try:
                self._replays[rows] = self.recorder.capture(step, rows)
            except Exception as error:  # model code and compilers raise anything
                self.recorder = None
                logger.info(
                    f"Sampling without CUDA graphs, which is slower, because capture raised {summarize(error)}."
                )
        return self._replays.get(rows, step)()[: self._rows]

    def _step(self, rows: int) -> Tensor:
        """Reads nothing that changes but the buffers and the KV cache. Running it twice stores the same keys twice."""
        from burnish.sampling import paged  # Triton comes only with PyTorch's builds for GPUs

        table, layers = self._table[:rows], iter(self._cache.layers)

        def attention(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            return paged.attend(next(layers), self._paths, table, query, key, value)

        return self._model.hidden_states(self._ids[:rows], table[:, 1], attention)


def _rounded_up(rows: int) -> int:
    """To a power of two, while that leaves few rows spare."""
    power = max(_FEWEST_ROWS, 1 << (rows - 1).bit_length())
    return min(power, rows + -rows % _MOST_SPARE_ROWS)
