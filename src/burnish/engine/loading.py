"""Loads this rank's part of a model. No rank ever holds the whole."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from burnish.config.layout import Parallel
from burnish.errors import InputError
from burnish.model import loading
from burnish.model.adapters import is_tied
from burnish.model.deferred import Deferred
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.multimodal import towers_of
from burnish.model.partition import check_layout, layers_of, refuse_eager_fallback, split_dims
from burnish.model.patches.fused_layers import install_fused_layers
from burnish.model.patches.probe import install
from burnish.model.token_rows import is_linear, unwrapped
from burnish.observe.terminal import logger
from burnish.parallel.mesh import current_mesh
from burnish.parallel.model import MeshModel
from burnish.parallel.pipeline import Stage
from burnish.parallel.placements import Placement
from burnish.parallel.twin import Findings


def load_model(
    info: ModelInfo, hardware: Hardware, longest: int, layout: Parallel, resume: Path | None = None
) -> Model:
    """Under a parallel layout. A frozen model that cannot take it is whole on every rank."""
    mesh, spec = current_mesh(), info.spec
    is_auxiliary = not spec.trainable and not spec.is_reference
    if is_auxiliary and layout.shard != "full":  # it has no gradients or optimizer to shard
        layout = layout.updated({"shard": "none"})
    rests_on_host = not spec.trainable and "idle" in layout.offload
    if not (mesh.running and layout.divides_weights):
        model = loading.load_model(info, hardware, longest, resume, rests_on_host=rests_on_host)
        return MeshModel(**vars(model), mesh=mesh) if mesh.running else model
    try:
        check_layout(loading.skeleton_of(info), info.path, layout)
        findings = Findings.of(info, hardware, longest, layout, mesh)
    except InputError as error:
        if not is_auxiliary:
            raise
        logger.info(f"Every rank holds all of {info.path}, as it cannot take the layout ({str(error).split('. ')[0]}).")
        return loading.load_model(info, hardware, longest, rests_on_host=rests_on_host)
    opened, deferred = loading.open_model(info, hardware, resume, "auto", in_parts=True)
    model = MeshModel(**vars(opened), mesh=mesh)
    _choose_path(model, layout, findings)
    _load_part(model, deferred, layout, Stage(model.network, mesh.pipeline, findings.before))
    return model


def _choose_path(model: MeshModel, layout: Parallel, findings: Findings) -> None:
    """As the twin did, unless the adapter, which the twin lacks, stands in the way."""
    info, network, reason = model.info, model.network, findings.eager_because
    if info.spec.heads != "score" and not is_linear(network.get_output_embeddings()):
        reason = "an adapter is on its output layer"
    if layout.ranks > layout.data:
        refuse_eager_fallback(info.path, reason)
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    if layout.tensor > 1 and is_tied(network) and sum(end is unwrapped(end) for end in ends) == 1:
        raise InputError(
            "parallel.tensor: the adapter changes only one use of the model's tied embedding. Use shard instead."
        )
    for name, buffer in network.named_buffers():
        if name in findings.buffers and findings.buffers[name].shape == buffer.shape:
            buffer.data = findings.buffers[name]
    if findings.backend and not reason:
        install(model, findings.backend, findings.mixers)
        if findings.fused:
            install_fused_layers(model, findings.fused)
    elif not info.spec.eager:
        logger.info(f"This model takes the eager fallback, which is slower, because {reason}.")


def _load_part(model: MeshModel, deferred: Deferred, layout: Parallel, stage: Stage) -> None:
    """A layer at a time, so that a rank never holds more than its part and one whole layer."""
    network, mesh, spec = model.network, model.mesh, model.info.spec
    starts = {name: model.starting_adapter[w] for name, w in model.trainable().items() if model.starting_adapter}
    offload = "parameters" in layout.offload or (not spec.trainable and "idle" in layout.offload)
    sharded = layout.shard == "full" or (layout.shard == "gradients" and spec.trainable)
    narrow = _rounded_in_training(model, layout) if spec.is_reference else None
    dims = split_dims(network) if layout.tensor > 1 else {}
    embedding = unwrapped(network.get_input_embeddings()).weight
    for weight, holders in stage.holders.items():
        if mesh.pipeline.rank not in holders:
            deferred.forget(weight)
            weight.data = weight.new_empty(0)
            if weight is embedding:  # hidden states pass between stages in its type, so all must agree on it
                loading.settle_weights(model, on_host=True, narrow=narrow, weights=[weight])
            weight.requires_grad_(False)

    def take(module: Any) -> list[Any]:
        deferred.fill(module)
        own, taken = set(module.parameters()), []
        for name, weight in network.named_parameters():
            holders = stage.holders.get(weight, {mesh.pipeline.rank})  # a quantised weight is new
            if weight in own and name not in model.places and mesh.pipeline.rank in holders:
                model.places[name] = Placement(weight.shape, dims.get(weight), stages=tuple(sorted(holders)))
                weight.data = model.places[name].cut(weight.data, mesh).clone(memory_format=torch.contiguous_format)
                taken.append(weight)
        # FSDP moves each layer to the device as it shards it.
        loading.settle_weights(model, on_host=sharded or offload, narrow=narrow, weights=taken)
        return taken

    loading.settle_buffers(network, model.hardware.device)
    if sharded:
        from burnish.parallel.sharding import Sharding, check_separate_experts

        if spec.trainable:
            check_separate_experts(network)
        model.sharding = Sharding(network, mesh, model.hardware, full=layout.shard == "full", offload=offload)
    for part in (*stage.layers, *towers_of(network)):
        taken = take(part)
        if part in stage.layers:
            loading.save_activation_memory(model, [part])
        if sharded and taken:
            model.sharding.add(part, is_layer=part in stage.layers)
            for weight in taken:  # FSDP has made new parameters, and these are still listed above
                weight.data = weight.new_empty(0)
    take(network)
    if sharded:
        model.sharding.finish(has_unused_weights=model.backend is None)

    partial = _split_tensors(model, stage, layout.sequence) if layout.tensor > 1 else set()
    for name, weight in network.named_parameters():
        if held := model.places.get(name):
            model.places[name] = replace(held, partial=weight in partial and held.tensor_dim is None, sharded=sharded)
    model.stage, model.rests_on_host = stage if layout.pipeline > 1 else None, offload and not sharded
    trained = model.trainable().items() if starts else ()
    model.starting_adapter = {w: model.places[name].cut(starts[name], mesh).clone() for name, w in trained}


def _rounded_in_training(model: Model, layout: Parallel) -> set[Any]:
    if layout.shard not in ("gradients", "full"):
        return loading.rounded_by_autocast(model.network)
    from burnish.parallel.sharding import travels_narrow

    layers = layers_of(model.network) if travels_narrow(model.network, model.hardware) else []
    return {weight for layer in layers for weight in layer.parameters()}


def _split_tensors(model: MeshModel, stage: Stage, sequence: bool) -> set[Any]:
    from burnish.parallel.tensor import Splitter

    mesh, embedding = model.mesh, model.network.get_input_embeddings()
    splitter = Splitter(mesh.tensor, mesh.device_mesh(model.hardware.device.type, "tensor"), sequence)
    if mesh.pipeline.rank == 0 and isinstance(embedding, torch.nn.Embedding):
        splitter.split_embedding(embedding, model.info.vocabulary)
    model.token_multiple = mesh.tensor.size if sequence else 1
    return splitter.attach(model.network, stage.layers)
