"""Building the Transformers network that a `ModelInfo` describes, with a score head where it asks for one."""

import copy
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open
from transformers.modeling_utils import load_state_dict

from burnish.errors import InputError
from burnish.model.adapters import declare_tying, is_tied
from burnish.model.experts import autocast_experts
from burnish.model.hub import find_file, located, weight_files
from burnish.model.info import ModelInfo, loading, quiet
from burnish.model.multimodal import is_untrained
from burnish.model.score_classes import score_class
from burnish.model.token_rows import end_names
from burnish.observe.terminal import logger

_HEAD = {"score.weight": "weight", "score.bias": "bias"}
# Tensors with no place in the network that do not change what it computes: the head of another method, and the
# constant masks and tables that older versions of Transformers stored.
_IDLE = re.compile(
    r"(lm_head|embed_out|score)\.(weight|bias)|.*\.(masked_bias|(attn|attention)\.bias|causal_mask|inv_freq)"
)
_VALUE_HEAD = re.compile(r"(^|\.)(v_head|value_head)\.")


def _auto_class(info: ModelInfo) -> Any:
    only_sees = auto_class(info.config, scores=False) is transformers.AutoModelForImageTextToText
    has_classifier = type(info.config) in transformers.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    if info.spec.heads == "score" and only_sees and not has_classifier:
        raise InputError(
            f"{info.spec.key}: Transformers has no class with a score head for {info.config.model_type}. "
            "Give a reward model lm_coef, which keeps the language head, and a critic critic.model=head."
        )
    return auto_class(info.config, scores=info.spec.heads == "score")


def auto_class(config: Any, *, scores: bool) -> Any:
    if scores:
        kind: Any = type(config)
        return score_class(kind)
    sees = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if sees and type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:  # as Qwen3-VL and Mistral 3
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _options(info: ModelInfo) -> dict[str, Any]:
    # Transformers' default attention drops or refuses a soft cap.
    eager = {"attn_implementation": "eager"} if getattr(info.text_config, "attn_logit_softcapping", 0) else {}
    return {"trust_remote_code": info.spec.trust_remote_code, **eager}


def _mend(network: Any) -> None:
    autocast_experts(network)
    if network.base_model is network and hasattr(network, "model"):  # Llama 4's text model misnames its backbone
        network.base_model_prefix = "model"


def random_network(info: ModelInfo) -> Any:
    with loading(info.path):
        config = copy.deepcopy(info.config)
        network = _auto_class(info).from_config(config, dtype=torch.float32, **_options(info))
    _mend(network)
    if info.spec.heads != "language":
        _new_score_head(network, info)
    return network


def pretrained_network(info: ModelInfo, dtype: torch.dtype | str, vocabulary: int | None = None) -> tuple[Any, bool]:
    """The network, and whether a score head came with the weights. Its vocabulary is the info's, if not given."""
    if getattr(info.config, "quantization_config", None):
        raise InputError(f"The model '{info.path}' is quantised. Use its unquantised release.")
    config = copy.deepcopy(info.config)
    text, pad = config.get_text_config(), getattr(info.text_config, "pad_token_id", None)
    text.vocab_size = info.stored_vocabulary
    if pad_is_new := pad is not None and pad >= text.vocab_size:
        text.pad_token_id = 0  # until the embedding has a row for it
    with loading(info.path):
        network, report = _auto_class(info).from_pretrained(
            **located(info.path),
            config=config,
            dtype=dtype,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # they are refused below, by name
            **_options(info),
        )
    _check_loaded(info, network, report)
    _mend(network)
    stored = (item for file in weight_files(info.path) for item in load_state_dict(file).items())
    # They stay in their files, mapped, until a save copies them.
    network.untrained_tensors = {k: v for k, v in stored if is_untrained(k, network) and not _IDLE.fullmatch(k)}
    if network.get_output_embeddings() is not None and getattr(text, "tie_word_embeddings", False):
        declare_tying(network, is_tied(network))  # the files may hold two matrices, whatever the config says
    resize_vocabulary(network, vocabulary or info.vocabulary)
    if pad_is_new:
        network.config.get_text_config().pad_token_id = pad
        if (embedding := network.get_input_embeddings()).padding_idx is not None:
            embedding.padding_idx = pad if pad < embedding.num_embeddings else None
    if info.spec.heads == "language":
        return network, False
    _new_score_head(network, info)
    saved = _saved_score_head(info.path)
    for name, value in saved.items():  # a head that another tool trained may have a bias
        setattr(network.score, name, torch.nn.Parameter(value.to(torch.float32, copy=True)))
    return network, "weight" in saved


def _check_loaded(info: ModelInfo, network: Any, report: dict[str, Any]) -> None:
    """Every weight must come from the files, and every tensor of the files must have its place."""
    misfit = f"The model '{info.path}' does not fit its config.json:"
    if mismatched := sorted(report["mismatched_keys"]):
        name, stored, wanted = mismatched[0]
        if name == "score.weight":
            raise InputError(f"The model '{info.path}' has a head with {stored[0]} outputs, not one score.")
        raise InputError(f"{misfit} {name} has the shape {list(stored)}, not {list(wanted)}.")
    extra = sorted(name for name in report["unexpected_keys"] if not _IDLE.fullmatch(name))
    if missing := sorted(set(report["missing_keys"]) - {"score.weight"}):
        instead = f", and has others, such as {extra[0]}" if extra else ""
        raise InputError(
            f"The model '{info.path}' lacks weights, such as {missing[0]}{instead}. "
            f"It must be a whole {info.config.model_type} language model, with Transformers' names."
        )
    if unknown := [name for name in extra if not _VALUE_HEAD.search(name) and not is_untrained(name, network)]:
        raise InputError(
            f"{misfit} it has {len(unknown)} tensors that a {info.config.model_type} of that shape has no place "
            f"for, such as {unknown[0]}. Correct the config, or remove them from the files."
        )
    if heads := [name for name in extra if _VALUE_HEAD.search(name)]:
        logger.info(f"{len(heads)} tensors of {info.path} are a value head, and are left out: {heads[0]}.")


@torch.no_grad()
def resize_vocabulary(network: Any, size: int) -> None:
    """A new row is the mean of the others, so that a new token is unlikely and every copy of the model is the same."""
    rows = network.config.get_text_config().vocab_size
    if size == rows:
        return
    with quiet(), torch.random.fork_rng([]):
        network.resize_token_embeddings(size, mean_resizing=False)
    for name in end_names(network) if size > rows else ():
        for weight in network.get_submodule(name).parameters():
            total = sum(part.double().sum(0) for part in weight[:rows].split(1024))
            weight[rows:] = (total / rows).to(torch.bfloat16)  # so it is the same whatever type the model is loaded in


def stored_buffers(network: Any) -> dict[str, torch.Tensor]:
    """Those that a checkpoint holds, such as a router's bias. Every rank has them all."""
    return {
        f"{prefix}.{name}".lstrip("."): buffer
        for prefix, module in network.named_modules()
        for name, buffer in module.named_buffers(recurse=False)
        if name not in module._non_persistent_buffers_set
    }


def _new_score_head(network: Any, info: ModelInfo) -> None:
    """Named as in Transformers' own classifiers, so that they load it, also from a model that keeps both heads."""
    if info.spec.heads == "score" and not hasattr(network, "score"):
        raise InputError(f"The model '{info.path}' is not a decoder with a linear score head. Use a language model.")
    width = (network.score if info.spec.heads == "score" else network.get_output_embeddings()).in_features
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
