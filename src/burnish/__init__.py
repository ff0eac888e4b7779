"""Post-train language models. See `train`."""

from burnish.api import train
from burnish.errors import BurnishError, InputError, Interrupted

__version__ = "0.1.0"
__all__ = ["BurnishError", "InputError", "Interrupted", "train"]
