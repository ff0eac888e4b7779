"""Models in PaddleNLP's layout, as Transformers folders.

Paddle names the backbone after its family, stores linear layers transposed, and may fuse a block's projections.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import Tensor

from burnish.compat.cache import converted
from burnish.compat.tensors import read_tensors, weight_files, write_shards
from burnish.errors import InputError
from burnish.model.info import loading, read_tokenizer

WEIGHTS = (
    "model.safetensors.index.json",
    "model.safetensors",
    "model_state.pdparams.index.json",
    "model_state.pdparams",
)
_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")
# Transformers' configs no longer list these, but still read them.
_OLDER_KEYS = ("rope_theta", "rope_scaling")
_SMALL_FILES = ("*.json", "*.jinja", "*.txt", "*.model")


def adopt_paddle_model(path: str, *, needs_tokenizer: bool) -> str:
    """Any other model is left as it is."""
    if not Path(path).is_dir():
        return path
    with loading(path):
        _refuse_parts(Path(path))
        files = weight_files(path, WEIGHTS)
        if not files or not Path(path, "config.json").is_file():
            return path
        settings = json.loads(Path(path, "config.json").read_text(encoding="utf-8-sig"))
        if not is_paddles(files, settings):
            return path
    others = sorted(file for pattern in _SMALL_FILES for file in Path(path).glob(pattern))
    write = partial(_write, path, settings, files, needs_tokenizer)
    return str(converted(path, [*others, *files], needs_tokenizer, write))


def _refuse_parts(folder: Path) -> None:
    if any(folder.glob("model*.safetensors")) or any(folder.glob("pytorch_model*.bin")):
        return
    if any(folder.glob("lora_model_state*.pdparams")) or (folder / "lora_config.json").is_file():
        raise InputError(f"{folder} is a Paddle adapter. Merge it with merge_lora_params.py, and name the result.")
    if not weight_files(str(folder), WEIGHTS) and (part := min(folder.glob("model_state.*.pdparams"), default=None)):
        raise InputError(
            f"{part} is one rank's part of a model. Join the parts with merge_tp_and_pp_params.py, and name the result."
        )


def is_paddles(files: list[Path], settings: dict[str, Any]) -> bool:
    """By the tensors, since a converted model often keeps the other tool's config.json."""
    for file in files:
        if file.suffix == ".pdparams":
            return True
        with suppress(OSError, SafetensorError), safe_open(file, "pt") as tensors:  # loading reports a damaged file
            for name in tensors.keys():  # noqa: SIM118 - not a dict
                if name.endswith("mlp.down_proj.weight"):
                    rows, columns = tensors.get_slice(name).get_shape()[-2:]
                    is_transposed = rows == settings.get("intermediate_size") != columns == settings.get("hidden_size")
                    return is_transposed or name.startswith(f"{settings.get('model_type')}.layers.")
    return False


def read_config(path: str, settings: dict[str, Any]) -> Any:
    """Without Paddle's own keys, of which some change what the model computes."""
    if (family := settings.get("model_type")) not in _FAMILIES:
        raise InputError(
            f"{path} is a {family} in Paddle's layout, which is read only for {', '.join(_FAMILIES)}. "
            "Use its release for Transformers."
        )
    unlike = {name: settings.get(name) for name in ("alibi", "rope_scaling_type", "use_long_sequence_strategies")}
    unlike["quantization_config"] = (settings.get("quantization_config") or {}).get("weight_quantize_algo")
    if name := next((name for name, value in unlike.items() if value), None):
        raise InputError(f"{path}: config.json sets {name}, which is not converted. Use the release for Transformers.")
    with loading(path):
        known = {*transformers.AutoConfig.for_model(family).to_dict(), *_OLDER_KEYS} - {"architectures"}
        return transformers.AutoConfig.for_model(**{name: value for name, value in settings.items() if name in known})


def torch_tensors(found: dict[str, Tensor], config: Any) -> Iterator[tuple[str, Tensor]]:
    for name, stored in found.items():
        if name.endswith("inv_freq") or (name == "lm_head.weight" and config.tie_word_embeddings):
            continue
        name = re.sub(rf"^{config.model_type}\.", "model.", name)
        value = stored.T if stored.dim() == 2 and "embed_tokens" not in name else stored
        if ".qkv_proj." in name:  # each key head's queries, then its key and its value
            queries = config.num_attention_heads // config.num_key_value_heads
            heads = value.unflatten(0, (config.num_key_value_heads, queries + 2, -1))
            for letter, part in zip("qkv", heads.split([queries, 1, 1], 1), strict=True):
                yield name.replace("qkv_proj", f"{letter}_proj"), part.flatten(0, 2)
        elif ".gate_up_fused_proj." in name:
            for half, part in zip(("gate", "up"), value.chunk(2), strict=True):
                yield name.replace("gate_up_fused", half), part
        else:
            yield name, value


def _write(path: str, settings: dict[str, Any], files: list[Path], needs_tokenizer: bool, folder: Path) -> None:
    config = read_config(path, settings)
    if needs_tokenizer:
        _write_tokenizer(path, folder)
    with loading(path):
        shapes = write_shards((dict(torch_tensors(read_tensors(file), config)) for file in files), folder)
        _check_shapes(path, config, shapes)
        config.save_pretrained(folder)
        if (generation := Path(path, "generation_config.json")).is_file():  # its sampling keys are Paddle's own
            stop = json.loads(generation.read_text(encoding="utf-8-sig")).get("eos_token_id")
            transformers.GenerationConfig(eos_token_id=stop).save_pretrained(folder)


def _write_tokenizer(path: str, folder: Path) -> None:
    advice = "Name the model's tokenizer for Transformers with tokenizer=FOLDER_OR_HUB_ID."
    try:
        tokenizer = read_tokenizer(path, trust=False)
    except InputError as error:
        raise InputError(f"{path} has no tokenizer files that Transformers reads. {advice}") from error
    if Path(path, "chat_template.json").is_file() and not tokenizer.chat_template:
        raise InputError(f"{path} has its chat template in Paddle's own format, chat_template.json. {advice}")
    tokenizer.save_pretrained(folder)


def _check_shapes(path: str, config: Any, shapes: dict[str, torch.Size]) -> None:
    """Here, so that `burnish check` finds what loading would, and the message names the user's folder."""
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(config)
    wanted = {name: weight.shape for name, weight in network.named_parameters()}
    if "score.weight" in shapes:  # a critic
        wanted.pop("lm_head.weight", None)
        wanted |= {name: shape for name, shape in shapes.items() if name.startswith("score.")}
    for name in sorted(wanted.keys() | shapes.keys()):
        if wanted.get(name) != shapes.get(name):
            problem = "is missing" if name not in shapes else "has another shape" if name in wanted else "has no place"
            raise InputError(f"The model '{path}' does not fit its config.json: {name} {problem}.")
