"""What a run's name stands for: its best or newest whole weights, and for an adapter the base that it trained on."""

import json
from contextlib import suppress
from pathlib import Path

from burnish.config.schema import Config
from burnish.config.text import cache_home
from burnish.errors import InputError
from burnish.observe.terminal import logger
from burnish.store.checkpoints import Checkpoint, list_checkpoints
from burnish.store.checksums import has_checksum, weights_checksum
from burnish.store.record import RECORD, Record, saved_config
from burnish.store.upgrade import infer_record

INPUTS = "inputs"  # where a run keeps the weights that it took from other runs
BASE_CHECKSUM = "base_checksum.json"  # beside an adapter


def read_record(run: Path) -> Record:
    if not (run / RECORD).is_file():
        return infer_record(run)
    try:
        return Record(**json.loads((run / RECORD).read_text(encoding="utf-8")))
    except (ValueError, TypeError) as error:
        raise InputError(f"{run / RECORD} is damaged, or from a newer Burnish. Restore it, or upgrade.") from error


def has_model(folder: Path) -> bool:
    return (folder / "config.json").is_file() or (folder / "adapter_config.json").is_file()


def is_run(folder: Path) -> bool:
    """A model from elsewhere may have a config.yaml of its own."""
    return (not has_model(folder) or (folder / "checkpoints").is_dir()) and saved_config(folder) is not None


def run_of(name: str | Path) -> Path | None:
    """The run that `name` is, or whose result or checkpoint it is."""
    path = Path(name).resolve()
    for run in (path, *path.parents[:3]) if path.is_dir() else ():
        inside = path == run or path.relative_to(run).parts[0] in ("model", "checkpoints")
        if inside and is_run(run):
            return run
    return None


def config_of_run(name: str | Path) -> Config | None:
    run = run_of(name)
    return saved_config(run) if run else None


def result_in(folder: Path) -> Path | None:
    """The model that a run or a checkpoint stands for. A lost optimizer file costs no weights."""
    if Checkpoint(folder).files and (folder / "model").is_dir():
        if damage := Checkpoint(folder).damage("model/"):
            raise InputError(f"The checkpoint {folder} is damaged: {damage}. Name another one.")
        return folder / "model"
    if not is_run(folder):
        return None
    record, checkpoints = read_record(folder), list_checkpoints(folder / "checkpoints")
    if record.step and record.ended and all(checkpoint.step <= record.ended for checkpoint in checkpoints):
        checkpoints = [checkpoint for checkpoint in checkpoints if checkpoint.step <= record.step]  # it chose its best
    for checkpoint in reversed(checkpoints):
        if checkpoint.step < (record.step or 0) and _has_whole_result(folder, record):
            break
        if (damage := checkpoint.damage("model/")) is None:
            return checkpoint.path / "model"
        logger.warning(f"skipping the damaged checkpoint {checkpoint.path}: {damage}.")
    if not has_model(folder / "model"):
        raise InputError(f"The run {folder} has saved no whole weights. Resume it, or name another model.")
    return folder / "model"


def _has_whole_result(run: Path, record: Record) -> bool:
    files = record.files.get("model", {})
    weights = (name for name in files if name.endswith(".safetensors"))
    return has_model(run / "model") and all(has_checksum(run / "model" / name, files[name]) for name in weights)


def base_of(adapter: str | Path, named: str) -> str:
    """Where the base is that an adapter names. A run that has moved took its `inputs/` along.

    An export has only the base's name. It is looked for here, beside the adapter, and where it was at the export.
    """
    stamp = Path(adapter, BASE_CHECKSUM)
    if not stamp.is_file() or not (Path(named).is_absolute() or Path(named).exists() or named.startswith("./")):
        return named
    expected = json.loads(stamp.read_text(encoding="utf-8"))["weights"]
    nearby = [parent / INPUTS / Path(named).name for parent in Path(adapter).resolve().parents[:3]]
    for place in (*nearby, Path(named), Path(adapter).resolve().parent / named, _remembered(expected).resolve()):
        if place.is_dir() and weights_checksum(place) == expected:
            return str(place)
    raise InputError(
        f"{named} no longer has the weights that the adapter {adapter} was trained on. "
        "Restore them, or export the adapter and write their new place in its adapter_config.json."
    )


def remember_base(base: Path) -> None:
    link = _remembered(weights_checksum(base))
    with suppress(OSError):  # without a cache, the base must lie beside the adapter
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(base.resolve())


def _remembered(weights: str) -> Path:
    return cache_home() / "bases" / Path(weights).name
