"""From a Hugging Face folder to a model that is ready to run."""

from collections.abc import Iterable
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from burnish.config.methods import Lora
from burnish.errors import InputError
from burnish.model.adapters import add_adapter, grown_weights, load_adapter_weights, merge_adapter, read_adapter
from burnish.model.deferred import Deferred
from burnish.model.experts import expert_matrices
from burnish.model.forward import Model
from burnish.model.freezing import frozen_names, set_trainable
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo, loading
from burnish.model.kernels.library import has_kernels
from burnish.model.networks import pretrained_network, random_network, resize_vocabulary, stored_buffers
from burnish.model.partition import layers_of
from burnish.model.patches.elementwise import patch_elementwise_ops
from burnish.model.patches.fused_layers import fuse_layers
from burnish.model.patches.gradient_checkpointing import checkpoint_adapted_experts, checkpoint_layers
from burnish.model.patches.probe import check_eager_fallback, find_backend, reason_in_config
from burnish.model.quantization import packed_weights, quantizable, quantize, round_to_nf4
from burnish.model.routing import note_undeclared_routers
from burnish.model.spec import ModelSpec
from burnish.observe.terminal import logger


def load_model(
    info: ModelInfo, hardware: Hardware, longest: int, resume: Path | None = None, *, rests_on_host: bool = False
) -> Model:
    """`longest` is the most tokens that a sequence may have. `resume` is a folder that `save_model` wrote."""
    is_reference = info.spec.is_reference
    model, deferred = open_model(info, hardware, resume, torch.float32 if is_reference else None)
    for part in (*layers_of(model.network), model.network):
        deferred.fill(part)
    narrow = rounded_by_autocast(model.network) if is_reference else None
    settle_weights(model, narrow=narrow)
    if not info.spec.eager:
        if reason := reason_in_config(model, longest) or find_backend(model, longest):
            check_eager_fallback(model, longest)
            logger.info(f"This model takes the eager fallback, which is slower, because {reason}.")
        fuse_layers(model)
    save_activation_memory(model)
    if rests_on_host:
        model.rests_on_host = True
        settle_weights(model, on_host=True, narrow=narrow)
    model.starting_adapter = {weight: value.to(weight.device) for weight, value in model.starting_adapter.items()}
    return model


def open_model(
    info: ModelInfo, hardware: Hardware, resume: Path | None, dtype: torch.dtype | str | None, *, in_parts: bool = False
) -> tuple[Model, Deferred]:
    """On the host. "auto" leaves the weights in their files' type, and so mapped from them, where it can.

    If it is to be quantised or taken `in_parts`, the layers' matrices have no values until the caller fills them.
    """
    lora, quantized, deferred = info.spec.lora, info.spec.is_quantized, Deferred()
    source = _resumed(info, resume, adapts=bool(lora)) if resume else info
    # A checkpoint is in float32, whatever the base model's config says, and so is a merged adapter.
    exact = quantized or ((resume or info.adapter) and not lora)
    dtype = torch.float32 if exact else dtype or _frozen_dtype(info.spec, hardware)
    network, wrapper, changes = assemble(source, dtype, deferred if in_parts or quantized else None, hardware)
    model = Model(network.eval(), info, hardware, adapter=wrapper, base_changes=changes)  # eval(): no dropout
    if info.spec.key == "model" and info.spec.trainable:
        note_undeclared_routers(network)
    if not lora:
        set_trainable(network, info.spec)
        return model, deferred
    model.starting_adapter = {weight: weight.data.clone() for weight in model.trainable().values()}
    if resume:
        load_adapter_weights(wrapper, str(resume))
    return model, deferred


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
    return set(expert_matrices(network).values()) | {
        module.weight
        for layer in layers_of(network)
        for name, module in layer.named_modules()
        if type(module) in (torch.nn.Linear, Conv1D) and {"gate", "router"}.isdisjoint(name.split("."))
    }


def settle_weights(
    model: Model, *, on_host: bool = False, narrow: set[Any] | None = None, weights: Iterable[Any] | None = None
) -> None:
    """Gives all or these weights their type, and memory of their own. If given, only `narrow` may be in 16 bits."""
    network, device, spec = model.network, model.hardware.device, model.info.spec
    heads = set(network.score.parameters()) if model.info.spec.heads != "language" else set()
    merged = not spec.trainable and model.info.adapter  # rounding the sum would lose much of the adapter
    packed = packed_weights(network)
    if packed and merged:  # the adapter stays beside a quantised base
        merged, heads = False, heads | {weight for name, weight in network.named_parameters() if ".lora_" in name}
    for weight in network.parameters() if weights is None else weights:
        exact = weight.requires_grad or weight in heads or (merged if narrow is None else weight not in narrow)
        dtype = weight.dtype if weight in packed else torch.float32 if exact else _frozen_dtype(spec, model.hardware)
        # A weight that is mapped from its file may be unaligned, which changes how products round.
        mapped = not weight.untyped_storage().resizable()
        weight.data = weight.data.to("cpu" if on_host else device, dtype, copy=mapped)
    if weights is None:
        settle_buffers(network, device)


def settle_buffers(network: Any, device: torch.device) -> None:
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
    else:
        for part in layers or [model.network]:
            checkpoint_adapted_experts(part)


def assemble(
    info: ModelInfo, dtype: torch.dtype | str, deferred: Deferred | None = None, hardware: Hardware | None = None
) -> tuple[Any, Any, dict[str, torch.Tensor]]:
    """The network and, if an adapter is to be trained, PEFT's wrapper and the base's weights to save with it.

    Otherwise a starting adapter is merged in, unless the base is quantised, for which the `hardware` is needed.
    """
    lora, adapter, wrapper, changes = info.spec.lora, info.adapter, None, {}
    adapted = adapter.vocabulary(info.stored_vocabulary) if adapter else None
    network, has_head = _base_network(info, dtype, adapted, deferred)
    linears, when_loaded = quantizable(network), (deferred or Deferred()).then
    stays_apart = info.spec.is_quantized and adapted in (None, info.vocabulary) and not info.new_tokens
    for layer in linears if adapter and adapter.base_quantization and not (lora or stays_apart) else ():
        when_loaded(layer.weight, partial(round_to_nf4, layer))
    if lora or adapter:
        new_tokens = info.new_tokens if lora else range(0)
        with loading(adapter.path if adapter else info.path):
            start, frozen = adapter.settings if adapter else None, _without_adapter(network, info.spec)
            wrapper = add_adapter(network, lora or Lora(), start, new_tokens, frozen)
            if adapter:
                changes = load_adapter_weights(wrapper, adapter.path, adds_tokens=bool(new_tokens))
                has_head |= any(".score." in name for name in adapter.shapes)
        if not lora and stays_apart:
            wrapper, changes = None, {}
        elif not lora:
            network, wrapper, changes = merge_adapter(wrapper, when_loaded if deferred else None), None, {}
            resize_vocabulary(network, info.vocabulary)
        elif new_tokens.stop > info.stored_vocabulary and new_tokens:
            changes |= grown_weights(wrapper)
    if not info.spec.trainable and info.spec.heads != "language" and not has_head:
        raise InputError(f"'{adapter.path if adapter else info.path}' has no score head. Train one with method=reward.")
    if info.spec.is_quantized and hardware:
        if any(weight.dim() == 3 and "expert" in name for name, weight in network.named_parameters()):
            logger.info(f"The stacked experts of {info.spec.key} are no linear layers, so they are not quantised.")
        for layer in linears:
            when_loaded(layer.weight, partial(quantize, layer, hardware.dtype, hardware.device))
    return network, wrapper, changes


def _base_network(
    info: ModelInfo, dtype: torch.dtype | str, vocabulary: int | None, deferred: Deferred | None
) -> tuple[Any, bool]:
    if info.from_scratch:
        return deferred.drawing(partial(random_network, info)) if deferred else random_network(info), False
    start = info.adapter.settings if info.adapter else {}
    with deferred.reading() if deferred else nullcontext():
        network, has_head = pretrained_network(info, dtype, vocabulary)
    # PEFT copies the modules that it trains whole, and some of its ways to start an adapter change the base.
    changes_base = start.get("init_lora_weights", True) not in (True, False, "gaussian")
    for name, module in network.named_modules():
        if deferred and (changes_base or name.endswith(tuple(start.get("modules_to_save") or ()))):
            deferred.fill(module)
    return network, has_head


def _without_adapter(network: Any, spec: ModelSpec) -> set[str]:
    frozen = frozen_names(network, spec.freeze) if spec.lora else set()
    inner = {weight for layer in layers_of(network) for weight in layer.parameters() if weight.dim() > 1}
    if frozen and inner <= set(map(network.get_parameter, frozen)):
        raise InputError("freeze: the patterns leave lora no layer to adapt. Remove one.")
    return frozen


def skeleton_of(info: ModelInfo, dtype: torch.dtype = torch.float32) -> Any:
    """The network and its adapter, with no weights. A quantised layer's bytes count as weights of this `dtype`."""
    with torch.device("meta"), loading(info.path):
        skeleton = random_network(info)
        linears = quantizable(skeleton) if info.spec.is_quantized else []
        if info.spec.lora:
            start = info.adapter.settings if info.adapter else None
            add_adapter(skeleton, info.spec.lora, start, frozen=_without_adapter(skeleton, info.spec))
        else:
            set_trainable(skeleton, info.spec)
        for layer in linears:
            quantize(layer, dtype, torch.device("meta"))
    return skeleton
