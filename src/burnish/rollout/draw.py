"""Logits to one token per sample."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from burnish.errors import BurnishError
from burnish.objectives.transfer import sent
from burnish.rollout.samples import Rules, Sample

_BLOCK = 256
_NUCLEUS_GUESSES = (256, 4096)  # a nucleus nearly always fits in one of these, which spares a full sort


def advance(samples: Sequence[Sample], logits: Tensor, rules: Rules) -> None:
    for sample, drawn in zip(samples, draw(samples, logits, rules), strict=True):
        rules.append(sample, *drawn)


def draw(samples: Sequence[Sample], logits: Tensor, rules: Rules) -> list[tuple[int, float]]:
    """Each sample's next token and its log-prob. Penalties, top-k and top-p shape only the draw."""
    settings = rules.settings
    temperature = settings.temperature or 1.0
    logprobs = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    if settings.repetition_penalty != 1:
        logits = _penalize(logits, samples, settings.repetition_penalty)
    early = [row for row, sample in enumerate(samples) if len(sample.ids) < settings.min_new_tokens]
    if early and rules.eos_ids:
        rows, ends = (sent(values, logits.device) for values in (early, sorted(rules.eos_ids)))
        logits = logits.index_put((rows[:, None], ends), logits.new_full((), -torch.inf))
    if settings.temperature == 0:
        tokens = logits.argmax(-1)
    else:
        weights = (logits if temperature == 1 else logits / temperature).softmax(-1)
        tokens = gumbel_max(truncate(weights, settings.top_k, settings.top_p), [s.random for s in samples])
    picked = logprobs.gather(1, tokens.clamp(max=logits.shape[1] - 1)[:, None])[:, 0].tolist()
    if not np.isfinite(picked).all():
        raise BurnishError("The model's logits are not finite. Its weights are damaged, or training diverged.")
    return list(zip(tokens.tolist(), picked, strict=True))


def _penalize(logits: Tensor, samples: Sequence[Sample], penalty: float) -> Tensor:
    """Lowers every token of the prompt and of the answer so far, as Transformers and vLLM do."""
    seen = np.empty((len(samples), max(len(s.prompt) + len(s.ids) for s in samples)), np.int64)
    for row, sample in zip(seen, samples, strict=True):
        row[:] = sample.prompt[0]  # repeating a token changes nothing
        row[: len(sample.prompt)] = sample.prompt
        row[len(sample.prompt) : len(sample.prompt) + len(sample.ids)] = sample.ids
    index = sent(seen, logits.device)
    values = logits.gather(1, index)
    return logits.scatter(1, index, torch.where(values > 0, values / penalty, values * penalty))


def truncate(weights: Tensor, top_k: int, top_p: float) -> Tensor:
    """Zeroes what is outside the top k, then what is outside the nucleus of the rest. Ties stay."""
    vocabulary = weights.shape[1]
    if 0 < top_k < vocabulary:
        top = weights.topk(top_k).values
        floor = _nucleus_floor(top, top_p * top.sum(-1, keepdim=True))[0] if top_p < 1 else top[:, -1:]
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


def gumbel_max(weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """Draws a block of tokens, then a token in it: little noise, and rounding rarely changes the winner."""
    if weights.shape[1] % _BLOCK:
        weights = pad(weights, (0, -weights.shape[1] % _BLOCK))
    blocks = weights.view(len(weights), -1, _BLOCK)
    # argmax(weight / exponential noise) is argmax(log weight + Gumbel noise).
    draws = np.stack([stream.standard_exponential(blocks.shape[1] + _BLOCK, np.float32) for stream in streams])
    noise = sent(draws, weights.device, torch.float32).clamp(min=1e-30)
    block = (blocks.sum(-1) / noise[:, _BLOCK:]).argmax(-1)
    inside = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * _BLOCK + (inside / noise[:, :_BLOCK]).argmax(-1)
