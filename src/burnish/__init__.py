"""Post-train language models. See `train`, and `Engine` for a loop of your own. Imports wait until they are needed."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from burnish.api import evaluate, export, generate, train
from burnish.env import Env, Step
from burnish.errors import BurnishError, InputError, Interrupted

if TYPE_CHECKING:
    from burnish.data.groups import TokenSequence
    from burnish.objectives.terms import Term
    from burnish.training.user_engine import Engine

__version__ = "0.1.0"
__all__ = [
    "BurnishError",
    "Engine",
    "Env",
    "InputError",
    "Interrupted",
    "Step",
    "Term",
    "TokenSequence",
    "evaluate",
    "export",
    "generate",
    "train",
]
_NEED_TORCH = {"Engine": "training.user_engine", "Term": "objectives.terms", "TokenSequence": "data.groups"}


def __getattr__(name: str) -> Any:
    if name not in _NEED_TORCH:
        raise AttributeError(f"module 'burnish' has no attribute '{name}'")
    return getattr(import_module(f"burnish.{_NEED_TORCH[name]}"), name)
