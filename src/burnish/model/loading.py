"""Weights in and out of Hugging Face folders."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers

from burnish.config.methods import Lora
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.adapters import add_adapter, load_adapter_weights
from burnish.model.allocator import settle_heap
from burnish.model.blueprint import Blueprint, loading, quiet
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.networks import pretrained_network, random_network
from burnish.model.probe import choose_path
from burnish.model.recompute import recompute_cheap_steps, recompute_layers


def load_model(
    blueprint: Blueprint,
    config: Config,
    hardware: Hardware,
    longest: int,
    *,
    frozen: bool = False,
    resume: Path | None = None,
) -> Model:
    """`longest` is the most tokens that a sequence may have. `resume` is a folder that `save_model` wrote."""
    lora = None if frozen else config.lora
    if resume and not lora:
        blueprint = replace(blueprint, path=str(resume), adapter=None, from_scratch=False)
    # Weights that are neither trained nor merged need no float32 copy.
    dtype = hardware.dtype if lora or (frozen and not blueprint.adapter) else torch.float32
    network, wrapper = assemble(blueprint, lora, dtype, needs_head=frozen)
    if not lora:
        set_trainable(network, config, frozen=frozen)
    for weight in network.parameters():
        # A weight that is mapped from its file may be unaligned, which changes how products round.
        mapped = not weight.untyped_storage().resizable()
        weight.data = weight.data.to(hardware.device, torch.float32 if weight.requires_grad else None, copy=mapped)
    if blueprint.heads != "language":
        network.score.float()
    model = Model(network.to(hardware.device).eval(), blueprint, hardware, adapter=wrapper)  # eval(): no dropout
    if lora:
        model.starting_adapter = {weight: weight.data.clone() for weight in model.trainable().values()}
        if resume:
            load_adapter_weights(wrapper, str(resume))
    if config.forward == "auto":
        choose_path(model, longest)
    if config.recompute and not frozen:
        recompute_layers(network)
    elif model.backend and not frozen:
        recompute_cheap_steps(network)
    if hardware.device.type == "cpu":
        settle_heap()
    return model


def assemble(blueprint: Blueprint, lora: Lora | None, dtype: torch.dtype, *, needs_head: bool) -> tuple[Any, Any]:
    """The network, and PEFT's wrapper if `lora` is to be trained. Otherwise a starting adapter is merged in."""
    network, has_head = (
        (random_network(blueprint), False) if blueprint.from_scratch else pretrained_network(blueprint, dtype)
    )
    wrapper, adapter = None, blueprint.adapter
    if lora or adapter:
        with loading(adapter.path if adapter else blueprint.path):
            wrapper = add_adapter(network, lora or Lora(), adapter.settings if adapter else None)
            has_head |= bool(adapter and load_adapter_weights(wrapper, adapter.path))
        if not lora:
            network, wrapper = wrapper.merge_and_unload(), None
    if needs_head and blueprint.heads != "language" and not has_head:
        raise InputError(
            f"'{adapter.path if adapter else blueprint.path}' has no score head. Train one with method=reward."
        )
    return network, wrapper


def set_trainable(network: Any, config: Config, *, frozen: bool = False) -> None:
    network.requires_grad_(not frozen)
    if config.reward_model.freeze_backbone:
        network.base_model.requires_grad_(False)
        if config.lm_coef and not frozen and not network.get_output_embeddings().weight.requires_grad:
            raise InputError("lm_coef would train nothing: the language head is the frozen embedding. Set it to 0.")


def save_model(model: Model, folder: Path) -> None:
    if model.adapter:
        with quiet():
            model.adapter.save_pretrained(folder, save_embedding_layers=False)
        (folder / "README.md").unlink(missing_ok=True)  # PEFT's blank model card
    else:
        save_network(model.network, folder)
    model.blueprint.tokenizer.save_pretrained(folder)


def save_network(network: Any, folder: Path) -> None:
    # Transformers loads generation settings that it then refuses to save. They are the user's, so they are kept.
    settings = network.generation_config if network.can_generate() else None
    try:
        if settings:
            network.generation_config = transformers.GenerationConfig()
        with quiet():
            network.save_pretrained(folder)
    finally:
        if settings:
            network.generation_config = settings
    if settings:
        settings.to_json_file(folder / "generation_config.json", use_diff=True)
