"""From another tool's file or command line to a Burnish config. Nothing here opens a model or data.

A dialect has `stage_of(command)`, `keys_of(stage)`, `translate(job, stage)`, and `TABLES` for its page in the docs.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.compat import bmtrain, colossalchat, paddlenlp, safe_rlhf
from burnish.compat.commands import CONFIG_KINDS, read_command, read_settings
from burnish.compat.flags import split_flags
from burnish.compat.overrides import to_config
from burnish.compat.table import Job, count
from burnish.config.loading import load_config
from burnish.config.schema import Config
from burnish.errors import InputError, suggest

DIALECTS: dict[str, Any] = {
    "paddlenlp": paddlenlp,
    "safe-rlhf": safe_rlhf,
    "bmtrain": bmtrain,
    "colossalchat": colossalchat,
}
_DEVICES = count("--devices", None, "")
_DATA_KEYS = {"train_datasets", "train_dataset_path", "dataset_name_or_path", "input_dir"}


def read_job(dialect: str, words: Sequence[str], devices: int | None = None) -> tuple[Job, list[str]]:
    """The translated job, and the Burnish overrides that followed it."""
    if dialect not in DIALECTS:
        raise InputError(f"from: '{dialect}' is no dialect. {suggest(dialect, DIALECTS)}")
    module, command = DIALECTS[dialect], read_command(words)
    try:
        stage = module.stage_of(command)
        table = module.keys_of(stage)
        flags, overrides = split_flags(command.words, [*table, _DEVICES])
        devices = next((_DEVICES.convert(value) for name, value in flags if name == _DEVICES.name), devices)
        values = [*command.settings.items(), *(flag for flag in flags if flag[0] != _DEVICES.name)]
        job = Job.of(table, values, devices or command.devices)
        module.translate(job, stage)
    except InputError as error:
        raise InputError(f"{command.file}: {error}" if command.file else str(error)) from error
    if command.wiring:
        job.differ(f"No effect here (Burnish starts its own processes): {', '.join(command.wiring)}.")
    return job, overrides


def any_config(
    base: Any, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None, *, training: bool = True
) -> Config:
    """As `load_config`, but a file may be PaddleNLP's or Safe-RLHF's."""
    if (dialect := _dialect_of(base)) is None:
        return load_config(base, overrides, keys, training=training)
    job, overrides = read_job(dialect, [str(Path(base).absolute() if "=" in str(base) else base), *overrides])
    if training and not job.trains:
        raise InputError(f"{base}: do_train is off. Turn it on, or run: burnish from {dialect} {base}")
    return to_config(job, overrides, keys)


def _dialect_of(file: Any) -> str | None:
    """Of a file that is not Burnish's own. The two tools share names, so it is the one that knows more of them."""
    if not str(file).lower().endswith(CONFIG_KINDS) or not Path(file).is_file():
        return None
    names = read_settings(Path(file)).keys()
    if "model" in names or not names & {"model_name_or_path", "actor_model_name_or_path"}:
        return None
    if not str(file).lower().endswith(".json") and not names & _DATA_KEYS:  # many other tools' YAML names a model so
        return None

    def known(dialect: str) -> int:
        keys = (key for table in DIALECTS[dialect].TABLES.values() for key in table)
        return len(names & {name for key in keys for name in (key.name, key.also)})

    likelier_first = ("paddlenlp", "safe-rlhf") if "actor_model_name_or_path" in names else ("safe-rlhf", "paddlenlp")
    return max(likelier_first, key=known)
