"""Fused layers: each Llama-shaped layer as two halves that work token by token, with attention in between.

A half can be compiled whatever the attention is, and the last layer's second half runs only on the tokens that are
read. The halves call the model's own projections, norms and feed-forward block, and so its adapters too.
Under tensor parallelism each half is cut again where the ranks meet.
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
from burnish.model.projections import project
from burnish.observe.terminal import logger

_BACKBONES = ("LlamaModel", "MistralModel", "Qwen2Model", "Qwen3Model")


def is_llama_shaped(network: Any) -> bool:
    return type(network.base_model).__name__ in _BACKBONES


@torch.no_grad()
@unfused()
def fuse_layers(model: Model) -> list[Scoring]:
    """If they then give what the model's own layers give. Returns each layer's scoring, or else none."""
    if not model.backend or not is_llama_shaped(model.network):
        return []
    ids = np.arange(12, dtype=np.int32) * (model.info.vocabulary // 12)
    tree, layers, scorings = Tree.build([ids]), model.network.base_model.layers, list[Scoring]()
    forward = partial(model.hidden_states, model.tensor(tree.ids), model.tensor(tree.positions))
    attention = model.backend(tree, model.hardware.device)

    def watched(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        scorings.append(scoring)
        return attention(query, key, value, scoring)

    expected = forward(watched).float()
    try:
        install_fused_layers(model, scorings)
        gap = float((forward(attention) - expected).norm() / expected.norm())
        allowed = 0.05 if model.hardware.dtype != torch.float32 else 1e-5 if expected.is_cpu else 2e-3  # for TF32
        failure = None if gap < allowed else f"differ from them by {gap:.2g}"
    except Exception as error:  # model code raises anything
        failure = f"raised {summarize(error)}"
    if failure:
        for layer in layers:
            vars(layer).pop("forward", None)
        logger.info(f"Running the model's own layers, which is slower, because the fused ones {failure}.")
    return [] if failure else scorings


def install_fused_layers(model: Model, scorings: Sequence[Scoring]) -> None:
    """As `fuse_layers` found them for this model or its twin. It reads no weights."""
    layers, rotate = model.network.base_model.layers, Rotation.apply if has_kernels(model.hardware) else _rotate
    for layer, scoring in zip(layers, scorings, strict=True):
        layer.forward = partial(_forward, layer, scoring, rotate, is_last=layer is layers[-1])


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
    # Compiled code gets the layer's parts, since FSDP gives each layer a class of its own.
    attn, mlp, norms = layer.self_attn, layer.mlp, (layer.input_layernorm, layer.post_attention_layernorm)

    def attend(heads: list[Tensor]) -> Tensor:
        query, key, value = (part.transpose(0, 1) for part in heads)
        return burnish_attention(query, key, value, scoring).transpose(0, 1).flatten(1)

    if hasattr(attn, "exchanges") or hasattr(mlp, "exchanges"):  # tensor ranks meet around each block
        normed = _exchanged(attn, "enter", _fused_norm(norms[0], states))
        mixed = attend(_fused_heads(attn, rotate, normed, cos, sin))
        states, normed = _fused_sum_and_norm(norms[1], states, _exchanged(attn, "leave", attn.o_proj(mixed)))
        return _batched(states + _exchanged(mlp, "leave", _fused_feed_forward(mlp, _exchanged(mlp, "enter", normed))))
    mixed = attend(_before_attention(norms[0], attn, rotate, states, cos, sin))
    # A single token would be compiled apart.
    if burnish_read is None or not is_last or (states.is_cuda and len(burnish_read) == 1):
        return _batched(_after_attention(attn, norms[1], mlp, states, mixed))
    read = _after_attention(attn, norms[1], mlp, *(tensor.index_select(0, burnish_read) for tensor in (states, mixed)))
    return _batched(read.new_zeros(states.shape).index_copy_(0, burnish_read, read))


def _batched(states: Tensor) -> Tensor:
    """`states[None]`, but not as a view, about which FSDP warns."""
    return torch.ops.aten._unsafe_view.default(states, [1, *states.shape])


def _exchanged(block: Any, way: str, states: Tensor) -> Tensor:
    return block.exchanges[way](states[None]).squeeze(0) if hasattr(block, "exchanges") else states


@fused
def _before_attention(norm: Any, attn: Any, rotate: Any, states: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    return _heads(attn, rotate, norm(states), cos, sin)


@fused
def _after_attention(attn: Any, norm: Any, mlp: Any, states: Tensor, mixed: Tensor) -> Tensor:
    states = states + project([attn.o_proj], mixed)[0]
    return states + (_feed_forward(mlp, norm(states)) if hasattr(mlp, "joined_weights") else mlp(norm(states)))


def _heads(attn: Any, rotate: Any, normed: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Queries, keys and values, as [tokens, heads, dim]."""
    projected = _projected(attn, (attn.q_proj, attn.k_proj, attn.v_proj), normed)
    query, key, value = (part.unflatten(1, (-1, attn.head_dim)) for part in projected)
    if hasattr(attn, "q_norm"):
        query, key = attn.q_norm(query), attn.k_norm(key)
    return [rotate(query, cos, sin).to(value.dtype), rotate(key, cos, sin).to(value.dtype), value]


def _feed_forward(mlp: Any, normed: Tensor) -> Tensor:
    """Without the block's hooks, in which tensor ranks meet."""
    if not hasattr(mlp, "joined_weights"):
        return mlp.forward(normed)
    gate, up = _projected(mlp, (mlp.gate_proj, mlp.up_proj), normed)
    return mlp.down_proj(mlp.act_fn(gate) * up)


_fused_heads, _fused_feed_forward = fused(_heads), fused(_feed_forward)


@fused
def _fused_norm(norm: Any, states: Tensor) -> Tensor:
    return norm(states)


@fused
def _fused_sum_and_norm(norm: Any, states: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
    states = states + update
    return states, norm(states)


def _projected(block: Any, parts: Sequence[Any], inputs: Tensor) -> Sequence[Tensor]:
    """As one product, if the sampler has joined the parts' weights."""
    if hasattr(block, "joined_weights"):
        return linear(inputs, *block.joined_weights).split([part.weight.shape[0] for part in parts], 1)
    return project(parts, inputs)


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each dimension of a head's first half turns with its partner in the second."""
    first, second = heads.chunk(2, -1)
    return heads * cos[:, None] + torch.cat([-second, first], -1) * sin[:, None]
