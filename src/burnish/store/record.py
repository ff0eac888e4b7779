"""What a run wrote and what it was made from, beside its settings."""

from dataclasses import dataclass, field
from pathlib import Path

from burnish.config.files import read_config_file
from burnish.config.loading import validate
from burnish.config.schema import Config

RECORD = "burnish.json"


@dataclass
class Record:
    step: int | None = None  # of `model/`, while that is whole
    ended: int | None = None  # the step at which the run ended, if `model/` is of an earlier and better one
    precision: str = "fp32"  # of `model/`
    # What Burnish wrote in `model/` and `base/`, by folder and name. Without a checksum, the name alone tells.
    files: dict[str, dict[str, str | None]] = field(default_factory=dict)
    weights: dict[str, str] = field(default_factory=dict)  # checksums, by the key that names the model
    kept: dict[str, str] = field(default_factory=dict)  # folders under `inputs/`, by the same keys
    functions: dict[str, str] = field(default_factory=dict)  # digests, by key


def saved_config(run: Path) -> Config | None:
    file = run / "config.yaml"
    if not file.is_file() or "format" not in (values := read_config_file(file)):
        return None
    return validate(Config, values, file)
