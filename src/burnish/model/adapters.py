"""LoRA, through PEFT."""

import json
import re
import warnings
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from burnish.config.methods import Lora
from burnish.errors import InputError, suggest
from burnish.model.experts import expert_matrices
from burnish.model.hub import find_file, split_revision
from burnish.model.multimodal import TOWER, is_in_tower
from burnish.model.token_rows import end_names, spare_copies, unwrapped

BASE_QUANTIZATION = "base_quantization.json"  # beside an adapter that QLoRA trained
_DEFAULT_RANK = 16
_MAMBAS = ("falcon_h1", "falcon_mamba", "mamba", "mamba2", "nemotron_h")  # PEFT refuses an adapter on their out_proj
_BY_TOKEN = re.compile(  # an adapter's tensors that have a row or a column for every token
    r".*\.(embed_tokens|embed_in|embed_out|wte|(word_|tok_)?embeddings|lm_head)"
    r"(\.lora_embedding_A|(\.token_adapter)?(\.base_layer|\.lora_B)?\.weight)"
)


@dataclass(frozen=True)
class Adapter:
    path: str
    settings: dict[str, Any]
    shapes: dict[str, tuple[int, ...]]
    base_quantization: str | None = None  # of the base that it was trained on

    def vocabulary(self, base: int) -> int | None:
        """The size that its tensors ask of the embedding, if they touch it. `base` is the base model's."""
        for name, shape in self.shapes.items():
            if _BY_TOKEN.fullmatch(name):
                return shape[1] if name.endswith("_A") else shape[0]
        trained = self.settings.get("trainable_token_indices") or []
        tokens = [token for listed in trained.values() for token in listed] if isinstance(trained, dict) else trained
        return max(base, max(tokens) + 1) if tokens else None


def read_adapter(path: str, settings_file: str) -> Adapter:
    settings, note = read_adapter_settings(settings_file), find_file(path, BASE_QUANTIZATION)
    quantization = json.loads(Path(note).read_text(encoding="utf-8"))["quantize"] if note else None
    return Adapter(path, settings, {name: tuple(tensor.shape) for name, tensor in _tensors(path).items()}, quantization)


def _tensors(path: str) -> dict[str, torch.Tensor]:
    import peft

    name, revision = split_revision(path)
    return peft.load_peft_weights(name, device="cpu", revision=revision)


def read_adapter_settings(file: str) -> dict[str, Any]:
    settings = json.loads(Path(file).read_text(encoding="utf-8-sig"))
    kind = "aLoRA" if settings.get("alora_invocation_tokens") else settings.get("peft_type")
    if kind != "LORA":
        raise InputError(
            f"{Path(file).parent} is a {kind} adapter, and only LoRA adapters are supported. "
            "If PEFT can merge it, do so and use the merged model."
        )
    return settings


def resolved_lora(lora: Lora, adapter: dict[str, Any] | None) -> Lora:
    """Fills in what is unset. An adapter that is trained further keeps its shape."""
    if adapter is None:
        rank = lora.rank or _DEFAULT_RANK
        alpha, targets = lora.alpha or 2.0 * rank, lora.targets or ["all-linear"]
        return lora.updated({"rank": rank, "alpha": alpha, "targets": targets})
    targets = adapter["target_modules"] or []
    targets = [targets] if isinstance(targets, str) else sorted(targets)
    shape = {
        "rank": adapter["r"],
        "alpha": adapter["lora_alpha"],
        "targets": targets or sorted(adapter["target_parameters"]),
    }
    for key, value in shape.items():
        wanted = getattr(lora, key)
        same = set(wanted or ()) == set(value) if key == "targets" else wanted == value
        if wanted is not None and not same:
            raise InputError(
                f"lora.{key} is {wanted}, but the adapter to train further has {value}. "
                "Leave it unset, or merge that adapter first with: burnish export --merge"
            )
    return lora.updated(shape)


def add_adapter(
    network: Any, lora: Lora, start: dict[str, Any] | None, new_tokens: range = range(0), frozen: Collection[str] = ()
) -> Any:
    """Injects LoRA layers into `network`, shaped like the adapter `start` if given, and returns PEFT's wrapper.

    A new adapter leaves out the towers of a multimodal model, and the layers of the `frozen` weights.
    """
    import peft

    if start and frozen:
        raise InputError(
            "freeze: an adapter that is trained further keeps its layers. Merge it first, or remove freeze."
        )
    if start:
        config = peft.LoraConfig.from_peft_type(**start)
    else:
        assert lora.targets and lora.alpha
        layers, matrices = _split_targets(network, lora.targets)
        config = peft.LoraConfig(
            r=lora.rank,
            lora_alpha=int(lora.alpha) if lora.alpha % 1 == 0 else lora.alpha,
            target_modules="all-linear" if layers == ["all-linear"] else layers,
            target_parameters=[name for name in matrices if name not in frozen] or None,
            exclude_modules=_excluded(network, frozen),
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in network.modules()),
        )
    config.lora_dropout, config.inference_mode = lora.dropout, False
    config.task_type = "SEQ_CLS" if network.get_output_embeddings() is None else "CAUSAL_LM"
    kept = [name for name in config.modules_to_save or () if name not in ("score", "classifier")]
    config.modules_to_save = [*kept, *(["score"] if hasattr(network, "score") else [])] or None
    names, tied = end_names(network), is_tied(network)
    targets = [] if start else lora.targets or []
    free = [name for name in names if not any(_matches(name, target) for target in targets)]
    if tied and free != names:
        raise InputError("lora.targets: this model's embedding and output layer are one matrix. Leave them out.")
    if new_tokens:
        config.trainable_token_indices = {name: list(new_tokens) for name in free} or None
    elif isinstance(config.trainable_token_indices, dict) and config.task_type == "SEQ_CLS":  # it has no output layer
        trained = config.trainable_token_indices.items()
        config.trainable_token_indices = {key: rows for key, rows in trained if _matches(names[0], key)} or None
    with warnings.catch_warnings(action="ignore"):  # about names and weight layouts that PEFT corrects itself
        try:
            wrapper = peft.get_peft_model(network, config)
        except ValueError as error:
            if "lora_dropout" not in str(error):
                raise
            raise InputError(
                "lora.dropout: PEFT has no dropout for an adapter on experts or their router. "
                "Remove the key, or name only linear layers in lora.targets."
            ) from error
    if adapted := sorted(set(frozen) & set(wrapper.base_model.targeted_parameter_names)):
        raise InputError(
            f"freeze: under these lora.targets PEFT adapts {adapted[0]}, which is frozen. "
            "Name the layers to adapt in lora.targets, such as [q_proj, v_proj]."
        )
    for weight in network.parameters():
        if weight.requires_grad:  # PEFT's copies of whole layers have the base's type, and would round what is loaded
            weight.data = weight.data.float()
    for layer in () if start else network.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):  # PEFT rounds its first draw to the base's type
            layer.reset_lora_parameters("default", True)
    spare_copies(network)
    return wrapper


def _excluded(network: Any, frozen: Collection[str]) -> str | None:
    """As a regular expression."""
    layers = sorted(re.escape(name.removesuffix(".weight")) for name in frozen if name.endswith(".weight"))
    has_tower = any(is_in_tower(name) for name, _ in network.named_modules())
    layers += [re.escape(name) for name, _ in network.named_modules() if _takes_no_adapter(network, name)]
    return "|".join([rf"(.*\.)?{TOWER}\..*"] * has_tower + layers) or None


def _takes_no_adapter(network: Any, name: str) -> bool:
    """Mamba multiplies by the weight of its dt_proj without calling the layer, so an adapter would do nothing."""
    return name.endswith(".dt_proj") or (network.config.model_type in _MAMBAS and name.endswith(".out_proj"))


def is_tied(network: Any) -> bool:
    output = network.get_output_embeddings()
    return output is not None and unwrapped(output).weight is unwrapped(network.get_input_embeddings()).weight


def _matches(layer: str, target: str) -> bool:
    return f".{layer}".endswith(f".{target}")


def _split_targets(network: Any, targets: list[str]) -> tuple[list[str], list[str]]:
    """Those that name layers, and the experts' matrices that any of them names. Each must match something."""
    adaptable = torch.nn.Linear | Conv1D | torch.nn.Embedding
    layers = [name for name, module in network.named_modules() if isinstance(module, adaptable)]
    layers = [name for name in layers if not _takes_no_adapter(network, name)]
    matrices = [name for name in expert_matrices(network) if not is_in_tower(name)]

    def names_matrix(target: str, name: str) -> bool:
        return _matches(name, target) or _matches(name.rpartition(".")[0], target)

    of_layers = [target for target in targets if target == "all-linear" or any(_matches(n, target) for n in layers)]
    for target in (target for target in targets if target not in of_layers):
        if not any(names_matrix(target, name) for name in matrices):
            leaves = {name.rpartition(".")[2] for name in layers + matrices} | ({"experts"} if matrices else set())
            raise InputError(f"lora.targets: the model has no layer '{target}'. {suggest(target, leaves)}")
    if "all-linear" in of_layers and len(of_layers) > 1:
        raise InputError("lora.targets: all-linear goes only with the experts' weights. Name each layer instead.")
    if of_layers == targets:
        return targets, []
    return of_layers, [name for name in matrices if any(names_matrix(target, name) for target in targets)]


def load_adapter_weights(wrapper: Any, path: str, *, adds_tokens: bool = False) -> dict[str, torch.Tensor]:
    """Loads every tensor, or refuses. Returns those that replace frozen weights of the base, such as its embedding."""
    import peft

    network, saved = wrapper.get_base_model(), _tensors(path)
    if not hasattr(network, "score"):  # a head that this method does not use
        saved = {name: tensor for name, tensor in saved.items() if ".score." not in name}
    if network.get_output_embeddings() is None:
        saved = {name: tensor for name, tensor in saved.items() if not re.search(r"\.(lm_head|embed_out)\.", name)}
    trained, whole = peft.get_peft_model_state_dict(wrapper, save_embedding_layers=False), wrapper.state_dict()
    may_be_new = (".score.", ".trainable_tokens_delta") if adds_tokens else (".score.",)
    if missing := [name for name in trained if name not in saved and not any(part in name for part in may_be_new)]:
        raise InputError(f"The adapter {path} does not fit its base model: it lacks {missing[0]}.")
    places = {name.replace(".default", ""): tensor for name, tensor in whole.items()} | trained
    # Runs of format 2 may have adapted a tower. Text never reached it, so that part changes nothing.
    idle = {name for name in saved.keys() - places.keys() if is_in_tower(name) and ".lora_" in name}
    if not any(saved[name].any() for name in idle if ".lora_B." in name):
        saved = {name: tensor for name, tensor in saved.items() if name not in idle}
    for name, tensor in saved.items():
        if name not in places:
            raise InputError(f"The adapter {path} has weights that its base model has no place for: {name}.")
        if tensor.shape != places[name].shape:
            raise InputError(
                f"The adapter {path} does not fit its base model: {name} has the shape {list(tensor.shape)}, "
                f"not {list(places[name].shape)}."
            )
    # Beside a resized embedding, PEFT stores second copies of some trained tensors. They are in neither mapping.
    changes = {name: tensor for name, tensor in saved.items() if name in whole and name not in trained}
    tensors = {name: saved.get(name, tensor) for name, tensor in trained.items()}
    peft.set_peft_model_state_dict(wrapper, tensors | changes)
    if lost := [name for name, tensor in changes.items() if not torch.equal(whole[name], tensor.to(whole[name]))]:
        raise InputError(
            f"The adapter {path} has its own {lost[0]} and a different output layer, but its base model ties the two. "
            "Name the untied model that it was trained on as base_model_name_or_path, in adapter_config.json."
        )
    return changes


def grown_weights(wrapper: Any) -> dict[str, torch.Tensor]:
    """Frozen weights whose new rows no trained row replaces. Saved with the adapter, or PEFT would draw others."""
    network, found = wrapper.get_base_model(), {}
    for end in end_names(network):
        for name, weight in network.get_submodule(end).named_parameters():
            if not weight.requires_grad and name != "token_adapter.base_layer.weight":
                found[f"base_model.model.{end}.{name}"] = weight.data.clone()
    return found


def merge_adapter(wrapper: Any, when_loaded: Callable[[torch.Tensor, Callable[[], Any]], None] | None = None) -> Any:
    """The plain network. A tied matrix becomes two if the adapter changes its two uses differently.

    `when_loaded` gets each adapted weight with the call that merges it, if weights are still to be read.
    """
    import peft

    network = wrapper.get_base_model()
    for layer in network.modules() if when_loaded else ():
        if when_loaded and isinstance(layer, peft.tuners.lora.LoraLayer):
            weight = getattr(layer.get_base_layer(), getattr(layer, "parameter_name", "weight"))
            layer.merge = partial(_merge_later, when_loaded, weight, layer.merge)
    ends = (network.get_input_embeddings(), network.get_output_embeddings())
    splits = is_tied(network) and any(end is not unwrapped(end) for end in ends)
    if splits:
        output = unwrapped(ends[1])
        output.weight = torch.nn.Parameter(output.weight.data.clone())
    with warnings.catch_warnings(action="ignore"):  # about that tied matrix
        network = wrapper.merge_and_unload()
    if splits:
        embedding, output = network.get_input_embeddings(), network.get_output_embeddings()
        same = torch.equal(embedding.weight, output.weight)
        output.weight = embedding.weight if same else output.weight
        declare_tying(network, same)
    return network


def _merge_later(when_loaded: Any, weight: torch.Tensor, merge: Any, **options: Any) -> None:
    when_loaded(weight, partial(merge, **options))


def declare_tying(network: Any, tied: bool) -> None:
    network.config.tie_word_embeddings = network.config.get_text_config().tie_word_embeddings = tied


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
