"""The sampler's keys and values: prompts once, as a tree, and one row per running sample for its completion."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from burnish.data.tree import Indices, Tree
from burnish.model.attention import Attention, Scoring
from burnish.model.segment_attention import HIDDEN, flash_forward
from burnish.objectives.transfer import sent

# Neighbouring rows attend together to the union of their prompts. More rows mean fewer calls and more masked work.
_ROWS_PER_CALL = {"cpu": 32, "cuda": 128}

_Biases = tuple[Tensor, Tensor]  # added to the scores on the prompts, and on each row's completion
_Kernel = Callable[[Tensor, Tensor, Tensor, Tensor, Scoring], tuple[Tensor, Tensor]]  # the output and its log weight


@dataclass
class LayerKVCache:
    prompt_keys: Tensor  # [key heads, tree tokens, dim]
    prompt_values: Tensor
    keys: Tensor  # [rows, key heads, new tokens, dim]
    values: Tensor
    scoring: Scoring


@dataclass
class _Span:
    """Rows that attend in one call, and the prompt tokens that any of them sees."""

    rows: slice
    tokens: slice | Tensor
    depths: Tensor  # [rows, tokens]; below 0 where the token is not in the row's prompt


class KVCache:
    def __init__(self, tree: Tree, rows: int, new_tokens: int, device: torch.device) -> None:
        self.tree, self.rows, self.new_tokens, self._device = tree, rows, new_tokens, device
        self.layers: list[LayerKVCache] = []
        self.paths = torch.empty(0, 0, dtype=torch.int64)  # [rows, depth]: where in the tree each row's prompt is
        self._seated: Sequence[Indices] = ()
        self._spans: list[_Span] = []
        self.width = 1  # the longest running completion. The sampler sets it, since reading the slots would wait.

    def filling(self, attention: Attention) -> Attention:
        """Wraps the tree's attention to keep each layer's keys and values."""

        def call(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            shape = self.rows, len(key), self.new_tokens
            keys, values = key.new_zeros(*shape, key.shape[-1]), value.new_zeros(*shape, value.shape[-1])
            self.layers.append(LayerKVCache(key.contiguous(), value.contiguous(), keys, values, scoring))
            return attention(query, key, value, scoring)

        return call

    def move(self, source: int, target: int, length: int) -> None:
        for layer in self.layers:
            for store in (layer.keys, layer.values):
                store[target, :, :length] = store[source, :, :length]

    def seat(self, paths: Sequence[Indices]) -> None:
        """Says which prompt each row continues. Needed whenever rows change."""
        self._seated, self._spans = paths, []
        self.paths = pad_sequence(list(map(torch.from_numpy, paths)), batch_first=True)

    def _span(self, rows: slice) -> _Span:
        used = np.unique(np.concatenate(self._seated[rows]))
        tokens: slice | Tensor = sent(used, self._device)
        if used[-1] - used[0] < 1.5 * len(used):  # a slice needs no copy
            tokens, used = slice(int(used[0]), int(used[-1]) + 1), np.arange(used[0], used[-1] + 1)
        leaves = np.array([path[-1] for path in self._seated[rows]])[:, None]
        depths = np.where((used <= leaves) & (leaves < self.tree.ends[used]), self.tree.positions[used], -1)
        return _Span(rows, tokens, sent(depths, self._device))

    def decoding(self, slots: Tensor, positions: Tensor) -> Attention:
        """Attention for one new token per row, stored at `slots`."""
        step, width = _ROWS_PER_CALL.get(self._device.type, _ROWS_PER_CALL["cpu"]), self.width
        parts = (slice(start, min(start + step, len(slots))) for start in range(0, len(slots), step))
        spans = self._spans = self._spans or list(map(self._span, parts))
        layers, rows = count(), torch.arange(len(slots), device=self._device)
        age = slots[:, None] - torch.arange(width, device=self._device)
        biases: dict[int | None, list[_Biases]] = {}

        def bias(span: _Span, window: int | None, repeats: int) -> _Biases:
            prompt_age = torch.where(span.depths < 0, -1, positions[span.rows, None] - span.depths)
            hidden = ((ages < 0) | (ages >= window) if window else ages < 0 for ages in (prompt_age, age[span.rows]))
            on_prompt, on_completion = (torch.where(mask, HIDDEN, 0.0) for mask in hidden)
            return on_prompt.repeat(repeats, 1), on_completion[:, None, None]

        def call(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            layer = self.layers[next(layers)]
            layer.keys[rows, :, slots] = key.transpose(0, 1)
            layer.values[rows, :, slots] = value.transpose(0, 1)
            if scoring.window not in biases:
                biases[scoring.window] = [bias(span, scoring.window, len(query) // len(key)) for span in spans]
            fused = query.is_cpu and not scoring.cap and key.shape[-1] == value.shape[-1]
            kernel = _flash if fused else _portable
            parts = [
                _attend(query[:, span.rows], layer, span, width, masks, scoring, kernel)
                for span, masks in zip(spans, biases[scoring.window], strict=True)
            ]
            return parts[0] if len(parts) == 1 else torch.cat(parts, 1)

        return call


def _attend(
    query: Tensor, layer: LayerKVCache, span: _Span, width: int, biases: _Biases, scoring: Scoring, kernel: _Kernel
) -> Tensor:
    """All rows attend to the prompts in one call and each to its own completion in another. The two merge by weight."""
    heads, rows, dim = query.shape
    shared = query.reshape(1, len(layer.prompt_keys), -1, dim)
    by_row = shared.view(shared.shape[1], -1, rows, dim).permute(2, 0, 1, 3)
    prompt = (layer.prompt_keys[None, :, span.tokens], layer.prompt_values[None, :, span.tokens])
    completion = (layer.keys[span.rows, :, :width], layer.values[span.rows, :, :width])
    from_prompt, prompt_weight = kernel(shared, *prompt, biases[0], scoring)
    from_completion, completion_weight = kernel(by_row, *completion, biases[1], scoring)
    shape = by_row.shape[1:3]
    share = torch.sigmoid(prompt_weight.view(*shape, rows).permute(2, 0, 1) - completion_weight)[..., None]
    merged = from_completion.lerp(from_prompt.view(*shape, rows, -1).permute(2, 0, 1, 3), share.to(query.dtype))
    return merged.reshape(rows, heads, -1).transpose(0, 1)


def _flash(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    return flash_forward(query, key, value, attn_mask=bias, scale=scoring.scale)


def _portable(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scoring: Scoring) -> tuple[Tensor, Tensor]:
    # Raw scores can be in the thousands, where bf16 would round them by whole nats.
    with torch.autocast(query.device.type, enabled=False):
        scores = query.float() @ key.float().mT * scoring.scale
        scores = (scoring.cap * torch.tanh(scores / scoring.cap) if scoring.cap else scores) + bias
        return scores.softmax(-1).to(value.dtype) @ value, scores.logsumexp(-1)
