"""One file for each method, named as the method is. `interface` says what its class must have."""

from importlib import import_module
from typing import Any


def algorithm_of(method: str) -> Any:
    """The class of `method: stable_alignment` is `stable_alignment.StableAlignment`."""
    return getattr(import_module(f"{__name__}.{method}"), method.title().replace("_", ""))
