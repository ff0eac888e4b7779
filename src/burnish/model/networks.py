"""Building the Transformers network that a blueprint describes, with a score head where it asks for one."""

import copy
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from burnish.errors import InputError
from burnish.model.blueprint import Blueprint, find_file, loading

_HEAD = {"score.weight": "weight", "score.bias": "bias"}


def _auto_class(blueprint: Blueprint) -> Any:
    score_only = blueprint.heads == "score"
    return transformers.AutoModelForSequenceClassification if score_only else transformers.AutoModelForCausalLM


def _options(blueprint: Blueprint) -> dict[str, Any]:
    # Transformers' default attention drops or refuses a soft cap.
    eager = {"attn_implementation": "eager"} if getattr(blueprint.text_config, "attn_logit_softcapping", 0) else {}
    return {"trust_remote_code": blueprint.trust_remote_code, **eager}


def random_network(blueprint: Blueprint) -> Any:
    with loading(blueprint.path):
        config = copy.deepcopy(blueprint.config)
        network = _auto_class(blueprint).from_config(config, dtype=torch.float32, **_options(blueprint))
    if blueprint.heads != "language":
        _new_score_head(network, blueprint)
    return network


def pretrained_network(blueprint: Blueprint, dtype: torch.dtype | str) -> tuple[Any, bool]:
    """The network, and whether a score head came with the weights."""
    if getattr(blueprint.config, "quantization_config", None):
        raise InputError(f"The model '{blueprint.path}' is quantised. Use its unquantised release.")
    with loading(blueprint.path):
        network, report = _auto_class(blueprint).from_pretrained(
            blueprint.path,
            config=copy.deepcopy(blueprint.config),
            dtype=dtype,
            output_loading_info=True,
            **_options(blueprint),
        )
    if missing := sorted(set(report["missing_keys"]) - {"score.weight"}):
        raise InputError(f"The model '{blueprint.path}' lacks weights, such as {missing[0]}. Is it a language model?")
    if blueprint.heads == "language":
        return network, False
    _new_score_head(network, blueprint)
    saved = _saved_score_head(blueprint.path)
    for name, value in saved.items():  # a head that another tool trained may have a bias
        setattr(network.score, name, torch.nn.Parameter(value.to(torch.float32, copy=True)))
    return network, "weight" in saved


def _new_score_head(network: Any, blueprint: Blueprint) -> None:
    """Named as in Transformers' own classifiers, so that they load it, also from a model that keeps both heads."""
    if blueprint.heads == "score" and not hasattr(network, "score"):
        raise InputError(
            f"The model '{blueprint.path}' is not a decoder with a linear score head. Use a language model."
        )
    width = (network.score if blueprint.heads == "score" else network.get_output_embeddings()).in_features
    network.score = torch.nn.Linear(width, 1, bias=False)
    torch.nn.init.normal_(network.score.weight, std=1 / (width + 1))  # scores start near 0, whatever the states' size


def _saved_score_head(path: str) -> dict[str, torch.Tensor]:
    folder, found = Path(find_file(path, "config.json") or path).parent, dict[str, torch.Tensor]()
    for file in sorted(folder.glob("model*.safetensors")):
        with safe_open(file, "pt") as tensors:
            found |= {name: tensors.get_tensor(key) for key, name in _HEAD.items() if key in list(tensors.keys())}
    for file in sorted(folder.glob("pytorch_model*.bin")) if not found else ():
        state = torch.load(file, "cpu", weights_only=True, mmap=True)
        found |= {name: state[key] for key, name in _HEAD.items() if key in state}
    return found
