"""Checkpoints: JSON and safetensors only, so that loading one runs no code."""

import json
import re
import zlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.schema import FORMAT
from burnish.errors import InputError
from burnish.observe.terminal import note
from burnish.training.files import new_folder, remove_folder

_MANIFEST, _TENSOR = "manifest.json", "$tensor"


@dataclass(frozen=True)
class Checkpoint:
    path: Path

    @property
    def step(self) -> int:
        return int(self.path.name.removeprefix("step-"))

    @property
    def manifest(self) -> dict[str, Any]:
        return json.loads((self.path / _MANIFEST).read_text(encoding="utf-8"))

    def damage(self) -> str | None:
        """What is wrong with it, if anything."""
        try:
            version, files = int(self.manifest["format"]), dict(self.manifest["files"])
        except (OSError, ValueError, KeyError, TypeError):
            return f"{_MANIFEST} is missing or unreadable"
        if version > FORMAT:
            raise InputError(f"{self.path} has format {version}, newer than this version reads. Upgrade Burnish.")
        for name, expected in files.items():
            if not (self.path / name).is_file():
                return f"{name} is missing"
            if _checksum(self.path / name) != expected:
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
                object_hook=lambda item: read(item[_TENSOR]) if _TENSOR in item else item,
            )


def list_checkpoints(folder: Path) -> list[Checkpoint]:
    """Oldest first."""
    found = (Checkpoint(path) for path in folder.glob("step-*") if re.fullmatch(r"step-[0-9]+", path.name))
    return sorted(found, key=lambda checkpoint: checkpoint.step)


def newest_whole(folder: Path) -> Checkpoint | None:
    checkpoints = list_checkpoints(folder)
    for checkpoint in reversed(checkpoints):
        if (damage := checkpoint.damage()) is None:
            return checkpoint
        note(f"Warning: skipping the damaged checkpoint {checkpoint.path}: {damage}.")
    if checkpoints:
        raise InputError(f"Every checkpoint in {folder} is damaged. Restore one, or choose another output.")
    return None


def save_checkpoint(
    folder: Path, step: int, facts: dict[str, Any], write: Callable[[Path], dict[str, Any]]
) -> Checkpoint:
    """`write` puts files in the draft, and returns the rest of the state, which may hold tensors at any depth.
    `facts` go in the manifest, where they are cheap to read. Every rank takes part."""
    from burnish.parallel.mesh import current_mesh

    ranks = current_mesh().world
    with ExitStack() as finishing:
        draft = ranks.once(lambda: finishing.enter_context(new_folder(folder / f"step-{step}")))
        state = write(draft)
        ranks.wait()
        names = ranks.once(lambda: _write_state(state, draft))
        files = dict(ranks.spread(names, lambda own: [(name, _checksum(draft / name)) for name in own]))
        ranks.once(
            lambda: (draft / _MANIFEST).write_text(json.dumps({"format": FORMAT, **facts, "files": files}, indent=1))
        )
        ranks.once(finishing.close)
    return Checkpoint(folder / f"step-{step}")


def _write_state(state: dict[str, Any], draft: Path) -> list[str]:
    """Returns the names of all files in the draft."""
    from safetensors.torch import save_file

    tensors: dict[str, Any] = {}

    def set_aside(tensor: Any) -> dict[str, str]:
        name = str(len(tensors))
        # Small tensors may be views of one another, which safetensors refuses.
        tensors[name] = tensor.cpu() if tensor._base is None and tensor.is_contiguous() else tensor.cpu().clone()
        return {_TENSOR: name}

    (draft / "state.json").write_text(json.dumps(state, default=set_aside), encoding="utf-8")
    save_file(tensors, draft / "state.safetensors")
    return sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())


def prune(folder: Path, step: int, keep: int) -> None:
    """Keeps the newest up to `step`. Any later one was found damaged, and stays until its step is saved again."""
    for checkpoint in [checkpoint for checkpoint in list_checkpoints(folder) if checkpoint.step <= step][:-keep]:
        remove_folder(checkpoint.path)


def _checksum(path: Path) -> str:
    value = 0
    with path.open("rb") as file:
        while block := file.read(2**22):
            value = zlib.crc32(block, value)
    return f"{path.stat().st_size}:{value:08x}"
