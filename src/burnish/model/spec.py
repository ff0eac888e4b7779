"""What to load, without any weights."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from burnish.config.methods import Lora

Heads = Literal["language", "score", "both"]


@dataclass(frozen=True)
class ModelSpec:
    path: str  # a hub id may end in @revision
    key: str = "model"  # the setting that names it, for messages
    tokenizer: str | None = None
    heads: Heads = "language"
    trainable: bool = True
    is_reference: bool = False  # frozen, and computes just what the trained model does before its first step
    lora: Lora | None = None
    quantize: str | None = None  # applies once the weights are frozen: see `is_quantized`
    freeze: tuple[str, ...] = ()  # patterns of weights' names
    add_tokens: tuple[str, ...] = ()
    freeze_backbone: bool = False
    gradient_checkpointing: bool = False
    from_scratch: bool = False
    pretrains: bool = False  # a folder without weights starts from random ones, and sequences are short by default
    max_length: int | None = None
    eos_ids: tuple[int, ...] = ()  # beside the model's own
    balancing_weight: float | None = None  # of a mixture of experts' balancing loss, if not the model's own
    eager: bool = False  # runs the model's own forward, one sequence at a time
    trust_remote_code: bool = False

    @property
    def is_quantized(self) -> bool:
        return bool(self.quantize and (self.lora or not self.trainable))

    def frozen(self, *, is_reference: bool = False) -> Self:
        return replace(self, trainable=False, is_reference=is_reference, lora=None, gradient_checkpointing=False)
