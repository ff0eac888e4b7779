"""From a Hugging Face folder to a model that is ready to run."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from burnish.config.methods import Lora
from burnish.errors import InputError
from burnish.model.adapters import add_adapter, grown_weights, load_adapter_weights, merge_adapter, read_adapter
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo, loading
from burnish.model.kernels.library import has_kernels
from burnish.model.networks import pretrained_network, random_network, resize_vocabulary, stored_buffers
from burnish.model.partition import layers_of
from burnish.model.patches.elementwise import patch_elementwise_ops
from burnish.model.patches.fused_layers import fuse_layers
from burnish.model.patches.gradient_checkpointing import checkpoint_layers
from burnish.model.patches.probe import find_backend, reason_in_config
from burnish.model.spec import ModelSpec
from burnish.observe.terminal import logger


def load_model(
    info: ModelInfo, hardware: Hardware, longest: int, resume: Path | None = None, *, rests_on_host: bool = False
) -> Model:
    """`longest` is the most tokens that a sequence may have. `resume` is a folder that `save_model` wrote."""
    is_reference = info.spec.is_reference
    model = open_model(info, hardware, resume, torch.float32 if is_reference else None)
    narrow = rounded_by_autocast(model.network) if is_reference else None
    settle_weights(model, narrow=narrow)
    if not info.spec.eager:
        if reason := reason_in_config(model, longest) or find_backend(model, longest):
            logger.info(f"This model takes the eager fallback, which is slower, because {reason}.")
        fuse_layers(model)
    save_activation_memory(model)
    if rests_on_host:
        model.rests_on_host = True
        settle_weights(model, on_host=True, narrow=narrow)
    model.starting_adapter = {weight: value.to(weight.device) for weight, value in model.starting_adapter.items()}
    return model


def open_model(info: ModelInfo, hardware: Hardware, resume: Path | None, dtype: torch.dtype | str | None) -> Model:
    """On the host. "auto" leaves the weights in their files' type, and so mapped from them, where it can."""
    lora = info.spec.lora
    source = _resumed(info, resume, adapts=bool(lora)) if resume else info
    # A checkpoint is in float32, whatever the base model's config says, and so is a merged adapter.
    exact = (resume or info.adapter) and not lora
    dtype = torch.float32 if exact else dtype or _frozen_dtype(info.spec, hardware)
    network, wrapper, changes = assemble(source, dtype)
    model = Model(network.eval(), info, hardware, adapter=wrapper, base_changes=changes)  # eval(): no dropout
    if not lora:
        _set_trainable(network, info.spec)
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
        saved = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=info.spec.trust_remote_code)
    text.vocab_size = saved.get_text_config().vocab_size
    return replace(info, path=str(folder), adapter=None, from_scratch=False, stored_vocabulary=text.vocab_size)


def _frozen_dtype(spec: ModelSpec, hardware: Hardware) -> torch.dtype:
    """Weights that are neither trained nor saved need no float32 copy."""
    return hardware.dtype if spec.lora or not spec.trainable else torch.float32


def rounded_by_autocast(network: Any) -> set[Any]:
    """The weights that a trained model only ever uses in 16 bits: not its embedding, norms or routers."""
    return {
        module.weight
        for layer in layers_of(network)
        for name, module in layer.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and {"gate", "router"}.isdisjoint(name.split("."))
    }


def settle_weights(model: Model, *, on_host: bool = False, narrow: set[Any] | None = None) -> None:
    """Gives each weight its type, and memory of its own on the device. If given, only `narrow` may be in 16 bits."""
    network, device, spec = model.network, model.hardware.device, model.info.spec
    heads = set(network.score.parameters()) if model.info.spec.heads != "language" else set()
    merged = not spec.trainable and model.info.adapter  # rounding the sum would lose much of the adapter
    for weight in network.parameters():
        exact = weight.requires_grad or weight in heads or (merged if narrow is None else weight not in narrow)
        dtype = torch.float32 if exact else _frozen_dtype(spec, model.hardware)
        # A weight that is mapped from its file may be unaligned, which changes how products round.
        mapped = not weight.untyped_storage().resizable()
        weight.data = weight.data.to("cpu" if on_host else device, dtype, copy=mapped)
    for buffer in network.buffers():
        buffer.data = buffer.data.to(device)
    for buffer in stored_buffers(network).values():
        buffer.data = buffer.data.to(torch.float32 if buffer.is_floating_point() else buffer.dtype, copy=True)


def save_activation_memory(model: Model, layers: list[Any] | None = None) -> None:
    """`layers` are those that this rank runs, if not all."""
    spec, kernels = model.info.spec, bool(model.backend) and has_kernels(model.hardware)
    if kernels or (model.backend and spec.trainable and not spec.gradient_checkpointing):
        for part in layers or [model.network]:
            patch_elementwise_ops(part, kernels=kernels)
    if spec.gradient_checkpointing:
        checkpoint_layers(model.network, layers)


def assemble(info: ModelInfo, dtype: torch.dtype | str) -> tuple[Any, Any, dict[str, torch.Tensor]]:
    """The network and, if an adapter is to be trained, PEFT's wrapper and the base's weights to save with it.

    Otherwise a starting adapter is merged in.
    """
    lora, adapter, wrapper, changes = info.spec.lora, info.adapter, None, {}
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
    if not info.spec.trainable and info.spec.heads != "language" and not has_head:
        raise InputError(f"'{adapter.path if adapter else info.path}' has no score head. Train one with method=reward.")
    return network, wrapper, changes


def skeleton_of(info: ModelInfo) -> Any:
    """The network and its adapter, with no weights."""
    with torch.device("meta"), loading(info.path):
        skeleton = random_network(info)
        if info.spec.lora:
            add_adapter(skeleton, info.spec.lora, info.adapter.settings if info.adapter else None)
        else:
            _set_trainable(skeleton, info.spec)
    return skeleton


def _set_trainable(network: Any, spec: ModelSpec) -> None:
    network.requires_grad_(spec.trainable)
    if spec.freeze_backbone and spec.trainable:
        network.base_model.requires_grad_(False)
        if spec.heads == "both" and not network.get_output_embeddings().weight.requires_grad:
            raise InputError("lm_coef would train nothing: the language head is the frozen embedding. Set it to 0.")
