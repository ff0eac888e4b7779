"""Llama-shaped layers for the CPU sampler, in far fewer calls.

Between two products on a few rows, a stock layer spends much of its time in Python and small kernels.
This is the one place that restates model code, so it is used only after it has matched the model's own.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from burnish.data.tree import Tree
from burnish.model.attention import Attention, Scoring
from burnish.model.forward import Backend, Model
from burnish.rollout.weights import Packed, can_pack

_BACKBONES = ("LlamaModel", "MistralModel", "Qwen2Model")


class _Norm:
    """RMSNorm in four kernels."""

    def __init__(self, norm: Any) -> None:
        width = len(norm.weight)
        self._gain, self._floor = (
            norm.weight.detach() * width**0.5,
            torch.tensor((width * norm.variance_epsilon) ** 0.5),
        )

    def __call__(self, states: Tensor) -> Tensor:
        return (states * self._gain).div_(torch.linalg.vector_norm(states, dim=-1, keepdim=True).hypot_(self._floor))


@dataclass(frozen=True)
class _Layer:
    attention_norm: _Norm
    query_key_value: Packed
    output: Packed
    mlp_norm: _Norm
    gate: Packed
    up: Packed
    down: Packed

    @classmethod
    def of(cls, layer: Any) -> Self:
        attention, mlp = layer.self_attn, layer.mlp
        projections = Packed(attention.q_proj, attention.k_proj, attention.v_proj), Packed(attention.o_proj)
        feed_forward = Packed(mlp.gate_proj), Packed(mlp.up_proj), Packed(mlp.down_proj)
        return cls(_Norm(layer.input_layernorm), *projections, _Norm(layer.post_attention_layernorm), *feed_forward)


class FusedBackbone:
    """Stands in for `Model.hidden_states`, with the weights as they are when it is built."""

    def __init__(self, model: Model, scorings: list[Scoring]) -> None:
        self._backbone, self._scorings = model.network.base_model, scorings
        self._layers = [_Layer.of(layer) for layer in self._backbone.layers]

    def __call__(self, ids: Tensor, positions: Tensor, attention: Attention) -> Tensor:
        backbone, config = self._backbone, self._backbone.config
        heads, key_heads = config.num_attention_heads, config.num_key_value_heads
        states = backbone.embed_tokens(ids)
        cos, sin = (part[0] for part in backbone.rotary_emb(states, positions[None]))
        dim = cos.shape[-1]
        sin = torch.cat([-sin[:, : dim // 2], sin[:, dim // 2 :]], -1)  # so that rolling a head rotates it
        for layer, scoring in zip(self._layers, self._scorings, strict=True):
            projected = layer.query_key_value(layer.attention_norm(states))
            turning, value = (
                projected.view(len(ids), -1, dim).transpose(0, 1).split_with_sizes([heads + key_heads, key_heads])
            )
            query, key = (turning * cos).addcmul_(turning.roll(dim // 2, -1), sin).split_with_sizes([heads, key_heads])
            mixed = attention(query, key, value, scoring).transpose(0, 1).reshape(len(ids), -1)
            states = layer.output.combined(mixed, "add", states)
            normed = layer.mlp_norm(states)
            states = layer.down.combined(layer.up.combined(normed, "mul", layer.gate(normed, "swish")), "add", states)
        return backbone.norm(states)


@torch.inference_mode()
def probe_fusion(model: Model, backend: Backend) -> list[Scoring] | None:
    """Each layer's attention settings, if the fused layers give this model's own hidden states."""
    backbone = model.network.base_model
    if not can_pack(model) or type(backbone).__name__ not in _BACKBONES or backbone.config.hidden_act != "silu":
        return None
    if any(type(module) is not nn.Linear for name, module in backbone.named_modules() if name.endswith("_proj")):
        return None  # such as LoRA's layers
    tree = Tree.build([np.arange(8, dtype=np.int32) * (model.blueprint.vocabulary // 9)])
    attention, scorings = backend(tree, model.hardware.device), list[Scoring]()

    def recording(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scorings.append(scoring)
        return attention(query, key, value, scoring)

    inputs = model.tensor(tree.ids), model.tensor(tree.positions)
    expected = model.hidden_states(*inputs, recording)
    try:
        actual = FusedBackbone(model, scorings)(*inputs, attention)
    except (AttributeError, RuntimeError, TypeError, ValueError):
        return None
    return scorings if (actual - expected).norm() < 1e-4 * expected.norm() else None
