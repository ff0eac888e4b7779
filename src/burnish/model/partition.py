"""How a network divides among ranks, worked out from its structure alone."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import gcd
from typing import Any

from torch import nn

from burnish.config.layout import Parallel
from burnish.errors import InputError
from burnish.model.multimodal import is_in_tower
from burnish.model.quantization import packed_weights
from burnish.model.recurrent.probe import is_recurrent

# PyTorch's pipeline schedule holds buffers for every micro-batch that it is given, so it gets this many per stage.
WAVE_PER_STAGE = 4
_SPLIT_DIMS = {"colwise": 0, "rowwise": 1}  # of a linear layer's weight


@dataclass(frozen=True)
class Block:
    """Attention or a feed-forward block: split columns, then split rows, with no talk in between."""

    module: nn.Module
    linears: dict[nn.Module, int]  # and the dimension along which each weight is split


def layers_of(network: Any) -> list[Any]:
    count = getattr(network.config.get_text_config(), "num_hidden_layers", None)
    modules = (module for name, module in network.base_model.named_modules() if not is_in_tower(name))
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return next((list(layers) for layers in lists if len(layers) == count), [])


def layer_configs(text_config: Any) -> list[Any]:
    """One for each layer where they differ, as Gemma 4's heads do."""
    return list(text_config.per_layer_config) if getattr(text_config, "is_heterogeneous", False) else [text_config]


def stage_layers(count: int, stages: int, stage: int) -> range:
    """Earlier stages take the odd layers, since the last has the output layer to compute."""
    each, odd = divmod(count, stages)
    return range(stage * each + min(stage, odd), (stage + 1) * each + min(stage + 1, odd))


def blocks_of(network: Any) -> list[Block]:
    """From the model's own plan. A block that it splits in any other way stays whole on every rank."""
    plan = getattr(network.config.get_text_config(), "base_model_tp_plan", None) or {}
    layers, blocks = layers_of(network), []
    for name, module in network.base_model.named_modules():
        name = name.removeprefix("language_model.")  # the plan is the text model's
        children = {f"{name}.{leaf}": child for leaf, child in module.named_children()}
        styles = {child: style for path, child in children.items() for key, style in plan.items() if _fits(path, key)}
        styles = {child: style for child, style in styles.items() if not style.startswith("replicated")}
        is_mixer = any(isinstance(child, nn.Conv1d) for child in children.values())
        if set(styles.values()) == _SPLIT_DIMS.keys() and module not in layers and not is_mixer:
            blocks.append(Block(module, {child: _SPLIT_DIMS[style] for child, style in styles.items()}))
    return blocks


def _fits(path: str, pattern: str) -> bool:
    return path.count(".") == pattern.count(".") and fnmatchcase(path, pattern)


def split_dims(network: Any) -> dict[nn.Parameter, int]:
    """The weights that tensor parallelism splits. Under LoRA, the half of the adapter that has that dimension."""
    dims: dict[nn.Parameter, int] = {}
    for linear, dim in (item for block in blocks_of(network) for item in block.linears.items()):
        adapters = getattr(linear, "lora_A" if dim else "lora_B", {}).values()
        for layer in (getattr(linear, "base_layer", linear), *adapters):
            dims |= {weight: dim for weight in layer.parameters() if dim < weight.dim()}
    for end in (network.get_input_embeddings(), network.get_output_embeddings()):
        if isinstance(end, nn.Embedding | nn.Linear):
            dims |= dict.fromkeys(end.parameters(), 0)
    return dims


def check_layout(network: Any, path: str, settings: Parallel) -> None:
    text, layers = network.config.get_text_config(), layers_of(network)
    if not layers and settings.divides_weights:
        raise InputError(f"parallel: {path} has no plain list of layers. Use only parallel.data, with shard optimizer.")
    if settings.pipeline > max(1, len(layers)):
        raise InputError(f"parallel.pipeline: {path} has {len(layers)} layers, so it takes 1 to {len(layers)} stages.")
    if settings.tensor == 1:
        return
    if packed_weights(network):
        raise InputError("parallel.tensor cannot split quantised layers. Use shard or pipeline, or remove quantize.")
    blocks = blocks_of(network)
    if not blocks:
        raise InputError(f"parallel.tensor: {path} has no plan that Burnish can split, so it takes only 1.")
    heads = gcd(*(getattr(own, "num_key_value_heads", None) or own.num_attention_heads for own in layer_configs(text)))
    if heads % settings.tensor:
        degrees = ", ".join(str(degree) for degree in range(1, heads + 1) if heads % degree == 0)
        raise InputError(f"parallel.tensor: {path} has {heads} key heads, so it takes the degrees {degrees}.")
    if settings.sequence and not any(hasattr(block.module, "is_causal") for block in blocks):
        raise InputError(f"parallel.sequence: the plan of {path} leaves attention whole. Remove the key.")
    if settings.sequence and is_recurrent(text):
        raise InputError(f"parallel.sequence: the recurrent layers of {path} need every token. Remove the key.")
    adapted = [module for module in network.modules() if hasattr(module, "base_layer")]
    if any(module.lora_variant or any(module.lora_bias.values()) for module in adapted):
        raise InputError("parallel.tensor splits plain LoRA only, not DoRA or biases. Use shard or pipeline instead.")


def refuse_eager_fallback(path: str, reason: str | None) -> None:
    if reason:
        raise InputError(
            f"parallel: {path} takes the eager fallback, because {reason}. "
            "Use parallel.data with any shard, in place of tensor and pipeline."
        )


@dataclass(frozen=True)
class Counts:
    """Parameters on the fullest rank, before any sharding over data."""

    total: int
    trained: int
    ends: int  # outside the layers
    layer: int


def count_share(network: Any, settings: Parallel) -> Counts:
    layers, dims = layers_of(network), split_dims(network) if settings.tensor > 1 else {}
    inner = {weight for layer in layers for weight in layer.parameters()}
    ends = [weight for weight in network.parameters() if weight not in inner]
    embedding, output = network.get_input_embeddings(), network.get_output_embeddings()
    if settings.pipeline > 1 and output is not None and output.weight is not embedding.weight:
        ends = [weight for weight in ends if weight is not output.weight]  # no stage has both
    held = layers[: len(stage_layers(len(layers), settings.pipeline, 0))]
    weights = [*ends, *(weight for layer in held for weight in layer.parameters())]

    def count(some: list[nn.Parameter]) -> int:
        return sum(weight.numel() // (settings.tensor if weight in dims else 1) for weight in some)

    total, trained = count(weights), count([weight for weight in weights if weight.requires_grad])
    return Counts(total, trained, count(ends), (total - count(ends)) // max(1, len(held)))
