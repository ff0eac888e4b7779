"""From another tool's file or command line to a Burnish config. Nothing here opens a model or data."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.compat import bmtrain, colossalchat, paddlenlp, safe_rlhf
from burnish.compat.bmtrain_keys import keys_of
from burnish.compat.flags import split_flags
from burnish.compat.specs import read_spec
from burnish.compat.table import Job, count
from burnish.config.fields import as_list
from burnish.config.loading import flatten, load_config, merge, parse_overrides
from burnish.config.schema import Config
from burnish.config.text import read_text
from burnish.errors import InputError, suggest
from burnish.observe.terminal import note

DIALECTS: dict[str, Any] = {
    "paddlenlp": paddlenlp,
    "safe-rlhf": safe_rlhf,
    "bmtrain": bmtrain,
    "colossalchat": colossalchat,
}
_DEVICES = count("--devices", None, "")
_TELLING_KEYS = {"actor_model_name_or_path": "paddlenlp", "model_name_or_path": "safe-rlhf"}


def read_job(dialect: str, words: Sequence[str], devices: int | None = None) -> tuple[Job, list[str]]:
    """The translated job, and the Burnish overrides that followed it."""
    if dialect not in DIALECTS:
        raise InputError(f"from: '{dialect}' is no dialect. {suggest(dialect, DIALECTS)}")
    if dialect != "colossalchat" and not words:
        raise InputError(f"from {dialect} needs {'a stage' if dialect == 'bmtrain' else 'a JSON file'}.")
    module, first = DIALECTS[dialect], [] if dialect == "colossalchat" else words[:1]
    table = keys_of(words[0]) if dialect == "bmtrain" else module.KEYS
    values, overrides = split_flags(words[len(first) :], [*table, _DEVICES])
    devices = next((_DEVICES.convert(value) for name, value in values if name == _DEVICES.name), devices)
    values = [(name, value) for name, value in values if name != _DEVICES.name]
    from_file = dialect in _TELLING_KEYS.values()
    try:
        job = Job.of(table, [*(_read_json(Path(words[0])).items() if from_file else ()), *values], devices)
        module.translate(job, *([] if from_file else first))
    except InputError as error:
        raise InputError(f"{words[0]}: {error}" if from_file and words[0] not in str(error) else str(error)) from error
    return job, overrides


def to_config(job: Job, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None) -> Config:
    own = flatten(merge(parse_overrides(overrides), keys or {}))
    if missing := [name for name in job.required if name not in job.keys and not any(k.startswith(name) for k in own)]:
        needed = missing[0]
        sources = [key.name for key in job.table.values() if needed in key.becomes.split()]
        raise InputError(
            f"The job names no {needed}. Give {' and '.join(sources[: 1 + (needed == 'model')])}, or add {needed}=..."
        )
    carried = {**(keys or {}), **_relocated_data(job, own), **_relocated_links(job, own)}
    config = load_config(_without_conflicts(dict(job.keys), own), overrides, carried, training=job.trains)
    for line in job.summary():
        note(line)
    return config


def _relocated_data(job: Job, overrides: dict[str, Any]) -> dict[str, Any]:
    """Where an override gives only another place, the data there is still read as the job says."""
    relocated = {}
    columns = {name: theirs for name, theirs in job.columns.items() if f"columns.{name}" not in overrides}
    for key in ("data", "eval_data", "ptx.data"):
        if not isinstance(path := overrides.get(key), str | Path) or str(path).startswith("task:"):
            continue
        first = as_list(job.keys.get(key) or [{}])[0]
        source = first if isinstance(first, dict) else {"path": first}
        kept = {name: source[name] for name in ("unique", "separator") if name in source}
        kept |= {"columns": columns} if columns and key != "ptx.data" else {}
        if (spec := read_spec("bmtrain", source.get("path"))) and Path(path).exists():
            kept["path"] = bmtrain.data_path(**spec | {"path": str(path)})
        if kept:
            relocated[key] = [{"path": path, **kept}]
    return relocated


def _relocated_links(job: Job, overrides: dict[str, Any]) -> dict[str, Any]:
    """Links inside the job's output folder follow it to another, and are left out where that is the default."""
    if "output" not in overrides or "output" not in job.keys or "log.links" in overrides:
        return {}
    old, links = Path(job.keys["output"]), job.keys.get("log.links", [])
    inside = [link for link in links if Path(link["at"]).is_relative_to(old)]
    outside = [link for link in links if link not in inside]
    if not (output := overrides["output"]) or not isinstance(output, str | Path):
        return {"log.links": outside}
    rebased = [{**link, "at": Path(output, Path(link["at"]).relative_to(old))} for link in inside]
    return {"log.links": rebased + outside}


def _without_conflicts(keys: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    """Drops or lowers what the job set only for the sake of something that is overridden."""
    dependants = {
        ("rollout.workers", "0"): ("rollout.tensor", "rollout.max_staleness"),
        ("parallel.tensor", "1"): ("parallel.sequence",),
        ("eval_data", "None"): ("eval.every", "eval.every_epochs", "eval.temperature"),
    }
    dropped = {
        key
        for (name, value), own in dependants.items()
        if name in overrides and str(overrides[name]) == value
        for key in own
    }
    dropped |= {"batch_tokens"} if "batch_size" in overrides else set()
    if "wandb" not in as_list(overrides.get("log.trackers", "wandb")):
        dropped |= {"log.project", "log.name", "log.group"}
    if str(limit := overrides.get("rollout.max_new_tokens")).isdecimal():
        keys |= {
            key: min(keys[key], int(str(limit)))
            for key in ("rollout.min_new_tokens", "rl.length_buffer")
            if key in keys
        }
    return {key: value for key, value in keys.items() if key not in dropped}


def any_config(
    base: Any, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None, *, training: bool = True
) -> Config:
    """As `load_config`, but a JSON file may be in either dialect."""
    if (dialect := _dialect_of(base)) is None:
        return load_config(base, overrides, keys, training=training)
    job, overrides = read_job(dialect, [str(base), *overrides])
    if training and not job.trains:
        raise InputError(f"{base}: do_train is off. Turn it on, or run: burnish from {dialect} {base}")
    return to_config(job, overrides, keys)


def _dialect_of(file: Any) -> str | None:
    """Of a JSON file that is not Burnish's own."""
    if not str(file).lower().endswith(".json") or not Path(file).is_file():
        return None
    values = _read_json(Path(file))
    return None if "model" in values else next((name for key, name in _TELLING_KEYS.items() if key in values), None)


def _read_json(file: Path) -> dict[str, Any]:
    try:
        values = json.loads(read_text(file))
    except (ValueError, RecursionError) as error:
        raise InputError(str(error) if isinstance(error, InputError) else f"{file}: {error}") from error
    if not isinstance(values, dict):
        raise InputError(f"{file}: expected one JSON object of settings.")
    return values
