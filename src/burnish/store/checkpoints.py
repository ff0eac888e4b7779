"""Reading checkpoints: JSON and safetensors only, so that loading one runs no code."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.schema import FORMAT
from burnish.errors import InputError
from burnish.store.checksums import checksum

MANIFEST, TENSOR = "manifest.json", "$tensor"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def manifest(self) -> dict[str, Any]:
        return json.loads((self.path / MANIFEST).read_text(encoding="utf-8"))

    @property
    def files(self) -> dict[str, str]:
        """The checksums of what Burnish wrote here; none if the manifest is unreadable."""
        try:
            return dict(self.manifest["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return {}

    def damage(self, part: str = "") -> str | None:
        """What is wrong with the files whose names start with `part`, if anything."""
        try:
            version, files = int(self.manifest["format"]), dict(self.manifest["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return f"{MANIFEST} is missing or unreadable"
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, newer than this version reads. Upgrade Burnish.")
        for name, expected in files.items():
            if not name.startswith(part):
                continue
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if checksum(self.path / name) != expected:
                return f"{name} is cut short or altered"
        return None

    def state(self) -> dict[str, Any]:
        from safetensors import safe_open

        def read(name: str) -> Any:
            tensor = tensors.get_tensor(name)
            return tensor.clone() if tensor.numel() < 2**20 else tensor  # a rank copies only its part of a large one

        with safe_open(self.path / "state.safetensors", "pt") as tensors:
            return json.loads(
                (self.path / "state.json").read_text(encoding="utf-8"),
                object_hook=lambda item: read(item[TENSOR]) if TENSOR in item else item,
            )


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first. A folder that only a user's files are left in is none."""
    named = (path for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    found = (Checkpoint(path) for path in named if (path / MANIFEST).exists() or (path / "state.json").exists())
    return sorted(found, key=lambda checkpoint: checkpoint.step)
