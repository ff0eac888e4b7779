"""Which weights are trained."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import Any

from burnish.errors import InputError, suggest
from burnish.model.multimodal import towers_of
from burnish.model.spec import ModelSpec


def set_trainable(network: Any, spec: ModelSpec) -> None:
    """For a model without an adapter."""
    network.requires_grad_(spec.trainable)
    if not spec.trainable:
        return
    for tower in towers_of(network):  # it gets no gradient, and weight decay would still shrink it
        tower.requires_grad_(False)
    if spec.freeze_backbone:
        network.base_model.requires_grad_(False)
        if spec.heads == "both" and not network.get_output_embeddings().weight.requires_grad:
            raise InputError("lm_coef would train nothing: the language head is the frozen embedding. Set it to 0.")
    for name in frozen_names(network, spec.freeze):
        network.get_parameter(name).requires_grad_(False)
    if not any(weight.requires_grad for weight in network.parameters()):
        raise InputError("freeze: the patterns leave no weight to train. Remove one.")


def frozen_names(network: Any, patterns: Iterable[str]) -> set[str]:
    """A pattern is a glob over whole parts of a dotted name, anywhere in it. A tied weight has both its names."""
    names, found = [name for name, _ in network.named_parameters(remove_duplicate=False)], set[str]()
    for pattern in patterns:
        if not (matches := {name for name in names if fnmatchcase(f".{name}.", f"*.{pattern}.*")}):
            parts = {part for name in names for part in name.split(".") if not part.isdigit()}
            example = next((name for name in names if ".0." in name), names[0])
            raise InputError(f"freeze: '{pattern}' matches no weight, such as {example}. {suggest(pattern, parts)}")
        found |= matches
    return found
