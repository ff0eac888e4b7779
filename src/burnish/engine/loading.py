"""Loads this rank's part of a model. The files are mapped, and only that part is copied out of them."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.model import loading
from burnish.model.adapters import is_tied
from burnish.model.attention import IMPLEMENTATION
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.networks import random_network
from burnish.model.partition import check_layout, layers_of, split_dims
from burnish.model.token_rows import is_linear, unwrapped
from burnish.observe.terminal import note
from burnish.parallel.mesh import Mesh, current_mesh
from burnish.parallel.model import MeshModel
from burnish.parallel.pipeline import Stage
from burnish.parallel.placements import Placement
from burnish.parallel.twin import Findings


def load_model(
    info: ModelInfo,
    config: Config,
    hardware: Hardware,
    longest: int,
    *,
    frozen: bool = False,
    reference: bool = False,
    resume: Path | None = None,
    findings: Findings | None = None,
) -> Model:
    """As `model.loading.load_model`, laid out as `config.parallel` says. `findings` save probing again."""
    mesh, settings = current_mesh(), config.parallel
    if frozen and not reference and settings.shard != "full":  # it has no gradients or optimizer to shard
        config = config.model_copy(update={"parallel": (settings := settings.model_copy(update={"shard": "none"}))})
    options: dict[str, Any] = {"frozen": frozen, "reference": reference, "resume": resume}
    if mesh.running and settings.divides_weights:
        findings = findings or Findings.of(info, config, hardware, longest)
        return _load_part(info, config, hardware, findings, mesh, **options)
    model = loading.load_model(info, config, hardware, longest, **options)
    return MeshModel(**vars(model), mesh=mesh) if mesh.running else model


def load_helper(info: ModelInfo, config: Config, hardware: Hardware, longest: int) -> Model:
    """A frozen model of any architecture. One that cannot take the layout is whole on every rank."""
    findings = None
    if current_mesh().running and config.parallel.divides_weights:
        try:
            with torch.device("meta"):
                check_layout(random_network(info), info.path, config.parallel)
            findings = Findings.of(info, config, hardware, longest)
        except InputError as error:
            note(f"Every rank holds all of {info.path}, as it cannot take the layout ({str(error).split('. ')[0]}).")
            return loading.load_model(info, config, hardware, longest, frozen=True)
    return load_model(info, config, hardware, longest, frozen=True, findings=findings)


def _load_part(
    info: ModelInfo,
    config: Config,
    hardware: Hardware,
    findings: Findings,
    mesh: Mesh,
    *,
    frozen: bool,
    reference: bool,
    resume: Path | None,
) -> MeshModel:
    settings = config.parallel
    opened = loading.open_model(info, config, hardware, frozen=frozen, resume=resume, dtype="auto")
    model, network = MeshModel(**vars(opened), mesh=mesh), opened.network
    if info.heads != "score" and not is_linear(network.get_output_embeddings()):
        raise InputError("parallel: an adapter on the output layer needs the plain path. Leave it out of lora.targets.")
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    if settings.tensor > 1 and is_tied(network) and sum(end is unwrapped(end) for end in ends) == 1:
        raise InputError(
            "parallel.tensor: the adapter changes only one use of the model's tied embedding. Use shard instead."
        )
    model.backend, network.config._attn_implementation = findings.backend, IMPLEMENTATION
    for name, buffer in network.named_buffers():
        if name in findings.buffers:
            buffer.data = findings.buffers[name]
    starts = {name: model.starting_adapter[w] for name, w in model.trainable().items() if model.starting_adapter}

    stage, dims = Stage(network, mesh.pipeline, findings.before), split_dims(network) if settings.tensor > 1 else {}
    for name, weight in network.named_parameters():
        place = Placement(weight.shape, dims.get(weight), stages=tuple(sorted(stage.holders[weight])))
        if mesh.pipeline.rank in stage.holders[weight]:
            model.places[name], weight.data = (
                place,
                place.cut(weight.data, mesh).clone(memory_format=torch.contiguous_format),
            )
        else:
            weight.requires_grad_(False).data = weight.new_empty(0)
    offload = "parameters" in settings.offload or (frozen and "idle" in settings.offload)
    sharded = settings.shard == "full" or (settings.shard == "gradients" and not frozen)
    narrow = _rounded_in_training(model, config) if reference else None
    # FSDP moves each layer to the device as it shards it.
    loading.settle_weights(model, config, frozen=frozen, on_host=sharded or offload, narrow=narrow)
    loading.choose_recomputation(model, config, frozen=frozen, layers=stage.layers)
    partial = _split_tensors(model, stage, settings.sequence) if settings.tensor > 1 else set()
    for name, weight in network.named_parameters():
        if place_ := model.places.get(name):
            model.places[name] = replace(place_, partial=weight in partial and weight not in dims, sharded=sharded)
    if sharded:
        from burnish.parallel.sharding import Sharding

        model.sharding = Sharding(network, stage.layers, mesh, hardware, full=settings.shard == "full", offload=offload)
    model.stage, model.rests_on_host = stage if settings.pipeline > 1 else None, offload and not sharded
    trained = model.trainable().items() if starts else ()
    model.starting_adapter = {w: model.places[name].cut(starts[name], mesh).clone() for name, w in trained}
    loading.settle_memory(hardware)
    return model


def _rounded_in_training(model: Model, config: Config) -> set[Any]:
    if config.parallel.shard not in ("gradients", "full"):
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
