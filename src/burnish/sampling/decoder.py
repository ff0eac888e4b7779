"""The model's own layers on the KV cache. The faster decoders derive from this one, and are probed against it."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Tree
from burnish.model.attention import Attention, Scoring
from burnish.model.forward import Model
from burnish.sampling.kv_cache import KVCache, Rows
from burnish.sampling.portable import PortableAttention
from burnish.sampling.prefill import Prefill
from burnish.sampling.states import StateCache
from burnish.sampling.weights import prepared_weights


class Decoder:
    steps_ahead = 1  # that it takes before the host reads the tokens

    def __init__(self, model: Model, cache: KVCache, states: StateCache | None) -> None:
        self.model, self.cache, self.states = model, cache, states

    @contextmanager
    def running(self) -> Iterator[None]:
        """With the weights as they are now. Afterwards the KV cache is empty."""
        with prepared_weights(self.model), self.emptying():
            yield

    @contextmanager
    def emptying(self, *, keep_pool: bool = False) -> Iterator[None]:
        try:
            yield
        finally:
            self.cache.clear()
            if self.states:
                self.states.clear(keep_pool=keep_pool)

    def prefill(self, batch: Prefill) -> Tensor:
        """Stores the rows' keys and values. Returns the final hidden states of those that are read."""
        model, rows, read = self.model, batch.rows, self.model.tensor(batch.read)
        roots = np.append(True, np.maximum.accumulate(batch.tree.ends)[:-1] == np.arange(1, len(rows)))
        attention = self._attention(rows) if rows.positions[roots].any() else self._tree_attention(batch)
        inputs = model.tensor(rows.ids), model.tensor(rows.positions), attention, read
        return model.hidden_states(*inputs, batch.mixing).index_select(0, read)

    def decode(self, rows: Rows) -> Tensor:
        """The final hidden state of one new token for each table. The next call may overwrite the result."""
        model = self.model
        mixing = self.states.pool.step(model.tensor(rows.states)) if self.states else None
        inputs = model.tensor(rows.ids), model.tensor(rows.positions), self._attention(rows)
        return model.hidden_states(*inputs, mixing=mixing)

    def project(self, states: Tensor) -> Tensor:
        return self.model.project(states)

    def _attention(self, rows: Rows) -> Attention:
        return PortableAttention(self.cache, rows)

    def _tree_attention(self, batch: Prefill) -> Attention:
        """The trainer's, where no row continues what the KV cache holds."""
        assert self.model.backend
        attention, calls = self.model.backend(batch.tree, self.cache.device), count()
        targets = self.model.tensor(batch.rows.targets)

        def call(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            self.cache.store(next(calls), targets, key, value, scoring)
            return attention(query, key, value, scoring)

        return call

    @torch.inference_mode()
    def probe(self) -> Tensor:
        """The final hidden states of two prompts, of a turn that follows one, and of three steps with changing rows."""
        cache, states = self.cache, self.states
        ids = np.arange(9) * (self.model.info.vocabulary // 9)
        tables, found = [cache.allocate(11), cache.allocate(7)], list[Tensor]()
        slots = np.array([states.allocate(()), states.allocate(())]) if states else None
        cache.grow()
        for owners, positions in (([0] * 4 + [1] * 4, [0, 1, 2, 3] * 2), ([0] * 3, [4, 5, 6])):
            rows = Rows(ids[: len(owners)], np.array(positions), tables, np.array(owners))
            tree, mixing = Tree(rows.ids, rows.positions, np.searchsorted(owners, owners, "right"), []), None
            read = np.unique(tree.ends) - 1
            if states and slots is not None:
                states.grow()
                starts = [int(slots[0])] if positions[0] else [None, None]
                mixing = states.pool.prefill(tree, starts, dict(zip(read.tolist(), slots.tolist(), strict=False)))
            found += self.prefill(Prefill(rows, tree, read, mixing))
        for step, size in enumerate((2, 2, 1)):
            some_slots = None if slots is None else slots[:size]
            rows = Rows.decoding(ids[step:][:size], [7 + step, 4 + step][:size], tables[:size], states=some_slots)
            found += self.decode(rows).clone()
        return torch.stack(found).float()
