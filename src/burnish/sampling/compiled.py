"""Builds decode.c for this processor, and hands it a model's weights and the sampler's KV cache.

It rewrites model code, so the sampler uses it only after it has matched the model's own.
"""

from ctypes import byref, c_double, c_int64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from burnish.model.forward import Model
from burnish.model.kernels.library import build, has_kernels, structure
from burnish.model.patches.fused_layers import is_llama_shaped
from burnish.sampling.kv_cache import KVCache

_LANES = 16

# As in decode.c.
_Linear = structure(("weight bias", c_void_p), ("outputs inputs", c_int64))
_Norm = structure(("gain", c_void_p), ("epsilon", c_double))
_Layer = structure(
    ("attention_norm mlp_norm query_norm key_norm", _Norm),
    ("query key value output gate up down", _Linear),
    ("prompt_keys prompt_values keys values", c_void_p),
    ("window", c_int64),
    ("scale", c_double),
)
_Step = structure(
    ("rows prompt_tokens new_tokens longest_path", c_int64),
    ("slots positions paths cos sin states normed mixed inner query key value", c_void_p),
)


@cache
def _library(dim: int) -> Any:
    return build(f"-DDIM={dim}", Path(__file__).with_name("decode.c"))


def can_compile(model: Model) -> bool:
    backbone = model.network.base_model
    if not has_kernels(model.hardware):
        return False
    if not model.has_all_layers or not is_llama_shaped(model.network) or backbone.config.hidden_act != "silu":
        return False
    plain = all(_is_linear(module) for name, module in backbone.named_modules() if name.endswith("_proj"))
    dim = backbone.layers[0].self_attn.head_dim
    return plain and dim % 8 == 0 and _library(dim) is not None


def _is_linear(module: Any) -> bool:
    """Or a LoRA layer that merging turns into one."""
    if not hasattr(module, "base_layer"):
        return type(module) is nn.Linear
    return type(module.base_layer) is nn.Linear and not module.lora_variant and not any(module.lora_bias.values())


class CompiledDecoder:
    """For one rollout: it points at the weights as they are now."""

    def __init__(self, model: Model) -> None:
        self._backbone = model.network.base_model
        self._library = _library(self._backbone.layers[0].self_attn.head_dim)
        self._alive: list[Tensor] = []  # whatever the structures point at
        self._layers = (_Layer * len(self._backbone.layers))(*map(self._layer, self._backbone.layers))
        self._output_layer, self._cache = self._linear(model.output_layer.linear), None

    def _address(self, tensor: Tensor | None) -> int | None:
        if tensor is None:
            return None
        self._alive.append(tensor.detach().float().contiguous())
        return self._alive[-1].data_ptr()

    def _linear(self, layer: Any) -> Any:
        weight = sum((layer.get_delta_weight(name) for name in getattr(layer, "active_adapters", ())), layer.weight)
        return _Linear(self._address(weight), self._address(layer.bias), *weight.shape)

    def _layer(self, layer: Any) -> Any:
        attention, mlp = layer.self_attn, layer.mlp
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        linears = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        return _Layer(
            *(_Norm(self._address(norm.weight), norm.variance_epsilon) if norm else _Norm() for norm in norms),
            *map(self._linear, [*linears, mlp.gate_proj, mlp.up_proj, mlp.down_proj]),
        )

    def decode(self, ids: Tensor, slots: Tensor, positions: Tensor, cache: KVCache) -> Tensor:
        """The final hidden state of one new token for each of the KV cache's seated rows."""
        if cache is not self._cache:
            self._point_at(cache)
        first, rows, states = self._layers[0], len(ids), self._backbone.embed_tokens(ids)
        cos, sin = (part[0].contiguous() for part in self._backbone.rotary_emb(states, positions[None]))
        tiles = _to_tiles(states)
        buffers = [torch.zeros(len(tiles) * _LANES, proj.inputs) for proj in (first.query, first.output, first.down)]
        buffers += [torch.empty(rows, proj.outputs) for proj in (first.query, first.key, first.value)]
        tensors = (slots.contiguous(), positions.contiguous(), cache.paths, cos, sin, tiles, *buffers)
        sizes = (rows, cache.layers[0].prompt_keys.shape[1], cache.layers[0].keys.shape[2], cache.paths.shape[1])
        step = _Step(*sizes, *(tensor.data_ptr() for tensor in tensors))
        self._library.decode(self._layers, len(self._layers), byref(step), torch.get_num_threads())
        return self._backbone.norm(tiles.mT.flatten(0, 1)[:rows])

    def _point_at(self, cache: Any) -> None:
        self._cache = cache
        for layer, stored in zip(self._layers, cache.layers, strict=True):
            for name in ("prompt_keys", "prompt_values", "keys", "values"):
                setattr(layer, name, getattr(stored, name).data_ptr())
            layer.window, layer.scale = stored.scoring.window or 0, stored.scoring.scale

    def project(self, states: Tensor) -> Tensor:
        tiles, logits = _to_tiles(states), torch.empty(len(states), self._output_layer.outputs)
        addresses = c_void_p(tiles.data_ptr()), c_void_p(logits.data_ptr())
        self._library.project(byref(self._output_layer), *addresses, len(states), torch.get_num_threads())
        return logits


def _to_tiles(states: Tensor) -> Tensor:
    return pad(states, (0, 0, 0, -len(states) % _LANES)).view(-1, _LANES, states.shape[1]).mT.contiguous()
