"""Training, from a checked config."""

import errno
import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from burnish.config.schema import Config
from burnish.errors import BurnishError, InputError
from burnish.model.networks import pretrained_network
from burnish.model.saving import save_network
from burnish.observe.terminal import logger, muted
from burnish.parallel.mesh import current_mesh
from burnish.store.result import has_model, run_of
from burnish.training.inputs import Inputs, refuse_output_in_model
from burnish.training.job import Job
from burnish.training.origin import Origin, evaluation_label, function_digests, has_private_data
from burnish.training.ranks import on_ranks
from burnish.training.resuming import prompted_as, refuse_changes, with_earlier_choices, with_stored_settings
from burnish.training.run_folder import RunFolder
from burnish.training.trainer import Outcome, train

_DISK_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EIO)


def run_training(config: Config, callbacks: Sequence[Any] = ()) -> Outcome:
    with muted(os.environ.get("RANK", "0") != "0"):  # under torchrun, every rank gets here
        config, folder, saved = _open_folder(config)
    resolved = folder.origin.inputs.resolved(config)
    try:
        return on_ranks(partial(_train, folder, callbacks), partial(_prepare_training, folder, saved), resolved)
    except BurnishError as error:
        if config.afresh and "same command resumes" in str(error):
            raise type(error)(str(error).replace("same command", "same command without afresh=true")) from error
        raise


def _open_folder(config: Config) -> tuple[Config, RunFolder, Config | None]:
    """If there is a run to go on with, its stored settings come last, and have filled in the config."""
    refuse_output_in_model(config)
    folder = RunFolder(config.output)
    saved = folder.run_to_continue(config)
    record = folder.record() if saved else None
    if saved and record:
        config = with_stored_settings(config, saved, took_from_run="model" in record.kept or bool(run_of(config.model)))
    else:
        config = prompted_as(config, config.model)
    if saved and saved.model != config.model:  # which says more than that the weights differ
        refuse_changes(saved, saved.updated({"model": config.model, "output": config.output}))
    inputs = Inputs.find(config, folder.path, record)
    if saved:
        inputs.note_newer_weights()
    origin = Origin(inputs, function_digests(config), private=has_private_data(config))
    return config, RunFolder(folder.path, origin), saved


def _prepare_training(folder: RunFolder, saved: Config | None, config: Config) -> Job:
    current_mesh().world.wait()  # the first rank is about to change the folder
    with ExitStack() as on_failure:
        job = on_failure.enter_context(Job(with_earlier_choices(config, saved) if saved else config))
        if saved:
            refuse_changes(saved, folder.origin.inputs.as_given(job.config))
        if job.plan.refusal:
            raise InputError(job.plan.refusal)
        on_failure.pop_all()
    return job


def _train(folder: RunFolder, callbacks: Sequence[Any], job: Job) -> Outcome:
    config, hardware = job.config, job.plan.hardware
    if job.held_out is not None:
        folder.origin.evaluated = evaluation_label(config, job.held_out.fingerprint)
    with ExitStack() as stack:
        current_mesh().world.once(lambda: stack.enter_context(folder.locked()))
        where = f"{hardware.precision} on {hardware.device}"
        ranks = f" x {config.parallel.ranks}" if config.parallel.ranks > 1 else ""
        logger.info(f"{config.method}: {len(job.data)} records, {job.total_steps} steps, {where}{ranks}")
        if job.plan.memory.is_gpu:
            logger.info(job.plan.summary())
        try:
            outcome = train(job, folder, callbacks)
            if config.lora and config.lora.save_base:
                current_mesh().world.once(lambda: _save_base(job, folder))
            return outcome
        except (OSError, SafetensorError) as error:
            if isinstance(error, OSError) and not _is_failed_write(error, folder.path):
                raise
            raise BurnishError(f"Writing to {folder.path} failed: {error}. Earlier checkpoints are whole.") from error


def _save_base(job: Job, folder: RunFolder) -> None:
    """The model under an adapter, so that the run folder holds all that the adapter needs."""
    if not has_model(folder.path / "base"):
        base = replace(job.policy, spec=replace(job.policy.spec, heads="language"))
        with folder.replacing("base") as draft:
            save_network(pretrained_network(base, torch.float32)[0], job.policy, draft)


def _is_failed_write(error: OSError, folder: Path) -> bool:
    """As opposed to, say, a file that a user's objective misses. A write to an open file fails without a name."""
    if names := [Path(name) for name in (error.filename, error.filename2) if isinstance(name, str | Path)]:
        return any(name.resolve().is_relative_to(folder.resolve()) for name in names)
    return error.errno in _DISK_FAULTS or isinstance(error, shutil.Error)
