"""Log-probs from hidden states, a chunk of tokens at a time, with no tensor of all logits."""

from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor, nn

CHUNK_LOGITS = {"cpu": 2**23, "cuda": 2**27}
KEPT_LOGITS = 2**25  # this many are kept for the backward pass; the rest are computed again


@dataclass(frozen=True)
class OutputLayer:
    linear: nn.Linear
    dtype: torch.dtype
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def of(cls, network: Any, dtype: torch.dtype) -> Self:
        """Reads the scale and the cap from the config. The probe confirms that the model applies them so."""
        config = network.config.get_text_config()
        scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        return cls(network.get_output_embeddings(), dtype, scale, getattr(config, "final_logit_softcapping", None))

    def finish(self, raw: Tensor, temperature: float = 1.0) -> Tensor:
        """The linear layer's output to float32 logits, in place."""
        logits, factor = raw.float(), self.scale / temperature
        if self.cap:
            logits, factor = logits.mul_(self.scale / self.cap).tanh_(), self.cap / temperature
        return logits if factor == 1 else logits.mul_(factor)

    def logprobs(self, hidden: Tensor, targets: Tensor, temperature: float, entropy: bool) -> tuple[Tensor, Tensor]:
        """Each target's log-prob, and each row's entropy or an empty tensor."""
        kept = KEPT_LOGITS if torch.is_grad_enabled() else 0
        with torch.autocast(hidden.device.type, enabled=False):
            settings = (self, temperature, entropy, kept)
            return _Chunked.apply(hidden.to(self.dtype), self.linear.weight, self.linear.bias, targets, settings)


def entropy_of(logprobs: Tensor) -> Tensor:
    return -(logprobs.exp() * logprobs).sum(-1)


def _chunks(hidden: Tensor, vocabulary: int) -> list[slice]:
    most = max(1, CHUNK_LOGITS.get(hidden.device.type, CHUNK_LOGITS["cpu"]) // vocabulary)
    count = -(-len(hidden) // most)
    return [slice(len(hidden) * index // count, len(hidden) * (index + 1) // count) for index in range(count)]


def _logits(layer: OutputLayer, hidden: Tensor, weight: Tensor, bias: Tensor | None, temperature: float) -> Tensor:
    return layer.finish(nn.functional.linear(hidden, weight, None if bias is None else bias.to(weight)), temperature)


class _Chunked(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, settings: Any) -> Any:
        layer, temperature, wants_entropy, room = ctx.settings = settings
        picked = torch.empty(len(hidden), device=hidden.device)
        entropy = torch.empty(len(hidden) if wants_entropy else 0, device=hidden.device)
        ctx.kept, cast = {}, weight.to(hidden.dtype)
        for rows in _chunks(hidden, len(weight)):
            logits = _logits(layer, hidden[rows], cast, bias, temperature)
            logprobs = logits.log_softmax(-1)
            picked[rows] = logprobs.gather(1, targets[rows, None])[:, 0]
            if wants_entropy:
                entropy[rows] = entropy_of(logprobs)
            if (room := room - logits.numel()) >= 0:
                ctx.kept[rows.start] = logits
        ctx.save_for_backward(hidden, weight, bias, targets, entropy)
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, grad_picked: Tensor | None, grad_entropy: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy = ctx.saved_tensors
        layer, temperature, wants_entropy, _ = ctx.settings
        grad_picked = torch.zeros(len(hidden), device=hidden.device) if grad_picked is None else grad_picked
        grad_hidden, cast, factor = torch.empty_like(hidden), weight.to(hidden.dtype), layer.scale / temperature
        grad_weight = torch.zeros_like(weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(bias) if ctx.needs_input_grad[2] else None
        for rows in _chunks(hidden, len(weight)):
            logits = ctx.kept.pop(rows.start, None)
            if logits is None:
                logits = _logits(layer, hidden[rows], cast, bias, temperature)
            upstream = grad_picked[rows, None] * factor
            pull = -upstream
            if wants_entropy and grad_entropy is not None:
                pull = pull - grad_entropy[rows, None] * factor * (logits.log_softmax(-1) + entropy[rows, None])
            grad = logits.softmax(-1).mul_(pull).scatter_add_(1, targets[rows, None], upstream)
            if layer.cap:
                grad.mul_(1 - logits.mul_(temperature / layer.cap).square_())
            if grad_bias is not None:
                grad_bias += grad.sum(0)
            grad = grad.to(hidden.dtype)
            grad_hidden[rows] = grad @ cast
            if grad_weight is not None and grad_weight.dtype == grad.dtype:
                grad_weight.addmm_(grad.T, hidden[rows])
            elif grad_weight is not None:
                grad_weight += grad.T @ hidden[rows]
        return grad_hidden, grad_weight, grad_bias, None, None
