"""The built-in sampler: the trainer's own weights, a paged KV cache, a prefix cache and continuous batching."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.groups import Ids
from burnish.data.tree import Indices
from burnish.model.forward import Model
from burnish.parallel.model import mesh_of
from burnish.sampling.decoders import choose_decoder
from burnish.sampling.draw import append_all, choose, read
from burnish.sampling.graphs import MOST_ROWS, GraphDecoder
from burnish.sampling.kv_cache import Rows
from burnish.sampling.prefill import lay_out, missing
from burnish.sampling.prefix_cache import Node, PrefixCache
from burnish.sampling.samples import Request
from burnish.sampling.states import SCRATCH

# Bounds the logits, at rows x vocabulary, where the KV cache alone would allow more rows.
_MOST_ROWS = {"cpu": 128, "cuda": MOST_ROWS}
_MOST_PROMPT_TOKENS = 32768  # in one forward pass, whose activations the KV cache budget does not cover
_PAGES_AT_ONCE = 16  # that a running request takes, so that they are neighbours
_HEADROOM = 32  # a request joins only if all that run can then grow by this many tokens


@dataclass(eq=False)
class _Running:
    request: Request
    context: Node  # the end of what was prefilled for it, in the prefix cache
    table: Indices  # the context's pages, and then its own
    shared: int  # the context's length
    tag: int  # of the rotary frequencies under which its keys were computed
    order: bytes  # sorts requests with a common prefix next to each other
    state: int = SCRATCH
    overran: bool = False  # its recurrent state has gone past its end

    @property
    def position(self) -> int:
        """Of its last token, which the model has not seen yet."""
        return len(self.request.sample.prompt) + len(self.request.sample.ids) - 1


class TreeSampler:
    def __init__(self, model: Model, cache_tokens: int) -> None:
        self.model, self.decoder = model, choose_decoder(model, cache_tokens)
        self._cache, self._states = self.decoder.cache, self.decoder.states
        self._rotary = model.rotary
        most = _MOST_ROWS.get(model.hardware.device.type, _MOST_ROWS["cpu"])
        self._most_rows = min(most, self._states.limit // 2) if self._states else most
        self._forget()

    def _forget(self) -> None:
        self._prefixes = PrefixCache(self._cache, self._states)
        self._running: dict[Request, _Running] = {}  # in the order in which they joined

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            with self.decoder.running():
                yield
        finally:
            self._forget()

    @torch.inference_mode()
    def step(self, requests: Sequence[Request]) -> None:
        """Prefills those that can join, or else decodes."""
        for row in list(self._running.values()):
            if row.request.sample.finished or row.tag != self._tag(row.position + 1):
                self._leave(row)
        if joining := self._admit(requests):
            self._prefill(joining)
        else:
            self._decode(min(len(requests), self._most_rows))

    def _tag(self, length: int) -> int:
        """Where rotary scaling depends on the length, keys hold only as long as this stays the same."""
        return self._rotary.tag(length) if self._rotary else 0

    def _admit(self, requests: Sequence[Request]) -> list[_Running]:
        """In their order, while there is room. One always runs."""
        joining, tokens, headroom = list[_Running](), 0, sum(map(_headroom, self._running))
        for request in (request for request in requests if request not in self._running):
            if len(self._running) == self._most_rows:
                break
            ids = _tokens(request)
            tag = self._tag(len(ids))
            node, known = self._prefixes.acquire(ids, tag)
            new, headroom = len(ids) - known, headroom + _headroom(request)
            full = self._running and new + headroom > self._prefixes.room
            if full or (tokens and new and tokens + new > _MOST_PROMPT_TOKENS):
                self._prefixes.release(node)
                break
            node = self._prefixes.extend(node, ids[known:], self._prefixes.allocate(new), computed=False)
            row = self._running[request] = _Running(request, node, node.table(), len(ids), tag, ids.tobytes())
            joining.append(row)
            tokens += new
        return joining

    def _prefill(self, joining: list[_Running]) -> None:
        leaves, states = [row.context for row in joining], self._states
        if nodes := missing(leaves, self._prefixes, states):
            self._cache.grow()
            batch, ending = lay_out(nodes, leaves, [row.tag for row in joining], states)
            for leaf, hidden in zip(ending, self.decoder.prefill(batch), strict=True):
                leaf.hidden = hidden
            for node, first in nodes.items():
                node.computed = True
                joining[first].request.sample.prefilled += len(node.ids)
        if states:
            needed = set(leaves)
            for row in joining:
                row.state = states.allocate(needed)
            states.grow()
            states.pool.copy([states.use(leaf) for leaf in leaves], [row.state for row in joining])
        self._draw(joining, torch.stack([leaf.hidden for leaf in leaves if leaf.hidden is not None]), 1)

    def _decode(self, most_rows: int) -> None:
        steps = min(self.decoder.steps_ahead, max(map(_remaining, self._running)))
        self._reserve(steps)
        self._cache.grow()
        running = sorted(self._running.values(), key=lambda row: row.order)
        rows = Rows.decoding(
            [row.request.sample.ids[-1] + row.tag for row in running],
            positions := [row.position for row in running],
            [row.table for row in running],
            states=np.array([row.state for row in running]) if self._states else None,
        )
        if isinstance(self.decoder, GraphDecoder):
            self.decoder.capture(most_rows)
        self._draw(running, self.decoder.decode(rows), steps)
        for row, before in zip(running, positions, strict=True):
            sample = row.request.sample  # the device stops a row by itself, except at a stop string
            ended_on_device = sample.ids[-1] in row.request.eos_ids or len(sample.ids) == sample.limit
            row.overran = row.position < before + steps and not ended_on_device

    def _draw(self, rows: list[_Running], hidden: Tensor, steps: int) -> None:
        """From these final hidden states, and then from those of further steps."""
        requests, decoder, layer = [row.request for row in rows], self.decoder, self.model.output_layer

        def draw() -> list[Any]:
            drawn = [choose(requests, decoder.project(hidden), layer)]
            while len(drawn) < steps and isinstance(decoder, GraphDecoder):
                following = decoder.follow(drawn[-1].tokens[:, 0], requests[0].eos_ids)
                drawn.append(choose(requests, decoder.project(following), layer, drawn))
            return read(drawn)

        append_all(requests, mesh_of(self.model).pipeline.once(draw, rank=-1))

    def _reserve(self, steps: int) -> None:
        """Pages for the next steps. If there are too few, the last to join are preempted, and join again later."""
        for row in list(self._running.values()):
            spare, remaining = len(row.table) - row.position, _remaining(row.request)
            if row.request not in self._running or spare >= min(steps, remaining):
                continue
            wanted = min(max(steps, _PAGES_AT_ONCE), remaining) - spare
            while self._prefixes.room < wanted and len(self._running) > 1 and row.request in self._running:
                self._leave(next(reversed(self._running.values())))
            if row.request in self._running:
                row.table = np.concatenate([row.table, self._prefixes.allocate(wanted)])

    def _leave(self, row: _Running) -> None:
        """What it has decoded goes to the prefix cache, for its next turn or for its return."""
        del self._running[row.request]
        ids, prefixes = _tokens(row.request)[:-1], self._prefixes
        node, known = prefixes.acquire(ids, row.tag)
        node = prefixes.extend(node, ids[known:], row.table[known : len(ids)].copy(), computed=True)
        self._cache.free(np.concatenate([row.table[row.shared : known], row.table[len(ids) :]]))
        if self._states and row.overran:
            self._states.free(row.state)
        elif self._states:
            self._states.keep(node, row.state)
        prefixes.release(row.context)
        prefixes.release(node)


def _tokens(request: Request) -> Ids:
    return np.concatenate([request.sample.prompt, request.sample.ids]).astype(np.int32)


def _remaining(request: Request) -> int:
    return request.sample.limit - len(request.sample.ids)


def _headroom(request: Request) -> int:
    return min(_HEADROOM, _remaining(request))
