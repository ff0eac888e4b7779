"""A tiny config for any causal family in Transformers, by shrinking each size that its config class declares."""

import copy
import dataclasses

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from support.tiny import BOS, EOS, PAD, VOCABULARY

KINDS = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_NUMBERS = 10**7  # in weights and buffers, counted before any is made
_LAYERS = 3
_NAMES = {
    32: "hidden_size n_embd d_model dim embed_dim emb_dim embedding_size word_embed_proj_dim lru_width "
    "attention_hidden_size mamba_d_ssm input_embedding_size output_embedding_size "
    "index_n_heads",  # with few heads an indexer's scores tie, and its choice is arbitrary
    48: "intermediate_size n_inner ffn_dim decoder_ffn_dim encoder_ffn_dim ffn_hidden_size d_inner dff d_ff dim_ff "
    "intermediate_size_mlp dense_intermediate_size mlp_intermediate_size prefix_dense_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size mlp_only_intermediate_size "
    "moe_shared_expert_intermediate_size q_lora_rank kv_lora_rank o_lora_rank mamba_d_head mamba_head_dim",
    8: "head_dim d_head kv_channels dim_head global_head_dim swa_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim index_head_dim state_size ssm_state_size mamba_d_state "
    "chunk_size mamba_chunk_size hidden_size_per_layer_input laurel_rank adapter_rank",
    4: "num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads attention_heads "
    "num_key_value_heads swa_num_attention_heads swa_num_key_value_heads linear_num_key_heads linear_num_value_heads "
    "linear_num_heads mamba_n_heads mamba_num_heads rotary_dim num_experts num_local_experts "
    "n_routed_experts moe_num_experts zero_expert_num",
    2: "num_experts_per_tok top_k_experts moe_k moe_topk o_groups",
    1: "n_group topk_group n_groups mamba_n_groups first_k_dense_replace num_dense_layers",
    0: "num_kv_shared_layers num_nextn_predict_layers",
    _LAYERS: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers",
    # Limits that the probe at load does not reach, and the tests' sequences do.
    13: "sliding_window sliding_window_size attention_chunk_size window_size attention_window_size index_topk "
    "floor_scale log_scaling_n_floor",
    512: "max_position_embeddings n_positions max_seq_len context_length",
    VOCABULARY: "vocab_size unpadded_vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
_SIZES = {name: size for size, names in _NAMES.items() for name in names.split()}
_NEEDED = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}  # even if None by default
_IDS = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
# Where the rules above do not give a model that runs.
_INKLING = {"hidden_size": 32, "d_rel": 4, "rel_extent": 16}
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1]},
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 48, "moe_num_experts": 4},
    },
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 8},
    "gemma3n_text": {"intermediate_size": 48},
    "gemma4_text": {"global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "gpt_neo": {"attention_types": [[["global", "local", "global"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    "inkling2_text": _INKLING,
    "inkling2_loop_text": _INKLING
    | {"loop_layer_index_start": 1, "loop_layer_index_end": 2}
    | {"n_layers_per_attn_res_block": 1},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention", "conv"]},
    "mamba2": {"head_dim": 16},
    "mimo_v2_flash": {"head_dim": 24, "num_key_value_heads": 2},
    "qwen4_exp_text": {"indexer_n_heads": 32, "indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 12}
    | {"indexer_compress_ratio": 2, "hc_lowrank": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2, "attention_head_size": 8},
    "roc_bert": {"shape_embed_dim": 8, "pronunciation_embed_dim": 8},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 5, "attn_layer_period": 2, "attn_layer_offset": 1, "attention_hidden_size": 64},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}


def _settings(config):
    """From a config with its defaults."""
    declared = [field.name for field in dataclasses.fields(config)]
    found = {name: value for name, value in _IDS.items() if name in declared}
    for name in declared:
        value = vars(config).get(name)
        if isinstance(value, transformers.PreTrainedConfig):
            found[name] = {"model_type": value.model_type, **_settings(value), **_SPECIAL.get(value.model_type, {})}
        elif name in _SIZES and ((type(value) is int and value) or (value is None and name in _NEEDED)):
            found[name] = _SIZES[name]
        elif name.endswith("layer_types") and isinstance(value, list):  # one of each, in their order
            found[name] = (list(dict.fromkeys(value)) * _LAYERS)[-_LAYERS:]
        elif name == "initializer_range":
            found[name] = 0.1
    return found | ({"is_decoder": True} if "is_decoder" in declared else {})


def small_config(kind):
    """Raises whatever Transformers does if there is none."""
    config_class = transformers.CONFIG_MAPPING[kind]
    settings = _settings(config_class()) | _SPECIAL.get(kind, {})
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config_class(**copy.deepcopy(settings)))
    if (numbers := sum(tensor.numel() for tensor in (*network.parameters(), *network.buffers()))) > MOST_NUMBERS:
        raise ValueError(f"it still has {numbers:,} numbers")
    return config_class(**settings)
