"""From a Hugging Face folder to a model that is ready to run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from burnish.config.methods import Lora
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model.adapters import add_adapter, grown_weights, load_adapter_weights, merge_adapter, read_adapter
from burnish.model.allocator import settle_heap
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo, loading
from burnish.model.kernels.library import has_kernels
from burnish.model.networks import pretrained_network, random_network, resize_vocabulary, stored_buffers
from burnish.model.partition import layers_of
from burnish.model.patches.elementwise import patch_elementwise_ops
from burnish.model.patches.fused_layers import fuse_layers
from burnish.model.patches.gradient_checkpointing import checkpoint_layers
from burnish.model.patches.probe import choose_path


def load_model(
    info: ModelInfo,
    config: Config,
    hardware: Hardware,
    longest: int,
    *,
    frozen: bool = False,
    reference: bool = False,
    resume: Path | None = None,
) -> Model:
    """`longest` is the most tokens that a sequence may have. `resume` is a folder that `save_model` wrote.

    A `reference` is a frozen model that computes just what a trained one does before its first step.
    """
    model = open_model(info, config, hardware, frozen=frozen, resume=resume, dtype=torch.float32 if reference else None)
    narrow = rounded_by_autocast(model.network) if reference else None
    settle_weights(model, config, frozen=frozen, narrow=narrow)
    if config.forward == "auto":
        choose_path(model, longest)
        fuse_layers(model)
    choose_recomputation(model, config, frozen=frozen)
    if frozen and "idle" in config.parallel.offload:
        model.rests_on_host = True
        settle_weights(model, config, frozen=frozen, on_host=True, narrow=narrow)
    model.starting_adapter = {weight: value.to(weight.device) for weight, value in model.starting_adapter.items()}
    settle_memory(hardware)
    return model


def open_model(
    info: ModelInfo,
    config: Config,
    hardware: Hardware,
    *,
    frozen: bool,
    resume: Path | None,
    dtype: torch.dtype | str | None = None,
) -> Model:
    """On the host. "auto" leaves the weights in their files' type, and so mapped from them, where it can."""
    lora = None if frozen else config.lora
    source = _resumed(info, resume, adapts=bool(lora)) if resume else info
    # A checkpoint is in float32, whatever the base model's config says, and so is a merged adapter.
    exact = (resume or info.adapter) and not lora
    dtype = torch.float32 if exact else dtype or _frozen_dtype(config, hardware, frozen=frozen)
    network, wrapper, changes = assemble(source, lora, dtype, needs_head=frozen)
    model = Model(network.eval(), info, hardware, adapter=wrapper, base_changes=changes)  # eval(): no dropout
    if not lora:
        set_trainable(network, config, frozen=frozen)
        return model
    model.starting_adapter = {weight: weight.data.clone() for weight in model.trainable().values()}
    if resume:
        load_adapter_weights(wrapper, str(resume))
    return model


def _resumed(info: ModelInfo, folder: Path, *, adapts: bool) -> ModelInfo:
    """What to assemble. `info` takes the checkpoint's vocabulary, which format 1 did not grow."""
    text = info.text_config
    with loading(str(folder)):
        if adapts:
            size = read_adapter(str(folder), str(folder / "adapter_config.json")).vocabulary(info.stored_vocabulary)
            text.vocab_size = size or info.stored_vocabulary
            return info if size and size >= info.new_tokens.stop else replace(info, new_tokens=range(0))
        saved = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=info.trust_remote_code)
    text.vocab_size = saved.get_text_config().vocab_size
    return replace(info, path=str(folder), adapter=None, from_scratch=False, stored_vocabulary=text.vocab_size)


def _frozen_dtype(config: Config, hardware: Hardware, *, frozen: bool) -> torch.dtype:
    """Weights that are neither trained nor saved need no float32 copy."""
    return hardware.dtype if frozen or config.lora else torch.float32


def rounded_by_autocast(network: Any) -> set[Any]:
    """The weights that a trained model only ever uses in 16 bits: not its embedding, norms or routers."""
    return {
        module.weight
        for layer in layers_of(network)
        for name, module in layer.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and {"gate", "router"}.isdisjoint(name.split("."))
    }


def settle_weights(
    model: Model, config: Config, *, frozen: bool, on_host: bool = False, narrow: set[Any] | None = None
) -> None:
    """Gives each weight its type, and memory of its own on the device. If given, only `narrow` may be in 16 bits."""
    network, device = model.network, model.hardware.device
    heads = set(network.score.parameters()) if model.info.heads != "language" else set()
    merged = frozen and model.info.adapter  # rounding the sum would lose much of the adapter
    for weight in network.parameters():
        exact = weight.requires_grad or weight in heads or (merged if narrow is None else weight not in narrow)
        dtype = torch.float32 if exact else _frozen_dtype(config, model.hardware, frozen=frozen)
        # A weight that is mapped from its file may be unaligned, which changes how products round.
        mapped = not weight.untyped_storage().resizable()
        weight.data = weight.data.to("cpu" if on_host else device, dtype, copy=mapped)
    for buffer in network.buffers():
        buffer.data = buffer.data.to(device)
    for buffer in stored_buffers(network).values():
        buffer.data = buffer.data.to(torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True)


def choose_recomputation(model: Model, config: Config, *, frozen: bool, layers: list[Any] | None = None) -> None:
    """`layers` are those that this rank runs, if not all."""
    recomputes, kernels = config.recompute and not frozen, bool(model.backend) and has_kernels(model.hardware)
    if kernels or (model.backend and not frozen and not recomputes):
        for part in layers or [model.network]:
            patch_elementwise_ops(part, kernels=kernels)
    if recomputes:
        checkpoint_layers(model.network, layers)


def settle_memory(hardware: Hardware) -> None:
    if hardware.device.type == "cpu":
        settle_heap()


def assemble(
    info: ModelInfo, lora: Lora | None, dtype: torch.dtype | str, *, needs_head: bool
) -> tuple[Any, Any, dict[str, torch.Tensor]]:
    """The network and, if `lora` is to be trained, PEFT's wrapper and the base's weights to save with it.

    Without `lora`, a starting adapter is merged in.
    """
    adapter, wrapper, changes = info.adapter, None, {}
    adapted = adapter.vocabulary(info.stored_vocabulary) if adapter else None
    if info.from_scratch:
        network, has_head = random_network(info), False
    else:
        network, has_head = pretrained_network(info, dtype, adapted)
    if lora or adapter:
        new_tokens = info.new_tokens if lora else range(0)
        with loading(adapter.path if adapter else info.path):
            wrapper = add_adapter(network, lora or Lora(), adapter.settings if adapter else None, new_tokens)
            if adapter:
                changes = load_adapter_weights(wrapper, adapter.path, adds_tokens=bool(new_tokens))
                has_head |= any(".score." in name for name in adapter.shapes)
        if not lora:
            network, wrapper, changes = merge_adapter(wrapper), None, {}
            resize_vocabulary(network, info.vocabulary)
        elif new_tokens.stop > info.stored_vocabulary and new_tokens:
            changes |= grown_weights(wrapper)
    if needs_head and info.heads != "language" and not has_head:
        raise InputError(f"'{adapter.path if adapter else info.path}' has no score head. Train one with method=reward.")
    return network, wrapper, changes


def set_trainable(network: Any, config: Config, *, frozen: bool = False) -> None:
    network.requires_grad_(not frozen)
    if config.reward_model.freeze_backbone:
        network.base_model.requires_grad_(False)
        if config.lm_coef and not frozen and not network.get_output_embeddings().weight.requires_grad:
            raise InputError("lm_coef would train nothing: the language head is the frozen embedding. Set it to 0.")
