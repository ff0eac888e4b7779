"""Post-train language models. See `train`, and `Engine` for a loop of your own. Imports wait until they are needed."""

from collections.abc import Mapping
from importlib import import_module
from os import PathLike
from typing import TYPE_CHECKING, Any

from burnish.errors import BurnishError, InputError, Interrupted

if TYPE_CHECKING:
    from burnish.data.groups import TokenSequence
    from burnish.objectives.terms import Term
    from burnish.training.trainer import Outcome
    from burnish.training.user_engine import Engine

__version__ = "0.1.0"
__all__ = ["BurnishError", "Engine", "InputError", "Interrupted", "Term", "TokenSequence", "train"]
_NEED_TORCH = {"Engine": "training.user_engine", "Term": "objectives.terms", "TokenSequence": "data.groups"}


def train(config: str | PathLike[str] | Mapping[str, Any] | None = None, **keys: Any) -> "Outcome":
    """Trains, or resumes the run in `output`.

    `config` is a YAML, TOML or JSON file, or a mapping; `keys` override it and may be nested or dotted.
    `data` also takes a list of rows or a `datasets` object, and `reward` and `objective` take functions.
    Raises `InputError` for bad input, and `Interrupted` after saving on Ctrl-C or SIGTERM.
    """
    from burnish.compat.adoption import adopt
    from burnish.compat.dialects import any_config
    from burnish.training.start import run_training

    return run_training(adopt(any_config(config, keys=keys)))


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'burnish' has no attribute '{name}'")
    return getattr(import_module(f"burnish.{_NEED_TORCH[name]}"), name)
