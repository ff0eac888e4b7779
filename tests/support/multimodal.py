"""Tiny checkpoints that also see, with the names and the files of their releases."""

import json
from pathlib import Path

import torch
import transformers

from support import families, tiny
from support.model_folders import edit_weights

Seeing = transformers.AutoModelForImageTextToText
_QWEN_VISION = {"depth": 3, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_VISION |= {"patch_size": 4, "num_position_embeddings": 4}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = tiny.ARCHITECTURES["qwen3"][1] | {"vocab_size": 260, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_SECTIONS = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}


def _parts(name):
    if name == "qwen3_5":
        return families.family_config(name).to_dict(), _QWEN_VISION
    if name == "gemma4":
        vision = {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 4}
        return families.family_config(name), _VISION | vision
    return {
        "qwen3_vl": (_TEXT | _SECTIONS, _QWEN_VISION | {"deepstack_visual_indexes": [0]}),
        "gemma3": (_TEXT, _VISION | {"image_size": 8, "patch_size": 4}),
        "mistral3": (_TEXT | {"model_type": "mistral"}, _VISION | {"image_size": 8, "patch_size": 4, "head_dim": 8}),
    }[name]


MULTIMODAL = ["qwen3_5", "gemma3", "gemma4", "qwen3_vl", "mistral3"]


def make_multimodal(folder, name):
    text, vision = _parts(name)
    torch.manual_seed(0)
    network = Seeing.from_config(transformers.AutoConfig.for_model(name, text_config=text, vision_config=dict(vision)))
    network.save_pretrained(folder)
    tiny.make_tokenizer().save_pretrained(folder)
    Path(folder, "preprocessor_config.json").write_text(json.dumps({"patch_size": 4}))
    if name == "qwen3_5":  # multi-token prediction, which no class of Transformers loads
        edit_weights(folder, lambda tensors: tensors.update({"mtp.fc.weight": torch.randn(32, 64).bfloat16()}))
    return str(folder)
