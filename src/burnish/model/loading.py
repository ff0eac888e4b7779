"""Weights in and out of Hugging Face folders."""

from pathlib import Path
from typing import Any

import torch
import transformers

from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.allocator import settle_heap
from burnish.model.blueprint import Blueprint, loading
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.probe import choose_path
from burnish.model.recompute import recompute_cheap_steps, recompute_layers


def load_model(
    blueprint: Blueprint, config: Config, hardware: Hardware, longest: int, *, frozen: bool = False
) -> Model:
    """`longest` is the most tokens that a sequence may have."""
    network = load_network(blueprint, hardware.dtype if frozen else torch.float32)
    for weight in network.parameters():
        # A weight that is mapped from its file may be unaligned, which changes how products round.
        weight.data = weight.data.to(hardware.device, copy=not weight.untyped_storage().resizable())
    network.to(hardware.device).eval().requires_grad_(not frozen)  # eval(): a model's own dropout stays off
    model = Model(network, blueprint, hardware)
    if config.forward == "auto":
        choose_path(model, longest)
    if config.recompute and not frozen:
        recompute_layers(network)
    elif model.backend and not frozen:
        recompute_cheap_steps(network)
    if hardware.device.type == "cpu":
        settle_heap()
    return model


def load_network(blueprint: Blueprint, dtype: torch.dtype) -> Any:
    if getattr(blueprint.config, "quantization_config", None):
        raise InputError(f"The model '{blueprint.path}' is quantised. Use its unquantised release.")
    # Transformers' default attention drops or refuses a soft cap.
    options = {"attn_implementation": "eager"} if getattr(blueprint.text_config, "attn_logit_softcapping", 0) else {}
    with loading(blueprint.path):
        network, report = transformers.AutoModelForCausalLM.from_pretrained(
            blueprint.path,
            dtype=dtype,
            trust_remote_code=blueprint.trust_remote_code,
            output_loading_info=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"The model '{blueprint.path}' lacks weights, such as {missing[0]}. Is it a language model?")
    return network


def save_model(model: Model, folder: Path) -> None:
    network = model.network
    # Transformers loads generation settings that it then refuses to save. They are the user's, so they are kept.
    settings, network.generation_config = network.generation_config, transformers.GenerationConfig()
    bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        network.save_pretrained(folder)
    finally:
        network.generation_config = settings
        if bars:
            transformers.logging.enable_progress_bar()
    settings.to_json_file(folder / "generation_config.json", use_diff=True)
    model.blueprint.tokenizer.save_pretrained(folder)
