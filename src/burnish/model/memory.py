"""Memory estimates, and the automatic choices that rest on them."""

from dataclasses import dataclass
from typing import Self

import torch

from burnish.config.schema import Config
from burnish.model.adapters import add_adapter
from burnish.model.blueprint import Blueprint, loading
from burnish.model.hardware import Hardware
from burnish.model.loading import set_trainable
from burnish.model.networks import random_network

_CPU_ACTIVATIONS = 2**29  # larger micro-batches are no faster on a CPU
_CPU_CACHE = 2**29


@dataclass(frozen=True)
class Footprint:
    """In bytes."""

    weights: int
    optimizer: int  # gradients and AdamW's two moments
    reference: int
    activations_per_token: int
    cache_per_token: int
    hardware: Hardware
    others: int = 0  # critics with their optimizers, and reward models

    @classmethod
    def estimate(cls, blueprint: Blueprint, config: Config, hardware: Hardware, *, reference: bool) -> Self:
        with torch.device("meta"):
            skeleton = random_network(blueprint)
            if config.lora:
                with loading(blueprint.path):
                    add_adapter(skeleton, config.lora, blueprint.adapter.settings if blueprint.adapter else None)
            else:
                set_trainable(skeleton, config)
        count, trained = skeleton.num_parameters(), skeleton.num_parameters(only_trainable=True)
        text, size = blueprint.text_config, hardware.dtype.itemsize
        layers, width = getattr(text, "num_hidden_layers", 1), getattr(text, "hidden_size", 1024)
        heads = getattr(text, "num_attention_heads", 1)
        key_width = (getattr(text, "num_key_value_heads", None) or heads) * (
            getattr(text, "head_dim", 0) or width // heads
        )
        # A gated block keeps two inner tensors. GPT-2's, whose config has another name for the size, keeps five.
        inner = 2 * text.intermediate_size if isinstance(getattr(text, "intermediate_size", None), int) else 20 * width
        per_layer = 8 * width + size * (4 * width + 2 * key_width + inner)  # the norms' inputs stay in float32
        activations = per_layer + 4 * width * layers if config.recompute else per_layer * layers
        # Under bf16, float32 weights have a second copy while they are in use.
        exact = trained if config.lora else count
        weights = 4 * exact + size * (count if size < 4 else count - exact)
        copied = (4 * trained if config.lora else size * count) if reference else 0
        return cls(weights, 12 * trained, copied, activations, 2 * layers * key_width * size, hardware)

    @property
    def _free(self) -> float:
        return 0.85 * self.hardware.memory - self.weights - self.optimizer - self.reference - self.others

    def micro_tokens(self, longest: int) -> int:
        """Room for a shared prompt and its answers, if that fits."""
        efficient = _CPU_ACTIVATIONS / self.activations_per_token if self.hardware.device.type == "cpu" else 16384
        wanted = max(min(efficient, 16384), 2 * longest)
        return max(128, int(min(wanted, 0.6 * self._free / self.activations_per_token)))

    def cache_tokens(self) -> int:
        room = min(_CPU_CACHE, 0.5 * self._free) if self.hardware.device.type == "cpu" else 0.5 * self._free
        return min(2**22, max(4096, int(room / self.cache_per_token)))

    def table(self, micro_tokens: int, cache_tokens: int) -> dict[str, int]:
        return {
            "weights": self.weights,
            "gradients and optimizer": self.optimizer,
            "reference": self.reference,
            "critics and reward models": self.others,
            "activations": micro_tokens * self.activations_per_token,
            "sampler cache": cache_tokens * self.cache_per_token,
        }


def frozen_bytes(blueprint: Blueprint, hardware: Hardware) -> int:
    with torch.device("meta"):
        return random_network(blueprint).num_parameters() * hardware.dtype.itemsize
