"""The `--output` of commands that write one file."""

import os
from pathlib import Path

from burnish.errors import InputError


def output_file(given: Path | None, default: Path) -> Path:
    path = given or default
    if os.path.isdir(path):  # noqa: PTH112 - never raises
        raise InputError(f"--output: {path} is a folder. Name a file, as in --output {path / default.name}")
    return path
