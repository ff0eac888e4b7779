"""Rotary scaling that depends on length: each sequence gets the frequencies that the model's own forward gives it.

Two sequences can share a prefix only if they have the same frequencies. So a sequence's ids carry a tag in their high
bits, which keeps the others off its branch of the tree and is taken off before the embedding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

_SHIFT = 32


@dataclass(frozen=True)
class Rotary:
    switches: tuple[int, ...]  # LongRoPE has a second set of frequencies for sequences beyond such a length
    grows_beyond: int | None  # dynamic scaling has other frequencies for every length beyond this one

    @classmethod
    def of(cls, config: Any, longest: int) -> Self | None:
        """None if all sequences of up to `longest` tokens have the same frequencies."""
        parameters = getattr(config, "rope_parameters", None) or {}
        kinds = [parameters, *(value for value in parameters.values() if isinstance(value, dict))]
        switches = [rope["original_max_position_embeddings"] for rope in kinds if rope.get("rope_type") == "longrope"]
        is_dynamic = any("dynamic" in rope.get("rope_type", "") for rope in kinds)
        grows_beyond = config.max_position_embeddings if is_dynamic else None
        rotary = cls(tuple(switches), grows_beyond)
        return rotary if rotary.tag(longest) else None

    def tag(self, length: int) -> int:
        """To add to the int64 ids of a sequence: 0, or the shortest length that has the same frequencies, shifted."""
        if self.grows_beyond is not None and length > self.grows_beyond:
            return length << _SHIFT
        return max((limit + 1 for limit in self.switches if length > limit), default=0) << _SHIFT


def _embeddings(network: Any) -> list[Any]:
    return [module for module in network.modules() if hasattr(module, "rope_type")]


def forget_lengths(network: Any, device: torch.device) -> None:
    """Dynamic scaling keeps the frequencies of the longest sequence so far, until it meets a short one."""
    start = torch.zeros(1, 1, dtype=torch.int64, device=device)
    for embedding in _embeddings(network):
        by_layer_type = embedding.rope_type if isinstance(embedding.rope_type, dict) else {None: embedding.rope_type}
        for layer_type, kind in by_layer_type.items():
            if "dynamic" in kind:
                embedding(start.float(), start, *filter(None, [layer_type]))


@contextmanager
def rotated_by_tags(network: Any, tagged_ids: Tensor) -> Iterator[Tensor]:
    """Yields the plain ids. Meanwhile the network's rotary embeddings treat each token as its tag says."""
    lengths = tagged_ids >> _SHIFT
    rows = {length: (lengths == length).nonzero()[:, 0] for length in lengths.unique().tolist()}
    embeddings = _embeddings(network)
    try:
        for embedding in embeddings:
            embedding.forward = partial(_by_length, embedding.forward, rows)
        yield tagged_ids - (lengths << _SHIFT)
    finally:
        for embedding in embeddings:
            del embedding.forward


def _by_length(
    forward: Any, rows: dict[int, Tensor], states: Tensor, position_ids: Tensor, *arguments: Any, **keywords: Any
) -> Any:
    """The embedding takes the largest position for the length, so one more position is appended, and dropped."""
    parts = []
    for length, own in rows.items():
        last = torch.full_like(position_ids[..., :1], max(0, length - 1))
        forward(states, torch.zeros_like(last), *arguments, **keywords)  # as in `forget_lengths`
        found = forward(states, torch.cat([position_ids[..., own], last], -1), *arguments, **keywords)
        parts.append([table[:, :-1] for table in (found if isinstance(found, tuple) else [found])])
    order = torch.cat(list(rows.values())).argsort()
    tables = tuple(torch.cat(pieces, 1)[:, order] for pieces in zip(*parts, strict=True))
    return tables if isinstance(found, tuple) else tables[0]
