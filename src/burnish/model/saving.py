"""Writes a model as a Hugging Face folder that behaves in plain Transformers as the model did here."""

import copy
from pathlib import Path
from typing import Any

import transformers
from safetensors.torch import load_file, save_file

from burnish.config.fields import as_list
from burnish.model.adapters import BASE_QUANTIZATION
from burnish.model.forward import Model
from burnish.model.hub import split_revision
from burnish.model.info import ModelInfo, quiet
from burnish.model.multimodal import save_untrained
from burnish.model.portable import make_portable, os_errors, write_json


def save_model(model: Model, folder: Path, adapter_weights: dict[str, Any] | None = None) -> None:
    if not model.adapter:
        return save_network(model.network, model.info, folder)
    model.adapter.active_peft_config.revision = split_revision(model.info.path)[1]
    with quiet():
        model.adapter.save_pretrained(folder, save_embedding_layers=False, state_dict=adapter_weights)
    (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    if model.info.spec.is_quantized:
        write_json(folder / BASE_QUANTIZATION, {"quantize": model.info.spec.quantize})
    if model.base_changes:
        file = folder / "adapter_model.safetensors"
        save_file(load_file(file) | model.base_changes, file, {"format": "pt"})
    save_beside_weights(model.network, model.info, folder)


def save_network(network: Any, info: ModelInfo, folder: Path) -> None:
    # Transformers loads generation settings that it then refuses to save. They are the user's, so they are kept.
    settings = getattr(network, "generation_config", None)
    network.generation_config = settings and transformers.GenerationConfig()
    try:
        with quiet():
            network.save_pretrained(folder)
    finally:
        network.generation_config = settings
    save_untrained(network, info.config, folder)
    save_beside_weights(network, info, folder)


def save_beside_weights(network: Any, info: ModelInfo, folder: Path) -> None:
    """The last step of every save: the tokenizer, the stop tokens and the processor's files."""
    with os_errors(folder):
        info.tokenizer.save_pretrained(folder)
    for name, text in info.processor_files.items():
        (folder / name).write_text(text, encoding="utf-8")
    if network.can_generate():
        save_generation_config(network.generation_config, info.eos_ids, folder)
    make_portable(folder)


def save_generation_config(settings: Any, eos_ids: frozenset[int], folder: Path) -> None:
    settings = copy.deepcopy(settings)
    declared = [token for token in as_list(settings.eos_token_id) if token in eos_ids]
    if added := sorted(eos_ids - set(declared)):
        settings.eos_token_id, settings._from_model_config = declared + added, False
    settings.to_json_file(folder / "generation_config.json", use_diff=True)
