"""A run or a checkpoint to a plain Hugging Face folder."""

from pathlib import Path

from burnish.errors import InputError
from burnish.observe.terminal import note
from burnish.training.checkpoints import Checkpoint, copy_model, list_checkpoints, newest_whole
from burnish.training.run_folder import RunFolder


def export(source: Path, target: Path) -> None:
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder. Choose another, so that nothing is overwritten.")
    model = _model_in(source)
    if target.resolve().is_relative_to(model.resolve()):
        raise InputError(f"{target} is inside the model. Choose a folder outside it.")
    copy_model(model, target.resolve())


def _model_in(source: Path) -> Path:
    run = RunFolder(source)
    if list_checkpoints(run.checkpoints) and (checkpoint := newest_whole(run.checkpoints)):
        note(f"Exporting step {checkpoint.step}.")
        return checkpoint.path / "model"
    if run.config_file.is_file() and run.model.is_dir():
        return run.model
    if not run.model.is_dir():
        raise InputError(f"{source} is neither a run with a checkpoint nor a checkpoint.")
    if damage := Checkpoint(source).damage():
        raise InputError(f"The checkpoint {source} is damaged: {damage}. Export another one.")
    return run.model
