"""Checkpoints that also see or hear, trained on text: what is not trained is saved as it came."""

import copy
import json
import re
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from burnish.model.portable import write_json

TOWER = r"(visual|(vision|audio|multi_modal|embed_vision|embed_audio)\w*)"  # one part of a dotted name
_UNTRAINED = re.compile(rf"(?:^|\.)(mtp|{TOWER})\.")
_INDEX = "model.safetensors.index.json"


def is_in_tower(name: str) -> bool:
    return bool(re.search(rf"\.{TOWER}\.", f".{name}."))


def towers_of(network: Any) -> list[Any]:
    """The encoders and projectors that text never passes through."""
    return [module for name, module in network.base_model.named_children() if is_in_tower(name)]


def is_untrained(name: str, network: Any) -> bool:
    """Whether a stored tensor is of a part that the network has no place for, such as multi-token prediction."""
    if part := _UNTRAINED.search(name):
        return all(getattr(owner, part[1], None) is None for owner in (network, network.base_model))
    return any(re.search(pattern, name) for pattern in network._keys_to_ignore_on_load_unexpected or ())


def save_untrained(network: Any, config: Any, folder: Path) -> None:
    """Adds to a saved model what the network left in its starting files, and the `config` that has a place for it."""
    index = _index_of(folder)
    left_out = getattr(network, "untrained_tensors", {})
    tensors = {name: tensor.contiguous() for name, tensor in left_out.items() if name not in index}
    loads_alone = not tensors and type(network.config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    if type(config) is not type(network.config) and not loads_alone:  # Transformers loaded the text model alone
        whole = copy.deepcopy(config)
        whole.text_config, whole.dtype = copy.deepcopy(network.config), network.config.dtype
        whole.text_config.architectures, whole.tie_word_embeddings = None, network.config.tie_word_embeddings
        whole.save_pretrained(folder)
    if not tensors:
        return
    if (single := folder / "model.safetensors").exists():  # Transformers would read it alone
        index = dict.fromkeys(index, single.rename(folder / "model-trained.safetensors").name)
    save_file(tensors, folder / "model-untrained.safetensors", {"format": "pt"})
    index |= dict.fromkeys(tensors, "model-untrained.safetensors")
    size = sum(tensor.nbytes for file in set(index.values()) for tensor in load_file(folder / file).values())
    write_json(folder / _INDEX, {"metadata": {"total_size": size}, "weight_map": index})


def _index_of(folder: Path) -> dict[str, str]:
    if (folder / _INDEX).exists():
        return json.loads((folder / _INDEX).read_text(encoding="utf-8"))["weight_map"]
    with safe_open(folder / "model.safetensors", "pt") as tensors:
        return dict.fromkeys(tensors.keys(), "model.safetensors")
