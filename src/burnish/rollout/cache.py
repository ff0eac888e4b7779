"""The sampler's keys and values: prompts once, as a tree, and one row per running sample for its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor

from burnish.data.tree import Indices, Tree
from burnish.model.attention import Attention, Scoring

_HIDDEN = -1e30
# Neighbouring rows attend together to the union of their prompts. More rows mean fewer calls and more masked work.
_ROWS_PER_CALL = {"cpu": 32, "cuda": 128}


@dataclass
class _Layer:
    prompt_keys: Tensor  # [key heads, tree tokens, dim]
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, new tokens, dim]
    values: Tensor


@dataclass
class _Span:
    """Rows that attend in one call, and the prompt tokens that any of them sees."""

    rows: slice
    tokens: slice | Tensor
    depths: Tensor  # [rows, tokens]; below 0 where the token is not in the row's prompt


class Cache:
    def __init__(self, tree: Tree, rows: int, new_tokens: int, device: torch.device) -> None:
        self._tree, self._rows, self._new_tokens, self._device = tree, rows, new_tokens, device
        self._layers: list[_Layer] = []
        self._spans: list[_Span] = []

    def filling(self, attention: Attention) -> Attention:
        """Wraps the tree's attention to keep each layer's keys and values."""

        def call(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            own = (part.new_zeros(self._rows, len(part), self._new_tokens, part.shape[-1]) for part in (key, value))
            self._layers.append(_Layer(key.contiguous(), value.contiguous(), *own))
            return attention(query, key, value, scoring)

        return call

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self._layers:
            for store in (layer.keys, layer.values):
                store[target, :, :length] = store[source, :, :length]

    def seat(self, paths: Sequence[Indices]) -> None:
        """Says which prompt each row continues. Needed whenever rows change."""
        self._spans, step = [], _ROWS_PER_CALL.get(self._device.type, _ROWS_PER_CALL["cpu"])
        for start in range(0, len(paths), step):
            own = paths[start : start + step]
            used = np.unique(np.concatenate(own))
            tokens: slice | Tensor = torch.from_numpy(used).to(self._device)
            if used[-1] - used[0] < 1.5 * len(used):  # a slice needs no copy
                tokens, used = slice(int(used[0]), int(used[-1]) + 1), np.arange(used[0], used[-1] + 1)
            leaves = np.array([path[-1] for path in own])[:, None]
            depths = np.where((used <= leaves) & (leaves < self._tree.ends[used]), self._tree.positions[used], -1)
            self._spans.append(_Span(slice(start, start + len(own)), tokens, torch.from_numpy(depths).to(self._device)))

    def decoding(self, slots: Tensor, positions: Tensor, width: int) -> Attention:
        """Attention for one new token per row, stored at `slots`, all of which are below `width`."""
        layers, rows = count(), torch.arange(len(slots), device=self._device)
        age = slots[:, None] - torch.arange(width, device=self._device)
        biases: dict[int | None, list[Tensor]] = {}

        def bias(span: _Span, window: int | None) -> Tensor:
            prompt_age = torch.where(span.depths < 0, -1, positions[span.rows, None] - span.depths)
            ages = torch.cat([prompt_age, age[span.rows]], 1)
            hidden = (ages < 0) | (ages >= window) if window else ages < 0
            return torch.where(hidden, _HIDDEN, 0.0)[:, None, None]

        def call(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = self._layers[next(layers)]
            layer.keys[rows, :, slots] = key.transpose(0, 1)
            layer.values[rows, :, slots] = value.transpose(0, 1)
            if scoring.window not in biases:
                biases[scoring.window] = [bias(span, scoring.window) for span in self._spans]
            queries = query.transpose(0, 1).unflatten(1, (len(key), -1))
            parts = [
                _attend(queries[span.rows], layer, span, width, mask, scoring)
                for span, mask in zip(self._spans, biases[scoring.window], strict=True)
            ]
            return (parts[0] if len(parts) == 1 else torch.cat(parts)).flatten(1, 2).transpose(0, 1)

        return call


def _attend(query: Tensor, layer: _Layer, span: _Span, width: int, bias: Tensor, scoring: Scoring) -> Tensor:
    """`query` and the result are [rows, key heads, queries per key head, dim]."""

    def shared(per_row: Tensor, matrix: Tensor) -> Tensor:  # all rows in one product per key head
        product = torch.bmm(per_row.transpose(0, 1).flatten(1, 2), matrix)
        return product.unflatten(1, (len(per_row), -1)).transpose(0, 1)

    on_prompt = shared(query, layer.prompt_keys[:, span.tokens].mT)
    scores = torch.cat([on_prompt, query @ layer.keys[span.rows, :, :width].mT], -1).float()
    if scoring.cap:
        scores = torch.tanh(scores * (scoring.scale / scoring.cap))
    weights = torch.add(bias, scores, alpha=scoring.cap or scoring.scale).softmax(-1).to(query.dtype)
    from_prompt = shared(weights[..., :-width], layer.prompt_values[:, span.tokens])
    return (weights[..., -width:] @ layer.values[span.rows, :, :width]).add_(from_prompt)
