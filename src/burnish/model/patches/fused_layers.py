"""Fused layers: each Llama-shaped layer as two halves that work token by token, with attention in between.

A half can be compiled whatever the attention is, and the last layer's second half runs only on the tokens that are
read. The halves call the model's own projections, norms and feed-forward block, and so its adapters too.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from burnish.data.tree import Tree
from burnish.errors import summarize
from burnish.model.attention import Attention, Scoring
from burnish.model.forward import Model
from burnish.model.fusion import fused, unfused
from burnish.model.kernels.elementwise import Rotation
from burnish.model.kernels.library import has_kernels
from burnish.observe.terminal import logger

_BACKBONES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")


def is_llama_shaped(network: Any) -> bool:
    return type(network.base_model).__name__ in _BACKBONES


@torch.no_grad()
@unfused()
def fuse_layers(model: Model) -> None:
    """If they then give what the model's own layers give."""
    if not model.backend or not is_llama_shaped(model.network):
        return
    ids = np.arange(12, dtype=np.int32) * (model.info.vocabulary // 12)
    tree, layers, scorings = Tree.build([ids]), model.network.base_model.layers, list[Scoring]()
    forward = partial(model.hidden_states, model.tensor(tree.ids), model.tensor(tree.positions))
    attention = model.backend(tree, model.hardware.device)

    def watched(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scorings.append(scoring)
        return attention(query, key, value, scoring)

    expected, rotate = forward(watched).float(), Rotation.apply if has_kernels(model.hardware) else _rotate
    try:
        for layer, scoring in zip(layers, scorings, strict=True):
            layer.forward = partial(_forward, layer, scoring, rotate, is_last=layer is layers[-1])
        gap = float((forward(attention) - expected).norm() / expected.norm())
        allowed = 0.05 if model.hardware.dtype != torch.float32 else 1e-5 if expected.is_cpu else 2e-3  # for TF32
        failure = None if gap < allowed else f"differ from them by {gap:.2g}"
    except Exception as error:  # model code raises anything
        failure = f"raised {summarize(error)}"
    if failure:
        for layer in layers:
            vars(layer).pop("forward", None)
        logger.info(f"Running the model's own layers, which is slower, because the fused ones {failure}.")


def _forward(
    layer: Any,
    scoring: Scoring,
    rotate: Any,
    hidden_states: Tensor,
    *,
    is_last: bool,
    position_embeddings: tuple[Tensor, Tensor],
    burnish_attention: Attention,
    burnish_read: Tensor | None = None,
    **_: Any,
) -> Tensor:
    # Not by indexing, whose backward pass fills and copies a whole tensor.
    states, cos, sin = (tensor.squeeze(0) for tensor in (hidden_states, *position_embeddings))
    query, key, value = (heads.transpose(0, 1) for heads in _before_attention(layer, rotate, states, cos, sin))
    mixed = burnish_attention(query, key, value, scoring).transpose(0, 1).flatten(1)
    if burnish_read is None or not is_last:
        return _after_attention(layer, states, mixed)[None]
    read = _after_attention(layer, *(tensor.index_select(0, burnish_read) for tensor in (states, mixed)))
    return read.new_zeros(states.shape).index_copy_(0, burnish_read, read)[None]


@fused
def _before_attention(layer: Any, rotate: Any, states: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Queries, keys and values, as [tokens, heads, dim]."""
    attn, normed = layer.self_attn, layer.input_layernorm(states)
    projected = _projected(attn, (attn.q_proj, attn.k_proj, attn.v_proj), normed)
    query, key, value = (part.unflatten(1, (-1, attn.head_dim)) for part in projected)
    if hasattr(attn, "q_norm"):
        query, key = attn.q_norm(query), attn.k_norm(key)
    return [rotate(query, cos, sin).to(value.dtype), rotate(key, cos, sin).to(value.dtype), value]


@fused
def _after_attention(layer: Any, states: Tensor, mixed: Tensor) -> Tensor:
    states = states + layer.self_attn.o_proj(mixed)
    mlp, normed = layer.mlp, layer.post_attention_layernorm(states)
    if not hasattr(mlp, "joined_weights"):
        return states + mlp(normed)
    gate, up = _projected(mlp, (mlp.gate_proj, mlp.up_proj), normed)
    return states + mlp.down_proj(mlp.act_fn(gate) * up)


def _projected(block: Any, parts: Sequence[Any], inputs: Tensor) -> Sequence[Tensor]:
    """As one product, if the sampler has joined the parts' weights."""
    if hasattr(block, "joined_weights"):
        return linear(inputs, *block.joined_weights).split([part.out_features for part in parts], 1)
    return [part(inputs) for part in parts]


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each dimension of a head's first half turns with its partner in the second."""
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
