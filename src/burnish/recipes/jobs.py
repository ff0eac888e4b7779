"""Training, from a checked config."""

import errno
import os
import shutil
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.errors import BurnishError
from burnish.observe.terminal import muted, note
from burnish.parallel.mesh import current_mesh
from burnish.recipes.base import Recipe
from burnish.recipes.grpo import Grpo
from burnish.recipes.ppo import Ppo
from burnish.recipes.preference import Dpo, Rrhf, StableAlignment
from burnish.recipes.pretrain import Pretrain
from burnish.recipes.ranks import on_ranks
from burnish.recipes.reward import RewardModel
from burnish.recipes.sft import Sft
from burnish.reporting.trackers import check_installed
from burnish.store.result import has_model, run_of
from burnish.training.export import save_base
from burnish.training.inputs import Inputs, refuse_output_in_model
from burnish.training.origin import Origin, evaluation_label, function_digests, has_private_data
from burnish.training.resuming import hold_settings, keep_automatic_choices, refuse_changes, take_prompting
from burnish.training.run_folder import RunFolder
from burnish.training.trainer import Outcome, train

RECIPES: dict[str, type[Recipe[Any]]] = {
    "pretrain": Pretrain,
    "sft": Sft,
    "reward": RewardModel,
    "dpo": Dpo,
    "rrhf": Rrhf,
    "stable_alignment": StableAlignment,
    "ppo": Ppo,
    "grpo": Grpo,
}
_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def build_recipe(config: Config, *, training: bool = True) -> Recipe[Any]:
    if training:
        check_installed(config)
    return RECIPES[config.method](config, training=training)


def run_training(config: Config) -> Outcome:
    with muted(os.environ.get("RANK", "0") != "0"):  # under torchrun, every rank gets here
        folder, saved = _open_folder(config)
    resolved = folder.origin.inputs.resolved(config)
    try:
        return on_ranks(partial(_train, folder), partial(_prepare_training, folder, saved), resolved)
    except BurnishError as error:
        if config.afresh and "same command resumes" in str(error):
            raise type(error)(str(error).replace("same command", "same command without afresh=true")) from error
        raise


def _open_folder(config: Config) -> tuple[RunFolder, Config | None]:
    """Also gives the stored settings, if there is a run to go on with, and fills in `config` from them."""
    refuse_output_in_model(config)
    folder = RunFolder(config.output)
    saved = folder.run_to_continue(config)
    record = folder.record() if saved else None
    if saved and record:
        hold_settings(saved, config, took_from_run="model" in record.kept or bool(run_of(config.model)))
    else:
        take_prompting(config, config.model)
    if saved and saved.model != config.model:  # which says more than that the weights differ
        refuse_changes(saved, saved.model_copy(update={"model": config.model, "output": config.output}))
    inputs = Inputs.find(config, folder.path, record)
    if saved:
        inputs.note_newer_weights()
    origin = Origin(inputs, function_digests(config), private=has_private_data(config))
    return RunFolder(folder.path, origin), saved


def _prepare_training(folder: RunFolder, saved: Config | None, config: Config) -> Recipe[Any]:
    if saved:
        keep_automatic_choices(saved, config)
    current_mesh().world.wait()  # the first rank is about to change the folder
    with ExitStack() as on_failure:
        recipe = on_failure.enter_context(closing(build_recipe(config)))
        if saved:
            refuse_changes(saved, folder.origin.inputs.as_given(config))
        on_failure.pop_all()
    return recipe


def _train(folder: RunFolder, recipe: Recipe[Any]) -> Outcome:
    from safetensors import SafetensorError

    config, hardware = recipe.config, recipe.hardware
    if recipe.held_out is not None:
        folder.origin.evaluated = evaluation_label(config, recipe.held_out.fingerprint)
    with ExitStack() as stack:
        current_mesh().world.once(lambda: stack.enter_context(folder.locked()))
        where = f"{hardware.device}" + f" x {config.parallel.ranks}" * (config.parallel.ranks > 1)
        note(
            f"{config.method}: {len(recipe.data)} records, {recipe.total_steps} steps, {hardware.precision} on {where}"
        )
        try:
            outcome = train(recipe, folder)
            if config.lora and config.lora.save_base:
                current_mesh().world.once(lambda: _save_base(recipe, folder))
            return outcome
        except (OSError, SafetensorError) as error:
            if isinstance(error, OSError) and not _is_failed_write(error, folder.path):
                raise
            raise BurnishError(f"Writing to {folder.path} failed: {error}. Earlier checkpoints are whole.") from error


def _save_base(recipe: Recipe[Any], folder: RunFolder) -> None:
    if not has_model(folder.path / "base"):
        with folder.replacing("base") as draft:
            save_base(recipe.info, draft)


def _is_failed_write(error: OSError, folder: Path) -> bool:
    """As opposed to, say, a file that a user's objective misses. A write to an open file fails without a name."""
    if names := [Path(name) for name in (error.filename, error.filename2) if isinstance(name, str | Path)]:
        return any(name.resolve().is_relative_to(folder.resolve()) for name in names)
    return error.errno in _DISK_FAULTS or isinstance(error, shutil.Error)
