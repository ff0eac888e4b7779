"""The hook through which stock Transformers models call our attention."""

from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "burnish"
Positions = TypeVar("Positions", bound=Any)  # a number, an array or a tensor


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into attention scores."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    cap: float | None = None
    chunk: int | None = None  # positions are cut into chunks of this size, and a token sees only its own chunk
    # One score for each query head, which joins the softmax's denominator and has no value.
    sinks: Tensor | None = field(default=None, compare=False)
    # Layers with the same name here are given the same keys and values, so a KV cache needs them once.
    shared_keys: str | None = None

    @property
    def reach(self) -> int | None:
        """The most positions that a token sees, if that is limited."""
        return self.chunk or self.window

    def earliest(self, positions: Positions) -> Positions:
        """The first position that a query at each of these positions sees. It may be negative."""
        if self.chunk:
            return positions // self.chunk * self.chunk
        return positions - self.window + 1 if self.window else positions * 0

    def horizon(self, positions: Positions, unlimited: int) -> Positions:
        """The first position that no longer sees a key at each of these positions."""
        return self.earliest(positions) + self.chunk if self.chunk else positions + (self.window or unlimited)


def sink_gradient(sinks: Tensor, normalizer: Tensor, grad: Tensor, output: Tensor) -> Tensor:
    """The tensors are [heads, tokens, ...], and `normalizer` is the log-sum-exp of all scores, the sink's included."""
    weights = (sinks[:, None] - normalizer).exp()
    return -(weights * (grad.float() * output.float()).sum(-1)).sum(1).to(sinks.dtype)


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes and returns [heads, tokens, dim].

        Keys and values may have fewer heads than queries, values another dim than keys, and each layer its own sizes.
        """


class Unsupported(Exception):
    """The model asks for attention that we do not compute."""


def _origin(module: Any, key: Tensor, value: Tensor) -> str:
    """The layers that first attended to these very tensors. Each family names the source in a way of its own."""
    return "/".join(str(vars(tensor).setdefault("burnish_layer", module.layer_idx)) for tensor in (key, value))


def _scoring(module: Any, query: Tensor, key: Tensor, value: Tensor, options: dict[str, Any]) -> Scoring:
    config = getattr(module, "config", None)
    layer_types = getattr(config, "layer_types", None) or ()
    is_chunked = "chunked_attention" in layer_types and layer_types[module.layer_idx] == "chunked_attention"
    shares = getattr(module, "is_kv_shared_layer", False) or getattr(module, "store_full_length_kv", False)
    return Scoring(
        scale=options.get("scaling") or query.shape[-1] ** -0.5,
        window=options.get("sliding_window"),
        cap=options.get("softcap"),
        chunk=module.config.attention_chunk_size if is_chunked else None,
        sinks=options.get("s_aux"),
        shared_keys=_origin(module, key, value) if shares else None,
    )


def _retempered(module: Any, query: Tensor, positions: Tensor) -> Tensor:
    """Llama 4 scales some layers' queries by their index in the row, where it means their position."""
    indices = torch.arange(len(positions), device=positions.device)
    steps = (torch.stack([positions, indices]) + 1) // module.floor_scale
    meant, applied = steps.float().log1p() * module.attn_scale + 1
    return query * (meant / applied)[:, None]


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if "burnish_attention" not in options:
        raise Unsupported("its layers do not pass keyword arguments on")
    if attention_mask is not None or options.get("position_bias") is not None:
        raise Unsupported("its attention has a mask or a bias of its own")
    scoring = _scoring(module, query, key, value, options)
    if getattr(module, "attn_temperature_tuning", False) and not module.use_rope:
        query = _retempered(module, query, options["burnish_positions"])
    # Under autocast, rotary embeddings return float32 queries and keys.
    output = options["burnish_attention"](*(part.squeeze(0).to(value.dtype) for part in (query, key, value)), scoring)
    return output.transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
