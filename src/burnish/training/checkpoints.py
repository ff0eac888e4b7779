"""Saving and pruning checkpoints, and finding the one to resume from."""

import json
import shutil
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from burnish.config.schema import FORMAT
from burnish.errors import InputError
from burnish.observe.logs import file_mode
from burnish.observe.terminal import logger
from burnish.store.checkpoints import MANIFEST, TENSOR, Checkpoint, list_checkpoints
from burnish.store.checksums import checksum
from burnish.store.files import new_folder, remove_files


def newest_whole(folder: Path) -> Checkpoint | None:
    checkpoints = list_checkpoints(folder)
    for checkpoint in reversed(checkpoints):
        if (damage := checkpoint.damage()) is None:
            return checkpoint
        logger.warning(f"skipping the damaged checkpoint {checkpoint.path}: {damage}.")
    if checkpoints:
        raise InputError(f"Every checkpoint in {folder} is damaged. Restore one, or start again with afresh=true.")
    return None


def save_checkpoint(
    folder: Path, step: int, facts: dict[str, Any], write: Callable[[Path], dict[str, Any]], *, private: bool
) -> Checkpoint:
    """`write` puts files in the draft, and returns the rest of the state, which may hold tensors at any depth.
    `facts` go in the manifest, where they are cheap to read. Every rank takes part."""
    from burnish.parallel.mesh import current_mesh

    ranks, checkpoint = current_mesh().world, Checkpoint(folder / f"step-{step}")
    with ExitStack() as finishing:
        draft = ranks.once(lambda: finishing.enter_context(new_folder(checkpoint.path)))
        state = write(draft)
        ranks.wait()
        names = ranks.once(lambda: _write_state(state, draft, private))
        files = dict(ranks.spread(names, lambda some_names: [(name, checksum(draft / name)) for name in some_names]))
        manifest = json.dumps({"format": FORMAT, **facts, "files": files}, indent=1)
        ranks.once(lambda: (draft / MANIFEST).write_text(manifest))
        ranks.once(lambda: remove_checkpoint(checkpoint, names))  # one of this step that was found damaged
        ranks.once(finishing.close)
    return checkpoint


def _write_state(state: dict[str, Any], draft: Path, private: bool) -> list[str]:
    """Returns the names of all files in the draft."""
    from safetensors.torch import save_file

    tensors: dict[str, Any] = {}

    def set_aside(tensor: Any) -> dict[str, str]:
        name = str(len(tensors))
        # Small tensors may be views of one another, which safetensors refuses.
        tensors[name] = tensor.cpu() if tensor._base is None and tensor.is_contiguous() else tensor.cpu().clone()
        return {TENSOR: name}

    (draft / "state.json").touch(file_mode(private))  # the state may hold prompts and completions
    (draft / "state.json").write_text(json.dumps(state, default=set_aside), encoding="utf-8")
    save_file(tensors, draft / "state.safetensors")
    shutil.copymode(draft / "state.json", draft / "state.safetensors")
    return sorted(path.relative_to(draft).as_posix() for path in draft.rglob("*") if path.is_file())


def prune(folder: Path, step: int, keep: int, best: int | None = None) -> None:
    """Keeps the best, and the newest up to `step`. A later one was found damaged, and stays until it is saved again."""
    checkpoints = [checkpoint for checkpoint in list_checkpoints(folder) if checkpoint.step <= step]
    for checkpoint in checkpoints[:-keep]:
        if checkpoint.step != best:
            remove_checkpoint(checkpoint, checkpoints[-1].files)


def remove_checkpoint(checkpoint: Checkpoint, usual_files: Iterable[str]) -> None:
    """Leaves what a user put there. `usual_files` stand in for a lost manifest."""
    remove_files(checkpoint.path, [*(checkpoint.files or usual_files), MANIFEST])
