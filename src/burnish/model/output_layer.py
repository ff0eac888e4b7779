"""Log-probs from hidden states, a tile at a time, with no tensor of all logits."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any, Self

import torch
from torch import Tensor, nn

from burnish.model.fusion import fused

TILES = {"cpu": (1024, 1024), "cuda": (4096, 32768)}  # tokens by vocabulary
KEPT_LOGITS = 2**25  # this many are kept for the backward pass; the rest are computed again


@dataclass(frozen=True)
class OutputLayer:
    linear: nn.Linear
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None
    ranks: Any = None  # if several ranks each hold some rows of the layer
    first_token: int = 0  # of this rank's rows

    @classmethod
    def of(cls, network: Any, dtype: torch.dtype) -> Self:
        """Reads the scale and the cap from the config. The probe confirms that the model applies them so."""
        config = network.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(network.get_output_embeddings(), dtype, scale, getattr(config, "final_logit_softcapping", None))

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """The linear layer's output to float32 logits."""
        logits, factor = raw.float(), self.scale / temperature
        if self.cap:
            logits, factor = (logits * (self.scale / self.cap)).tanh_(), self.cap / temperature
        return logits if factor == 1 else logits * factor

    def through_cap(self, grad: Tensor, logits: Tensor, temperature: float) -> Tensor:
        """Multiplies `grad` in place by the cap's slope at these logits."""
        return grad.mul_(1 - (logits * (temperature / self.cap)).square_()) if self.cap else grad

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and each row's entropy or an empty tensor."""
        kept = KEPT_LOGITS if torch.is_grad_enabled() else 0
        settings, local_targets = (self, temperature, entropy, kept), targets - self.first_token
        with torch.autocast(hidden.device.type, enabled=False):
            return _Tiled.apply(hidden.to(self.dtype), self.linear.weight, self.linear.bias, local_targets, settings)


def tiles(hidden: Tensor, vocabulary: int) -> Iterator[tuple[slice, slice]]:
    """Rows and vocabulary columns. Narrow tiles keep the products square and the logits in the processor's cache."""
    height, width = TILES.get(hidden.device.type, TILES["cpu"])
    for top, left in product(range(0, len(hidden), height), range(0, vocabulary, width)):
        yield slice(top, top + height), slice(left, min(left + width, vocabulary))


def raw_logits(layer: OutputLayer, hidden: Tensor, columns: slice) -> Tensor:
    weight, bias = layer.linear.weight, layer.linear.bias
    return nn.functional.linear(hidden, weight[columns].to(hidden), None if bias is None else bias[columns].to(hidden))


def _locate(targets: Tensor, width: int) -> tuple[Tensor, Tensor]:
    """Each row's target as a column of the tile, and whether it is in this tile at all."""
    return targets[:, None].clamp(0, width - 1), ((targets >= 0) & (targets < width))[:, None]


def picked_logits(tile: Tensor, targets: Tensor) -> Tensor:
    """Each row's target's, or 0 where that is in another tile."""
    local, inside = _locate(targets, tile.shape[1])
    return (tile.gather(1, local) * inside)[:, 0]


def _add_at(tile: Tensor, targets: Tensor, values: Tensor) -> Tensor:
    if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, and a scatter does not
        return torch.where(torch.arange(tile.shape[1], device=tile.device) == targets[:, None], tile + values, tile)
    local, inside = _locate(targets, tile.shape[1])
    return tile.scatter_add_(1, local, values * inside)


@fused
def _tile_summary(layer: OutputLayer, temperature: float, raw: Tensor, targets: Tensor, entropy: bool) -> list[Tensor]:
    """By row: the target's logit or 0, the log-sum-exp, and for the entropy the expected logit."""
    logits = layer.finish(raw, temperature)
    summary = [picked_logits(logits, targets), logits.logsumexp(-1)]
    return [*summary, (logits.softmax(-1) * logits).sum(-1)] if entropy else summary


@fused
def _tile_gradient(
    layer: OutputLayer, temperature: float, raw: Tensor, targets: Tensor, by_row: Tensor, entropy: bool
) -> Tensor:
    """At `raw`. `by_row` has the normalizer, the expected logit, and the log-prob's and the entropy's gradients."""
    logits = layer.finish(raw, temperature)
    normalizer, mean_logit, grad_picked, grad_entropy = by_row.split(1, 1)
    pull = -grad_picked - grad_entropy * (logits - mean_logit) if entropy else -grad_picked
    grad = _add_at((logits - normalizer).exp_().mul_(pull), targets, grad_picked)
    return layer.through_cap(grad, logits, temperature).to(raw.dtype)


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: Any) -> Any:
        layer, temperature, wants_entropy, room = ctx.settings = settings
        picked, mean_logit = torch.zeros(2, len(hidden), device=hidden.device)
        normalizer, ctx.kept = torch.full_like(picked, -torch.inf), {}
        for rows, columns in tiles(hidden, len(weight)):
            raw = raw_logits(layer, hidden[rows], columns)
            pick, tile_lse, *mean = _tile_summary(layer, temperature, raw, targets[rows] - columns.start, wants_entropy)
            picked[rows] += pick
            if wants_entropy:
                mean_logit[rows].lerp_(mean[0], torch.sigmoid(tile_lse - normalizer[rows]))
            normalizer[rows] = torch.logaddexp(normalizer[rows], tile_lse)
            if (room := room - raw.numel()) >= 0:
                ctx.kept[rows.start, columns.start] = raw
        if layer.ranks:
            picks, means, normalizers = layer.ranks.stack(torch.stack([picked, mean_logit, normalizer])).unbind(1)
            picked, normalizer = picks.sum(0), normalizers.logsumexp(0)
            mean_logit = (means * normalizers.softmax(0)).sum(0)
        ctx.save_for_backward(hidden, weight, bias, targets, normalizer, mean_logit)
        ctx.set_materialize_grads(False)
        return picked - normalizer, normalizer - mean_logit if wants_entropy else picked.new_empty(0)

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, normalizer, mean_logit = ctx.saved_tensors
        layer, temperature, wants_entropy, _ = ctx.settings
        factor, entropy = layer.scale / temperature, wants_entropy and grad_entropy is not None
        given = (grad_picked, grad_entropy if entropy else None)
        upstream = [torch.zeros_like(normalizer) if grad is None else grad * factor for grad in given]
        by_row = torch.stack([normalizer, mean_logit, *upstream], 1)

        def gradient(rows: slice, columns: slice) -> Tensor:
            raw = ctx.kept.pop((rows.start, columns.start), None)
            if raw is None:
                raw = raw_logits(layer, hidden[rows], columns)
            return _tile_gradient(layer, temperature, raw, targets[rows] - columns.start, by_row[rows], entropy)

        return *backward_by_tile(ctx, layer, hidden, weight, bias, len(weight), gradient), None, None


def backward_by_tile(
    ctx: Any,
    layer: OutputLayer,
    hidden: Tensor,
    weight: Tensor,
    bias: Any,
    vocabulary: int,
    gradient: Callable[[slice, slice], Tensor],
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """The gradients of a function's first three inputs, from each tile's `gradient` at the linear layer's output."""
    grad_hidden = torch.zeros_like(hidden, dtype=torch.float32)
    # A gradient buffer that exists is added to directly, which spares a temporary as large as the layer.
    in_place = weight.is_leaf and weight.grad is not None
    grad_weight = (weight.grad if in_place else torch.zeros_like(weight)) if ctx.needs_input_grad[1] else None
    grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
    for rows, columns in tiles(hidden, vocabulary):
        grad = gradient(rows, columns)
        if grad_bias is not None:
            grad_bias[columns] += grad.sum(0, dtype=torch.float32)
        _add_product(grad_hidden[rows], grad, weight[columns].to(grad))
        if grad_weight is not None:
            _add_product(grad_weight[columns], grad.T, hidden[rows])
    if layer.ranks:
        layer.ranks.sum(grad_hidden)
    return grad_hidden.to(hidden.dtype), None if in_place else grad_weight, grad_bias


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    else:
        total.add_(left @ right)
