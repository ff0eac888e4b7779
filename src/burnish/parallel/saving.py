"""Writes a model that is spread over ranks as a plain Hugging Face folder. Each rank writes some of its layers."""

import json
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from burnish.model import saving
from burnish.model.forward import Model
from burnish.model.multimodal import save_untrained
from burnish.model.networks import stored_buffers
from burnish.parallel.model import MeshModel, mesh_of, placement_of
from burnish.parallel.placements import local


def whole_weights(model: Model, *, trained_only: bool) -> Iterator[tuple[str, Tensor]]:
    """This stage's weights, one at a time and a tied one once. Every rank of the stage must take them all."""
    mesh = mesh_of(model)
    for name, weight in model.network.named_parameters():
        place = placement_of(model, name, weight)
        if place.shape.numel() and place.is_first_stage(mesh) and (weight.requires_grad or not trained_only):
            yield name, place.join(local(weight), mesh)


def save_model(model: Model, folder: Path) -> None:
    mesh = mesh_of(model)
    if not isinstance(model, MeshModel) or not model.places:
        return mesh.world.once(lambda: saving.save_model(model, folder))
    if not model.adapter:
        return _save_in_parts(model, folder)
    adapter = {f"base_model.model.{name}": weight.cpu() for name, weight in whole_weights(model, trained_only=True)}
    stages = mesh.pipeline.gather(adapter)
    mesh.world.once(lambda: saving.save_model(model, folder, {k: v for stage in stages for k, v in stage.items()}))


def _save_in_parts(model: MeshModel, folder: Path) -> None:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.dynamic_module_utils import custom_object_save

    mesh, network = model.mesh, model.network
    writers, kept = mesh.data.size * mesh.tensor.size, {}
    for name, weight in whole_weights(model, trained_only=False):
        layer = re.search(r"\.(\d+)\.", name)  # a layer stays together, as converting its names may need
        if (int(layer[1]) if layer else zlib.crc32(name.encode())) % writers == mesh.world.rank % writers:
            kept[name] = weight.to("cpu", memory_format=torch.contiguous_format)
    kept |= {name: buffer.cpu() for name, buffer in stored_buffers(network).items() if mesh.leads}

    def write() -> dict[str, tuple[str, int]]:
        file = f"model-{mesh.world.rank + 1:05}-of-{mesh.world.size:05}.safetensors"
        tensors = {name: value.contiguous() for name, value in revert_weight_conversion(network, kept).items()}
        folder.mkdir(exist_ok=True)
        if tensors:
            save_file(tensors, folder / file, {"format": "pt"})
        return {name: (file, value.nbytes) for name, value in tensors.items()}

    def describe() -> None:
        size, files = sum(size for _, size in written.values()), {name: file for name, (file, _) in written.items()}
        index = {"metadata": {"total_size": size}, "weight_map": files}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=1, sort_keys=True))
        network.config.architectures, network.config.dtype = [type(network).__name__], torch.float32
        if network.is_remote_code():
            custom_object_save(network, folder, config=network.config)
        network.config.save_pretrained(folder)
        save_untrained(network, model.info.config, folder)
        saving.save_beside_weights(network, model.info, folder)

    written = {name: entry for entries in mesh.world.each(write) for name, entry in entries.items()}
    mesh.world.once(describe)
