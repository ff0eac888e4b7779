"""Logits to one token per sample."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from burnish.errors import BurnishError
from burnish.model.fusion import fused
from burnish.model.output_layer import OutputLayer
from burnish.objectives.transfer import sent
from burnish.sampling.samples import Sample, SamplingParams

_BLOCK = 256
_NUCLEUS_GUESSES = (256, 4096)  # a nucleus nearly always fits in one of these, which spares a full sort


class Drawn(NamedTuple):
    """One step's tokens and their log-probs, on the device."""

    tokens: Tensor
    logprobs: Tensor


def advance(samples: Sequence[Sample], logits: Tensor, params: SamplingParams) -> None:
    append_all(samples, [_from_logits(samples, logits, params, [])], params)


def draw(samples: Sequence[Sample], logits: Tensor, params: SamplingParams) -> list[tuple[int, float]]:
    """Each sample's next token and its log-prob. Penalties, top-k and top-p shape only the draw."""
    tokens, logprobs = _from_logits(samples, logits, params, [])
    return list(zip(tokens.tolist(), map(_finite, logprobs.tolist()), strict=True))


def choose(
    samples: Sequence[Sample], raw: Tensor, layer: OutputLayer, params: SamplingParams, ahead: Sequence[Drawn]
) -> Drawn:
    """As `draw`, from what the output layer's weights give, and after the steps `ahead` that the host has not read."""
    settings = params.settings
    if not settings.temperature or settings.top_k > 0 or settings.top_p < 1 or settings.repetition_penalty != 1:
        return _from_logits(samples, layer.finish(raw), params, ahead)
    early = [len(sample.ids) + len(ahead) < settings.min_new_tokens for sample in samples]
    ends = tuple(sorted(params.eos_ids)) if settings.min_new_tokens else ()
    noise = _noise([sample.random for sample in samples], raw)
    return Drawn(*_from_blocks(layer, settings.temperature, raw, noise, sent(early, raw.device, torch.bool), ends))


def append_all(samples: Sequence[Sample], steps: Sequence[Drawn], params: SamplingParams) -> None:
    """With one wait for the device."""
    tokens, logprobs = torch.stack([torch.stack(part, 1).double() for part in zip(*steps, strict=True)]).tolist()
    for sample, *drawn in zip(samples, tokens, logprobs, strict=True):
        for token, logprob in zip(*drawn, strict=True):
            if not sample.finished:
                params.append(sample, int(token), _finite(logprob))


def _finite(logprob: float) -> float:
    if not math.isfinite(logprob):
        raise BurnishError("The model's logits are not finite. Its weights are damaged, or training diverged.")
    return logprob


def _from_logits(samples: Sequence[Sample], logits: Tensor, params: SamplingParams, ahead: Sequence[Drawn]) -> Drawn:
    settings = params.settings
    temperature = settings.temperature or 1.0
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    if settings.repetition_penalty != 1:
        logits = _penalize(logits, samples, ahead, settings.repetition_penalty)
    early = [row for row, sample in enumerate(samples) if len(sample.ids) + len(ahead) < settings.min_new_tokens]
    if early and params.eos_ids:
        rows, ends = (sent(values, logits.device) for values in (early, sorted(params.eos_ids)))
        logits = logits.index_put((rows[:, None], ends), logits.new_full((), -torch.inf))
    if settings.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        weights = (logits if temperature == 1 else logits / temperature).softmax(-1)
        tokens = gumbel_max(truncate(weights, settings.top_k, settings.top_p), [s.random for s in samples])
    tokens = tokens.clamp(max=logits.shape[1] - 1)  # logits that are not finite may pick the padding
    return Drawn(tokens, logprobs.gather(1, tokens[:, None])[:, 0])


@fused
def _from_blocks(
    layer: OutputLayer, temperature: float, raw: Tensor, noise: Tensor, early: Tensor, ends: tuple[int, ...]
) -> list[Tensor]:
    """`gumbel_max` on logarithms. It needs no softmax first, so compiled code reads the logits once and writes none."""
    vocabulary = raw.shape[1]
    logits = pad(layer.finish(raw, temperature), (0, -vocabulary % _BLOCK), value=-torch.inf)
    allowed, columns = logits, torch.arange(logits.shape[1], device=raw.device)
    for end in ends:
        allowed = allowed.masked_fill(early[:, None] & (columns == end), -torch.inf)
    blocks, gumbel = allowed.unflatten(1, (-1, _BLOCK)), -noise.clamp(min=1e-30).log()
    block = (blocks.logsumexp(-1) + gumbel[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(raw), device=raw.device), block]
    tokens = (block * _BLOCK + (inside + gumbel[:, :_BLOCK]).argmax(-1)).clamp(max=vocabulary - 1)
    normalizer = logits.unflatten(1, (-1, _BLOCK)).logsumexp(-1).logsumexp(-1)
    return [tokens, logits.gather(1, tokens[:, None])[:, 0] - normalizer]


def _penalize(logits: Tensor, samples: Sequence[Sample], ahead: Sequence[Drawn], penalty: float) -> Tensor:
    """Lowers every token of the prompt and of the completion so far, as Transformers and vLLM do."""
    seen = np.empty((len(samples), max(len(s.prompt) + len(s.ids) for s in samples)), np.int64)
    for row, sample in zip(seen, samples, strict=True):
        row[:] = sample.prompt[0]  # repeating a token changes nothing
        row[: len(sample.prompt)] = sample.prompt
        row[len(sample.prompt) : len(sample.prompt) + len(sample.ids)] = sample.ids
    index = torch.column_stack([sent(seen, logits.device), *(step.tokens for step in ahead)])
    values = logits.gather(1, index)
    return logits.scatter(1, index, torch.where(values > 0, values / penalty, values * penalty))


def truncate(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes what is outside the top k, then what is outside the nucleus of the rest. Ties stay."""
    vocabulary = weights.shape[1]
    if 0 < top_k < vocabulary:
        top = weights.topk(top_k).values
        floor = _nucleus_floor(top, top_p * top.sum(-1, keepdim=True))[0] if top_p < 1 else top[:, -1:]
    elif top_p < 1 and weights.is_cuda:
        floor = _bisected_floor(weights, top_p)
    elif top_p < 1:
        floor, open_rows = weights.new_zeros(len(weights), 1), torch.arange(len(weights), device=weights.device)
        for count in (*(guess for guess in _NUCLEUS_GUESSES if guess < vocabulary), vocabulary):
            floor[open_rows], reached = _nucleus_floor(weights[open_rows].topk(count).values, top_p)
            open_rows = open_rows[~reached]
            if not len(open_rows):
                break
    else:
        return weights
    return weights.masked_fill(weights < floor, 0)


def _nucleus_floor(descending: Tensor, mass: Tensor | float) -> tuple[Tensor, Tensor]:
    """The least weight that is needed to reach `mass`, and whether these weights reach it."""
    short = descending.cumsum(-1) < mass
    return descending.gather(1, short[:, :-1].sum(-1, keepdim=True)), ~short[:, -1]


@fused
def _bisected_floor(weights: Tensor, mass: float) -> Tensor:
    """`_nucleus_floor` with no sort and no wait. Floats are ordered as their bits are, which are found one by one."""
    bits = weights.new_zeros(len(weights), 1, dtype=torch.int32)
    for place in reversed(range(30)):  # the two above are 0 in any number from 0 to 1
        trial = bits + (1 << place)
        kept = torch.where(weights >= trial.view(torch.float32), weights, 0).sum(-1, keepdim=True)
        bits = torch.where(kept >= mass, trial, bits)
    return bits.view(torch.float32)


def gumbel_max(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Draws a block of tokens, then a token in it: little noise, and rounding rarely changes the winner."""
    if weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, -weights.shape[1] % _BLOCK))
    blocks = weights.view(len(weights), -1, _BLOCK)
    # argmax(weight / exponential noise) is argmax(log weight + Gumbel noise).
    noise = _noise(streams, weights).clamp(min=1e-30)
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(-1)


def _noise(streams: Sequence[np.random.Generator], logits: Tensor) -> Tensor:
    """For each place in a block, and then for each block. From pinned memory, its copy does not wait for a GPU."""
    noise = torch.empty(len(streams), _BLOCK + math.ceil(logits.shape[1] / _BLOCK), pin_memory=logits.is_cuda)
    for stream, row in zip(streams, noise.numpy(), strict=True):
        stream.standard_exponential(dtype=np.float32, out=row)
    return sent(noise, logits.device, torch.float32)
