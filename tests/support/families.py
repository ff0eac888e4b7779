"""Tiny random models of today's families, each with what is peculiar to it, and their own results."""

import copy

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from support.tiny import BOS, EOS, PAD, VOCABULARY, make_tokenizer

_SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "max_position_embeddings": 512}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_DELTA = {"linear_key_head_dim": 8, "linear_value_head_dim": 16, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {
    "head_dim": 16,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_ROTARY = {"rope_type": "default", "rope_theta": 1e4}

# By name: the model type, and its config beyond _SIZES.
FAMILIES = {
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_next": ("qwen3_next", {**_DELTA, **_ROUTED, "num_experts": 4, "shared_expert_intermediate_size": 16}),
    "lfm2": (
        "lfm2",
        {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"], "block_auto_adjust_ff_dim": False},
    ),
    "granitemoehybrid": (
        "granitemoehybrid",
        {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
        | {"num_local_experts": 4, "shared_intermediate_size": 16, "mamba_n_heads": 4, "mamba_d_state": 8}
        | {"mamba_chunk_size": 8, "embedding_multiplier": 2.0, "logits_scaling": 1.5, "residual_multiplier": 0.7}
        | {"attention_multiplier": 0.3},
    ),
    "nemotron_h": (
        "nemotron_h",
        {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"]}
        | {
            "head_dim": 8,
            "ssm_state_size": 8,
            "mamba_num_heads": 4,
            "mamba_head_dim": 8,
            "n_groups": 2,
            "chunk_size": 8,
        }
        | {**_ROUTED, "n_routed_experts": 4, "moe_shared_expert_intermediate_size": 16},
    ),
    "gpt_oss": (
        "gpt_oss",
        {"head_dim": 16, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2}
        | {"max_position_embeddings": 131072},
    ),
    "gemma4": (
        "gemma4_text",
        {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
        | {"head_dim": 8, "global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
        | {"sliding_window": 5, "vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8}
        | {"final_logit_softcapping": 3.0},
    ),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "qwen3_moe": ("qwen3_moe", {**_ROUTED, "num_experts": 4, "head_dim": 16, "norm_topk_prob": True}),
    "deepseek_v3": (
        "deepseek_v3",
        {**_ROUTED, "n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 1}
        | {"num_key_value_heads": 4, "kv_lora_rank": 8, "q_lora_rank": 16}
        | {"qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16},
    ),
}
HYBRIDS = ["qwen3_5", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h"]
# Attention that those lack: chunks, and rotary frequencies that change beyond 20 tokens.
VARIANTS = {
    "llama4": (
        "llama4_text",
        {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 4, "no_rope_layers": [1, 0]}
        | {"attention_chunk_size": 7, "floor_scale": 12, "attn_scale": 0.5},
    ),
    "longrope": (
        "phi3",
        {"original_max_position_embeddings": 20}
        | {"rope_parameters": _ROTARY | {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}},
    ),
    "dynamic": (
        "llama",
        {"max_position_embeddings": 20, "rope_parameters": _ROTARY | {"rope_type": "dynamic", "factor": 8.0}},
    ),
}


def family_config(name, **changes):
    kind, sizes = (FAMILIES | VARIANTS)[name]
    common = {"vocab_size": VOCABULARY, "bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": PAD}
    settings = {**common, "initializer_range": 0.15, **_SIZES, **sizes, **changes}
    return transformers.AutoConfig.for_model(kind, **copy.deepcopy(settings))  # configs change their arguments


def save_random(folder, config, *, seed=0, tokenizer=None):
    torch.manual_seed(seed)
    network = transformers.AutoModelForCausalLM.from_config(config)
    for name, weight in network.named_parameters():
        if weight.dim() == 1 or name.endswith("bias") or not weight.any():  # zeros and ones would hide a mistake
            weight.data += (1.0 if name.endswith("sinks") else 0.1) * torch.randn_like(weight)
    network.save_pretrained(folder)
    if type(network.config) is not type(config):  # the text part of a multimodal model, which is released whole
        config.save_pretrained(folder)
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return str(folder)


def make_family(folder, name, *, seed=0, tokenizer=None, **changes):
    """Saves the model with the byte tokenizer, as `tiny.make_model` does."""
    return save_random(folder, family_config(name, **changes), seed=seed, tokenizer=tokenizer)


def stock_network(path):
    """As Transformers alone loads it, with its plainest attention."""
    return transformers.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager").eval()


def padded(sequences, *, labels=False):
    """One batch for a stock forward."""

    def rows(values, fill):
        return pad_sequence([torch.tensor(row).long() for row in values], batch_first=True, padding_value=fill)

    batch = {"input_ids": rows((s.ids for s in sequences), PAD), "use_cache": False}
    batch["attention_mask"] = rows((np.ones_like(s.ids) for s in sequences), 0)
    return batch | ({"labels": rows((np.where(s.trained, s.ids, -100) for s in sequences), -100)} if labels else {})
