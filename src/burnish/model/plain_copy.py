"""A second network on the same weights, which runs as Transformers wrote it."""

import copy
from typing import Any

import transformers
from torch import nn


def plain_copy(network: nn.Module) -> Any:
    """Its modules and configs are its own, with eager attention and without methods that were set on an instance."""
    copies: dict[int, Any] = {}

    def copied(value: Any) -> Any:
        if isinstance(value, transformers.PreTrainedConfig):
            config = copy.deepcopy(value, copies)
            config._attn_implementation = "eager"
            return config
        if not isinstance(value, nn.Module):
            return copy.copy(value) if isinstance(value, dict) else value
        if id(value) not in copies:
            module = copies[id(value)] = object.__new__(type(value))
            own = {name: item for name, item in vars(value).items() if not _is_patch(value, name)}
            vars(module).update({name: copied(item) for name, item in own.items()})
            module._modules.update({name: copied(child) for name, child in value._modules.items()})
        return copies[id(value)]

    return copied(network)


def _is_patch(module: nn.Module, name: str) -> bool:
    return callable(vars(module)[name]) and callable(getattr(type(module), name, None))
