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
from burnish.model.cheap_steps import slim_cheap_steps
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.kernels.library import has_kernels
from burnish.model.layers import restate_layers
from burnish.model.networks import pretrained_network, random_network
from burnish.model.probe import choose_path
from burnish.model.recompute import recompute_layers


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
    model = open_model(blueprint, config, hardware, frozen=frozen, resume=resume)
    settle_weights(model, config, frozen=frozen)
    if config.forward == "auto":
        choose_path(model, longest)
        restate_layers(model)
    choose_recomputation(model, config, frozen=frozen)
    if frozen and "idle" in config.parallel.offload:
        model.rests_on_host = True
        settle_weights(model, config, frozen=frozen, on_host=True)
    model.starting_adapter = {weight: value.to(weight.device) for weight, value in model.starting_adapter.items()}
    settle_memory(hardware)
    return model


def open_model(
    blueprint: Blueprint,
    config: Config,
    hardware: Hardware,
    *,
    frozen: bool,
    resume: Path | None,
    as_stored: bool = False,
) -> Model:
    """On the host. `as_stored` leaves the weights in their files' type, and so mapped from them, where it can."""
    lora = None if frozen else config.lora
    if resume and not lora:
        blueprint = replace(blueprint, path=str(resume), adapter=None, from_scratch=False)
    # A checkpoint is in float32, whatever the base model's config says, and so is a merged adapter.
    exact = (resume or blueprint.adapter) and not lora
    dtype = torch.float32 if exact else "auto" if as_stored else _frozen_dtype(config, hardware, frozen=frozen)
    network, wrapper = assemble(blueprint, lora, dtype, needs_head=frozen)
    model = Model(network.eval(), blueprint, hardware, adapter=wrapper)  # eval(): no dropout
    if not lora:
        set_trainable(network, config, frozen=frozen)
        return model
    model.starting_adapter = {weight: weight.data.clone() for weight in model.trainable().values()}
    if resume:
        load_adapter_weights(wrapper, str(resume))
    return model


def _frozen_dtype(config: Config, hardware: Hardware, *, frozen: bool) -> torch.dtype:
    """Weights that are neither trained nor saved need no float32 copy."""
    return hardware.dtype if frozen or config.lora else torch.float32


def settle_weights(model: Model, config: Config, *, frozen: bool, on_host: bool = False) -> None:
    """Gives each weight its type, and memory of its own on the device."""
    network, device = model.network, model.hardware.device
    heads = set(network.score.parameters()) if model.blueprint.heads != "language" else set()
    merged = frozen and model.blueprint.adapter  # rounding the sum would lose much of the adapter
    for weight in network.parameters():
        exact = weight.requires_grad or weight in heads or merged
        dtype = torch.float32 if exact else _frozen_dtype(config, model.hardware, frozen=frozen)
        # A weight that is mapped from its file may be unaligned, which changes how products round.
        mapped = not weight.untyped_storage().resizable()
        weight.data = weight.data.to("cpu" if on_host else device, dtype, copy=mapped)
    for buffer in network.buffers():
        buffer.data = buffer.data.to(device)


def choose_recomputation(model: Model, config: Config, *, frozen: bool, layers: list[Any] | None = None) -> None:
    """`layers` are those that this rank runs, if not all."""
    recomputes, kernels = config.recompute and not frozen, bool(model.backend) and has_kernels(model.hardware)
    if kernels or (model.backend and not frozen and not recomputes):
        for part in layers or [model.network]:
            slim_cheap_steps(part, kernels=kernels)
    if recomputes:
        recompute_layers(model.network, layers)


def settle_memory(hardware: Hardware) -> None:
    if hardware.device.type == "cpu":
        settle_heap()


def assemble(blueprint: Blueprint, lora: Lora | None, dtype: torch.dtype | str, *, needs_head: bool) -> tuple[Any, Any]:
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


def save_model(model: Model, folder: Path, adapter_weights: dict[str, Any] | None = None) -> None:
    if model.adapter:
        with quiet():
            model.adapter.save_pretrained(folder, save_embedding_layers=False, state_dict=adapter_weights)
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
    save_generation_config(network, folder)


def save_generation_config(network: Any, folder: Path) -> None:
    if network.can_generate():
        network.generation_config.to_json_file(folder / "generation_config.json", use_diff=True)
