"""The hook through which stock Transformers models call our attention."""

from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import AttentionInterface

IMPLEMENTATION = "burnish"


@dataclass(frozen=True)
class Scoring:
    """How one layer turns queries and keys into attention scores."""

    scale: float
    window: int | None = None  # a token sees this many positions, its own included
    cap: float | None = None


class Attention(Protocol):
    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        """Takes and returns [heads, tokens, dim]. Keys and values may have fewer heads than queries."""


class Unsupported(Exception):
    """The model asks for attention that we do not compute."""


def _attend(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any = None, **options: Any
) -> tuple[Tensor, None]:
    if "burnish_attention" not in options:
        raise Unsupported("its layers do not pass keyword arguments on")
    if attention_mask is not None or options.get("s_aux") is not None or options.get("position_bias") is not None:
        raise Unsupported("its attention has a mask, sinks or a bias of its own")
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    scoring = Scoring(scale, options.get("sliding_window"), options.get("softcap"))
    # Under autocast, rotary embeddings return float32 queries and keys.
    output = options["burnish_attention"](*(part.squeeze(0).to(value.dtype) for part in (query, key, value)), scoring)
    return output.transpose(0, 1)[None].contiguous(), None


AttentionInterface.register(IMPLEMENTATION, _attend)
