"""Tree attention on CUDA, as one FlexAttention call per layer."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from burnish.data.tree import Tree
from burnish.model.attention import Scoring, Unsupported
from burnish.model.fusion import room_for_variants
from burnish.objectives.transfer import sent

BLOCK = 128
# PyTorch's tiles for heads wider than 128 need this much shared memory in the backward pass. Consumer cards have less.
_SHARED_MEMORY = 114688
_SMALL_TILES = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32)


@cache
def _kernel() -> Callable[..., Any]:
    return torch.compile(flex_attention, fullgraph=True)  # an eager fallback would hold all T x T scores


@cache
def _soft_cap(cap: float) -> Callable[..., Tensor]:
    return lambda score, batch, head, query, key: cap * torch.tanh(score / cap)


def block_mask(tree: Tree, scoring: Scoring, device: torch.device) -> BlockMask:
    """Built from each block's extremes, so the cost is per pair of blocks and not per pair of tokens."""
    size = -(-len(tree) // BLOCK) * BLOCK
    # Filler tokens attend to themselves alone.
    ends = torch.cat([torch.from_numpy(tree.ends), torch.arange(len(tree), size) + 1])
    positions = pad(torch.from_numpy(tree.positions), (0, size - len(tree)))
    ends, positions = sent(torch.stack([ends, positions]), device)
    horizons = scoring.horizon(positions, size)

    def visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key]) & (positions[query] < horizons[key])

    end, depth, horizon = (values.view(-1, BLOCK).aminmax(dim=1) for values in (ends, positions, horizons))
    first = torch.arange(0, size, BLOCK, device=device)
    some = (first <= first[:, None]) & (first[:, None] < end.max) & (depth.min[:, None] < horizon.max)
    whole = (first < first[:, None]) & (first[:, None] + BLOCK <= end.min) & (depth.max[:, None] < horizon.min)
    return BlockMask.from_kv_blocks(*_listed(some & ~whole), *_listed(whole), BLOCK_SIZE=BLOCK, mask_mod=visible)


def _listed(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """For each block of queries: how many blocks of keys are marked, and their indices first."""
    marks = blocks.int()[None, None]
    return marks.sum(-1).int(), marks.argsort(dim=-1, descending=True, stable=True).int()


def _padded(heads: Tensor) -> Tensor:
    """Tokens stay outermost in memory. The output then is so too, and the output projection needs no copy of it."""
    return pad(heads.transpose(0, 1), (0, 0, 0, 0, 0, -heads.shape[1] % BLOCK)).contiguous()[None].transpose(1, 2)


def _options(query: Tensor) -> dict[str, int] | None:
    if not query.is_cuda or query.dtype == torch.float32 or query.shape[-1] <= 128:
        return None
    room = torch.cuda.get_device_properties(query.device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    return _SMALL_TILES if room < _SHARED_MEMORY else None


class FlexAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[tuple[int | None, int | None], BlockMask] = {}

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        if torch._dynamo.config.disable:
            raise Unsupported("PyTorch's compiler is turned off")
        size, sinks, limits = len(self._tree), scoring.sinks, (scoring.window, scoring.chunk)
        if limits not in self._masks:
            self._masks[limits] = block_mask(self._tree, scoring, self._device)
        padded = (_padded(tensor) for tensor in (query, key, value))
        # Each length class, size of head and cap compiles once with gradients and once without.
        with torch.autocast(self._device.type, enabled=False), room_for_variants():
            output = _kernel()(
                *padded,
                score_mod=_soft_cap(scoring.cap) if scoring.cap else None,
                block_mask=self._masks[limits],
                scale=scoring.scale,
                enable_gqa=True,
                kernel_options=_options(query),
                return_aux=None if sinks is None else AuxRequest(lse=True),
            )
        if sinks is None:
            return output[0, :, :size]
        # A sink takes its share of the softmax, and adds nothing.
        mixed, normalizer = output[0][0, :, :size], output[1].lse[0, :, :size]
        return mixed * torch.sigmoid(normalizer - sinks[:, None]).to(mixed.dtype)[..., None]
