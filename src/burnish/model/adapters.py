"""LoRA, through PEFT."""

import json
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from burnish.config.methods import Lora
from burnish.errors import InputError, suggest

_DEFAULT_RANK = 16


def read_adapter_settings(file: str) -> dict[str, Any]:
    settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
    kind = "aLoRA" if settings.get("alora_invocation_tokens") else settings.get("peft_type")
    if kind != "LORA":
        raise InputError(
            f"{Path(file).parent} is a {kind} adapter, and only LoRA adapters are supported. "
            "If PEFT can merge it, do so and use the merged model."
        )
    return settings


def resolve(lora: Lora, adapter: dict[str, Any] | None) -> None:
    """Fills in what is unset. An adapter that is trained further keeps its shape."""
    if adapter is None:
        lora.rank = lora.rank or _DEFAULT_RANK
        lora.alpha, lora.targets = lora.alpha or 2.0 * lora.rank, lora.targets or ["all-linear"]
        return
    targets = adapter["target_modules"]
    own = {
        "rank": adapter["r"],
        "alpha": adapter["lora_alpha"],
        "targets": [targets] if isinstance(targets, str) else targets,
    }
    for key, value in own.items():
        wanted = getattr(lora, key)
        same = set(wanted or ()) == set(value) if key == "targets" else wanted == value
        if wanted is not None and not same:
            raise InputError(
                f"lora.{key} is {wanted}, but the adapter to train further has {value}. "
                "Leave it unset, or merge that adapter first with: burnish export --merge"
            )
        setattr(lora, key, sorted(value) if key == "targets" else value)


def add_adapter(network: Any, lora: Lora, start: dict[str, Any] | None) -> Any:
    """Injects LoRA layers into `network`, shaped like the adapter `start` if given, and returns PEFT's wrapper."""
    import peft

    if start:
        config = peft.LoraConfig.from_peft_type(**start)
    else:
        assert lora.targets and lora.alpha
        _check_targets(network, lora.targets)
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
            target_modules="all-linear" if lora.targets == ["all-linear"] else lora.targets,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        )
    config.lora_dropout, config.inference_mode = lora.dropout, False
    config.task_type = "SEQ_CLS" if network.get_output_embeddings() is None else "CAUSAL_LM"
    kept = [name for name in config.modules_to_save or () if name not in ("score", "classifier")]
    config.modules_to_save = [*kept, *(["score"] if hasattr(network, "score") else [])] or None
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # about names and layouts that PEFT corrects itself
        ends = (network.get_input_embeddings(), network.get_output_embeddings())
        wrapper = peft.get_peft_model(network, config)
    for layer in () if start else network.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):  # PEFT rounds its first draw to the base's type
            layer.reset_lora_parameters("default", True)
    tied = ends[1] is not None and ends[0].weight is ends[1].weight
    if tied and ends != (network.get_input_embeddings(), network.get_output_embeddings()):
        raise InputError(
            "lora.targets: this model's embedding and output layer are one matrix, so an adapter on either "
            "cannot be merged. Leave them out."
        )
    return wrapper


def _check_targets(network: Any, targets: list[str]) -> None:
    """PEFT complains only if no target at all matches."""
    layers = [
        name for name, m in network.named_modules() if isinstance(m, torch.nn.Linear | Conv1D | torch.nn.Embedding)
    ]
    for target in targets if targets != ["all-linear"] else ():
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            leaves = {name.rpartition(".")[2] for name in layers}
            raise InputError(f"lora.targets: the model has no layer '{target}'. {suggest(target, leaves)}")


def load_adapter_weights(wrapper: Any, path: str) -> bool:
    """Returns whether a score head was among them."""
    import peft

    saved = peft.load_peft_weights(path, device="cpu")
    current = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False)
    if missing := [name for name in current if name not in saved and ".score." not in name]:
        raise InputError(f"The adapter {path} does not fit its base model: it lacks {missing[0]}.")
    if extra := [name for name in saved if name not in current and ".score." not in name and "base_layer" not in name]:
        raise InputError(f"The adapter {path} has weights that this method's model has no place for: {extra[0]}.")
    peft.set_peft_model_state_dict(wrapper, {**current, **{name: saved[name] for name in saved if name in current}})
    return any(".score." in name for name in saved)


@contextmanager
def swapped(values: dict[torch.nn.Parameter, torch.Tensor]) -> Iterator[None]:
    """Gives these parameters other values for a while. With its starting adapter, a model is its own reference."""
    current = {weight: weight.data for weight in values}
    try:
        for weight, value in values.items():
            weight.data = value
        yield
    finally:
        for weight, value in current.items():
            weight.data = value
