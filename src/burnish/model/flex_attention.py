"""Tree attention on CUDA, as one FlexAttention call per layer."""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import AuxRequest, BlockMask, flex_attention
from torch.nn.functional import pad

from burnish.data.tree import Tree
from burnish.errors import summarize
from burnish.model.attention import Scoring, Unsupported
from burnish.model.fusion import backward_settings, compiler_errors, is_probing, room_for_variants
from burnish.model.segment_attention import SegmentAttention
from burnish.objectives.transfer import sent
from burnish.observe.terminal import logger

BLOCK = 128
# PyTorch's tiles for heads wider than 128 need this much shared memory in the backward pass. Consumer cards have less.
_SHARED_MEMORY = 114688
_SMALL_TILES = dict.fromkeys(("BLOCK_M1", "BLOCK_N1", "BLOCK_M2", "BLOCK_N2"), 32)
# Its forward tiles for heads wider than 256, as Gemma 4 has, fit no card.
_WIDE_HEAD_TILES = {"fwd_BLOCK_M": 32, "fwd_BLOCK_N": 32, "fwd_num_stages": 1}

_Variant = tuple[int, torch.dtype, bool, Scoring]  # the size of a head, its type, and whether gradients are on
_failed: set[_Variant] = set()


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
    if query.shape[-1] > 256:
        return _WIDE_HEAD_TILES
    room = torch.cuda.get_device_properties(query.device).shared_memory_per_block_optin  # type: ignore[attr-defined]
    return _SMALL_TILES if room < _SHARED_MEMORY else None


class FlexAttention:
    def __init__(self, tree: Tree, device: torch.device) -> None:
        self._tree, self._device = tree, device
        self._masks: dict[tuple[int | None, int | None], BlockMask] = {}
        self._builds: dict[_Variant, bool] = {}  # as this pass first found, since recomputation must do the same

    @cached_property
    def _portable(self) -> SegmentAttention:
        return SegmentAttention(self._tree, self._device, flash=False)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """The probe builds the kernel for one block of tokens only, so a later variant may still fail."""
        if torch._dynamo.config.disable:
            raise Unsupported("PyTorch's compiler is turned off")
        variant = query.shape[-1], query.dtype, torch.is_grad_enabled(), scoring
        if self._builds.setdefault(variant, variant not in _failed):
            try:
                return self._attend(query, key, value, scoring)
            except compiler_errors() as error:
                if is_probing():
                    raise
                if not _failed:
                    logger.info(f"Using slower attention from now on, because of {summarize(error)[:200]}.")
                _failed.add(variant)
                self._builds[variant] = False
        return self._portable(query, key, value, scoring)

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        size, sinks, limits = len(self._tree), scoring.sinks, (scoring.window, scoring.chunk)
        if limits not in self._masks:
            self._masks[limits] = block_mask(self._tree, scoring, self._device)
        padded = (_padded(tensor) for tensor in (query, key, value))
        # Each length class, size of head and cap compiles once with gradients and once without.
        with torch.autocast(self._device.type, enabled=False), room_for_variants(), backward_settings():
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
