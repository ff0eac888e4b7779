"""CPM-9G's model JSON, `.pt` weights and LoRA deltas, as a Llama and a PEFT adapter."""

import json
import re
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from burnish.compat.bmtrain_keys import LAYERS
from burnish.compat.cache import converted
from burnish.compat.cpm_vocabulary import read_vocabulary
from burnish.compat.tensors import read_tensors
from burnish.config.files import read_config_file
from burnish.errors import InputError, suggest
from burnish.model.info import loading
from burnish.model.score_card import ScoreCard

_SIZES = {
    **{"vocab_size": ("vocab_size", 32000), "num_layers": ("num_hidden_layers", 32), "dim_head": ("head_dim", 128)},
    **{"dim_model": ("hidden_size", 4096), "dim_ff": ("intermediate_size", 11008), "base": ("rope_theta", 10000)},
    **{"num_heads": ("num_attention_heads", 32), "num_kv_heads": ("num_key_value_heads", 32)},
    **{"eps": ("rms_norm_eps", 1e-5), "activate_fn": ("hidden_act", "silu")},
}
_OTHERS = ("half", "bf16", "scale", "dropout_p", "mask_modules")
_EXECUTION = ("use_flash_attn", "flash_attn_mask_shape", "flash_impl", "tp", "disabled_checkpoint")
_NAMES = {
    **{"input_embedding": "model.embed_tokens", "encoder.output_layernorm": "model.norm", "lm_head": "lm_head"},
    **{"layernorm_before_attention": "input_layernorm", "layernorm_before_ffn": "post_attention_layernorm"},
    **{old: f"{'mlp' if old.startswith('w_') else 'self_attn'}.{new}" for old, new in LAYERS.items()},
}
_POSITIONS = 2**17  # the JSON states no limit


def adopt_cpm_model(spec: dict[str, str]) -> str:
    if not spec.keys() >= {"config", "vocab"}:
        raise InputError("A CPM-9G model needs its model JSON and its vocabulary.")
    files: dict[str, Path] = {name: Path(spec[name]) for name in ("config", "vocab", "weights") if name in spec}
    base = converted(str(files.get("weights", files["config"])), files.values(), None, partial(_write_model, files))
    # A whole checkpoint may have an adapter's tensors among its own.
    delta = Path(spec["delta"]) if "delta" in spec else files["weights"] if (base / "has-delta").exists() else None
    if delta is None:
        return str(base)
    alpha = float(spec.get("alpha", 8))
    return str(converted(str(delta), [delta], (base.name, alpha), partial(_write_adapter, delta, base, alpha)))


def _write_model(files: dict[str, Path], folder: Path) -> None:
    settings, tokenizer = read_config_file(files["config"]), read_vocabulary(files["vocab"])
    known = [*_SIZES, *_OTHERS, *_EXECUTION]
    if unknown := [name for name in settings if name not in known]:
        raise InputError(f"{files['config']}: unknown key '{unknown[0]}'. {suggest(unknown[0], known)}")
    sizes = {ours: settings.get(theirs, default) for theirs, (ours, default) in _SIZES.items()}
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": None}
    fixed = {"max_position_embeddings": _POSITIONS, "tie_word_embeddings": False}
    with loading(str(files["config"])), torch.device("meta"):
        config = transformers.LlamaConfig(**sizes, **tokens, **fixed)
        shapes = {name: weight.shape for name, weight in transformers.LlamaForCausalLM(config).named_parameters()}
    config.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    dropped = tuple(
        f"model.layers.{layer}.{part}"
        for layer, masks in enumerate(settings.get("mask_modules") or ())
        for mask, parts in zip(masks, (("self_attn", "input_layernorm"), ("mlp", "post_attention")), strict=False)
        for part in (parts if mask else ())
    )
    if "weights" not in files:
        if dropped:
            raise InputError(f"{files['config']}: mask_modules needs trained weights. Remove it, or give --load.")
        return
    found = read_tensors(files["weights"])
    base = {name: value for name, value in found.items() if ".lora." not in name}
    if len(base) < len(found):
        (folder / "has-delta").touch()
    tensors = _llama_tensors(base, settings.get("scale", True))
    # A block of zeros adds nothing and gets no gradient, as if it were not there.
    tensors |= {name: torch.zeros(shape) for name, shape in shapes.items() if name.startswith(dropped)}
    if "score.weight" in tensors:
        ScoreCard(chat_template="none").write(folder)
        shapes = {name: shape for name, shape in shapes.items() if name in tensors or name != "lm_head.weight"}
        shapes["score.weight"] = (1, config.hidden_size)
    if bad := [name for name, shape in shapes.items() if name not in tensors or tensors[name].shape != shape]:
        raise InputError(
            f"{files['weights']} does not fit {files['config']}: {bad[0]} is missing or has another shape."
        )
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def _llama_tensors(found: dict[str, Tensor], scale: bool) -> dict[str, Tensor]:
    """With `scale`, CPM-9G divides each product by the root of its width. Here the weights are divided instead."""
    tensors = {}
    for name, value in found.items():
        module, _, kind = name.rpartition(".")
        is_head = _llama_name(module) is None and kind == "weight" and value.dim() == 2 and len(value) == 1
        if (ours := "score" if is_head else _llama_name(module)) and kind == "weight":
            scaled = value.float() / value.shape[1] ** 0.5 if scale and value.dim() == 2 else value
            tensors[f"{ours}.weight"] = scaled.contiguous().clone()
        elif kind != "inv_freq":
            raise InputError(f"The checkpoint has a tensor that CPM-9G's network does not: {name}.")
    return tensors


def _llama_name(module: str) -> str | None:
    if match := re.fullmatch(r"encoder\.layers\.(\d+)\..*?(\w+)", module):
        return f"model.layers.{match[1]}.{_NAMES[match[2]]}" if match[2] in _NAMES else None
    return _NAMES.get(module)


def _write_adapter(file: Path, base: Path, alpha: float, folder: Path) -> None:
    tensors: dict[str, Any] = {}
    for name, value in read_tensors(file).items():
        module, _, half = name.partition(".lora.")
        if half in ("lora_A", "lora_B") and _llama_name(module):
            tensors[f"base_model.model.{_llama_name(module)}.{half}.weight"] = value.float().contiguous()
    if not (ranks := {len(value) for name, value in tensors.items() if "lora_A" in name}):
        raise InputError(f"{file} has no LoRA tensors, such as MODULE.lora.lora_A.")
    settings = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": str(base), "r": max(ranks)}
    settings |= {"lora_alpha": alpha, "target_modules": sorted({name.split(".")[-3] for name in tensors})}
    (folder / "adapter_config.json").write_text(json.dumps(settings))
    save_file(tensors, folder / "adapter_model.safetensors")
