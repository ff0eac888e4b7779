"""The Python entry point. Imports wait until the call, so `import burnish` is instant."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.training.trainer import Outcome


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
