"""Unusual models, and edits to a model's files."""

import json
from pathlib import Path
from unittest.mock import patch

import torch
import transformers
from safetensors.torch import load_file, save_file

from support import tiny

Causal = transformers.AutoModelForCausalLM
IDS = torch.tensor([[1, 11, 50, 12, 259]])


def with_new_tokens(*tokens):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(list(tokens or ("<a>", "<b>")))
    return tokenizer


def edit_weights(folder, change, name="model.safetensors"):
    tensors = {key: value.clone() for key, value in load_file(Path(folder, name)).items()}
    change(tensors)
    save_file(tensors, Path(folder, name), {"format": "pt"})


def edit_json(file, **changes):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | changes))


def with_router_bias(folder):
    """GLM's experts are chosen with a bias, which is a stored buffer, and which vLLM holds in float32."""
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "first_k_dense_replace": 0}
    with patch.dict(tiny.ARCHITECTURES, glm=("glm4_moe", tiny.ARCHITECTURES["llama"][1] | experts)):
        tiny.make_model(folder, "glm", hidden_size=128, head_dim=64)
    biases = [name for name in tiny.weights(Path(folder)) if name.endswith("e_score_correction_bias")]
    assert biases
    edit_weights(folder, lambda tensors: tensors.update({name: torch.randn(4) for name in biases}))
    return str(folder)


def gemma_3(folder):
    """With its vision tower, and a processor whose own template would hide the trained one."""
    tokens = {"boi_token": "<boi>", "eoi_token": "<eoi>", "image_token": "<image>"}
    with_new_tokens(*tokens.values()).save_pretrained(folder)
    edit_json(Path(folder, "tokenizer_config.json"), extra_special_tokens=tokens)
    text = tiny.ARCHITECTURES["qwen3"][1] | {"vocab_size": 263, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=text,
        vision_config=vision | {"image_size": 8, "patch_size": 4},
        mm_tokens_per_image=4,
        image_token_index=262,
    )
    Causal.from_config(config).save_pretrained(folder)
    stored = tiny.weights(Path(folder))  # the releases have Transformers 4's names
    renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): value for name, value in stored.items()}
    edit_weights(folder, lambda tensors: tensors.clear() or tensors.update({k: v.clone() for k, v in renamed.items()}))
    images = {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 8, "width": 8}}
    Path(folder, "preprocessor_config.json").write_text(json.dumps(images))
    processor = {"processor_class": "Gemma3Processor", "image_seq_length": 4, "chat_template": "old"}
    Path(folder, "processor_config.json").write_text(json.dumps(processor))
    return folder
