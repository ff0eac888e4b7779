"""Gradient checkpointing trades computation in the backward pass for memory."""

from collections.abc import Callable
from contextvars import copy_context
from functools import partial
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from burnish.errors import InputError
from burnish.model.experts import experts_of


def checkpoint_layers(network: Any, layers: list[Any] | None = None) -> None:
    """Keeps only each layer's input. Transformers' own switch needs training mode, which turns dropout on."""
    names = network._no_split_modules or ()
    marked = (m for m in network.modules() if isinstance(m, GradientCheckpointingLayer) or type(m).__name__ in names)
    layers = layers or list(marked)
    if not layers:
        raise InputError("recompute: this model does not mark its layers. Set recompute=false.")
    for layer in layers:
        layer.forward = partial(_checkpointed_layer, layer.forward)


def _checkpointed_layer(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The second pass gets the first one's context variables, in which recurrent layers find their tree."""
    return checkpointed(partial(copy_context().run, forward), *arguments, **keywords)


def checkpoint_adapted_experts(network: Any) -> None:
    """PEFT adds an adapter to a copy of all the experts' weights, which the backward pass would keep for each layer."""
    for name in experts_of(network):
        outermost, is_adapted, _ = name.partition(".base_layer")
        if is_adapted:
            wrapper = network.get_submodule(outermost)
            wrapper.forward = partial(checkpointed, wrapper.forward)


def checkpointed(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*arguments, **keywords)
    return checkpoint(partial(forward, **keywords), *arguments, use_reentrant=False)
