"""A translated job and the user's own overrides, as one config."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from burnish.compat import bmtrain
from burnish.compat.specs import read_spec
from burnish.compat.table import Job
from burnish.config.fields import as_list
from burnish.config.loading import flatten, load_config, merge, parse_overrides
from burnish.config.schema import Config
from burnish.errors import InputError
from burnish.observe.terminal import logger


def to_config(job: Job, overrides: Sequence[str] = (), keys: Mapping[str, Any] | None = None) -> Config:
    given = flatten(merge(parse_overrides(overrides), keys or {}))
    missing = (name for name in job.required if name not in job.keys and not any(key.startswith(name) for key in given))
    if needed := next(missing, None):
        sources = [key.name for key in job.table.values() if needed in key.becomes.split()]
        give = " and ".join(sources[: 1 + (needed == "model" and sources[0].startswith("--"))])
        raise InputError(job.required[needed] or f"The job names no {needed}. Give {give}, or add {needed}=...")
    carried = {**(keys or {}), **_relocated_data(job, given), **_relocated_links(job, given)}
    config = load_config(_without_conflicts(dict(job.keys), given), overrides, carried, training=job.trains)
    for line in job.summary():
        logger.info(line)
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
    dropped = {"batch_tokens"} if "batch_size" in overrides else set()
    for (name, value), needless in dependants.items():
        if name in overrides and str(overrides[name]) == value:
            dropped.update(needless)
    if "wandb" not in as_list(overrides.get("log.trackers", "wandb")):
        dropped |= {"log.project", "log.name", "log.group"}
    if str(limit := overrides.get("rollout.max_new_tokens")).isdecimal():
        for key in keys.keys() & {"rollout.min_new_tokens", "rl.length_buffer"}:
            keys[key] = min(keys[key], int(str(limit)))
    return {key: value for key, value in keys.items() if key not in dropped}
