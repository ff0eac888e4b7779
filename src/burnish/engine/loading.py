"""Loads this rank's part of a model. The files are mapped, and only that part is copied out of them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from burnish.config.layout import Parallel
from burnish.errors import InputError
from burnish.model import loading
from burnish.model.adapters import is_tied
from burnish.model.attention import IMPLEMENTATION
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.networks import random_network
from burnish.model.partition import check_layout, layers_of, split_dims
from burnish.model.patches.fused_layers import is_llama_shaped
from burnish.model.token_rows import is_linear, unwrapped
from burnish.observe.terminal import logger
from burnish.parallel.mesh import Mesh, current_mesh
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
        with torch.device("meta"):
            check_layout(random_network(info), info.path, layout)
        findings = Findings.of(info, hardware, longest, layout.pipeline)
    except InputError as error:
        if not is_auxiliary:
            raise
        logger.info(f"Every rank holds all of {info.path}, as it cannot take the layout ({str(error).split('. ')[0]}).")
        return loading.load_model(info, hardware, longest, rests_on_host=rests_on_host)
    opened, deferred = loading.open_model(info, hardware, resume, "auto")
    for part in (*layers_of(opened.network), opened.network):
        deferred.fill(part)
    return _load_part(opened, layout, findings, mesh)


def _load_part(opened: Model, layout: Parallel, findings: Findings, mesh: Mesh) -> MeshModel:
    info, hardware, frozen = opened.info, opened.hardware, not opened.info.spec.trainable
    model, network = MeshModel(**vars(opened), mesh=mesh), opened.network
    if info.spec.heads != "score" and not is_linear(network.get_output_embeddings()):
        raise InputError(
            "parallel: an adapter on the output layer needs the eager fallback. Remove it from lora.targets."
        )
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    if layout.tensor > 1 and is_tied(network) and sum(end is unwrapped(end) for end in ends) == 1:
        raise InputError(
            "parallel.tensor: the adapter changes only one use of the model's tied embedding. Use shard instead."
        )
    if is_llama_shaped(network) and not info.spec.is_reference:
        logger.info(f"Running {info.spec.key} without fused layers, which is slower, because parallel splits it.")
    model.backend, network.config._attn_implementation = findings.backend, IMPLEMENTATION
    for name, buffer in network.named_buffers():
        if name in findings.buffers:
            buffer.data = findings.buffers[name]
    starts = {name: model.starting_adapter[w] for name, w in model.trainable().items() if model.starting_adapter}

    stage, dims = Stage(network, mesh.pipeline, findings.before), split_dims(network) if layout.tensor > 1 else {}
    for name, weight in network.named_parameters():
        placement = Placement(weight.shape, dims.get(weight), stages=tuple(sorted(stage.holders[weight])))
        if mesh.pipeline.rank in stage.holders[weight]:
            model.places[name] = placement
            weight.data = placement.cut(weight.data, mesh).clone(memory_format=torch.contiguous_format)
        else:
            weight.requires_grad_(False).data = weight.new_empty(0)
    offload = "parameters" in layout.offload or (frozen and "idle" in layout.offload)
    sharded = layout.shard == "full" or (layout.shard == "gradients" and not frozen)
    narrow = _rounded_in_training(model, layout) if info.spec.is_reference else None
    # FSDP moves each layer to the device as it shards it.
    loading.settle_weights(model, on_host=sharded or offload, narrow=narrow)
    loading.save_activation_memory(model, stage.layers)
    partial = _split_tensors(model, stage, layout.sequence) if layout.tensor > 1 else set()
    for name, weight in network.named_parameters():
        if held := model.places.get(name):
            model.places[name] = replace(held, partial=weight in partial and weight not in dims, sharded=sharded)
    if sharded:
        from burnish.parallel.sharding import Sharding

        model.sharding = Sharding(network, stage.layers, mesh, hardware, full=layout.shard == "full", offload=offload)
    model.stage, model.rests_on_host = stage if layout.pipeline > 1 else None, offload and not sharded
    trained = model.trainable().items() if starts else ()
    model.starting_adapter = {w: model.places[name].cut(starts[name], mesh).clone() for name, w in trained}
    return model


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
