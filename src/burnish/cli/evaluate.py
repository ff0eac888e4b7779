"""The settings of `burnish eval`: those given, over those of the run that is evaluated."""

import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from burnish.compat.adoption import adopt
from burnish.compat.dialects import any_config
from burnish.config.files import read_config_file
from burnish.config.functions import IN_MEMORY
from burnish.config.loading import flatten, load_config, merge, parse_overrides
from burnish.config.methods import KEY_METHODS, METHOD_SECTIONS
from burnish.config.schema import Config
from burnish.config.sources import DataSource
from burnish.observe.terminal import logger
from burnish.store.result import INPUTS, has_model, read_record, run_of
from burnish.training.inputs import model_names, with_models
from burnish.training.resuming import PROMPTING

_ROWS = ("data", "eval_data", "eval.split", "eval.limit")
# What decides the figures. The rest of a run's settings are for training, or for its machine.
_DECISIVE = (
    *("method", "data", "eval_data", "eval", "columns", "chat_template", "template_date", "max_length", "overlong"),
    *("seed", "precision", "objective", "reward", "safety", "lm_coef", "reward_model", *METHOD_SECTIONS),
    *("teacher", "quantize"),
    *("rollout.max_new_tokens", "rollout.min_new_tokens", "rollout.max_prompt_tokens"),
    *("tools", "env", "agent", "rollout.max_turns", "rollout.tool_timeout", "rollout.max_result_chars"),
    *("rollout.temperature", "rollout.top_p", "rollout.top_k", "rollout.repetition_penalty"),
)
_MACHINE = (
    *("device", "parallel", "cluster", "forward", "trust_remote_code"),
    *(f"rollout.{key}" for key in ("engine", "workers", "tensor", "timeout", "python", "allow_long", "gpu_share")),
    *("rollout.concurrency", "sandbox"),
)
_SANDBOX_LIMITS = tuple(f"sandbox.{key}" for key in ("timeout", "memory_mb", "processes", "output_kb", "disk_mb"))
_RUNS_CODE_OR_CALLS_OUT = re.compile(r"(judge:)?https?://.*|.*\.py:\w+", re.IGNORECASE | re.DOTALL)


def evaluation_config(first: str | None, overrides: list[str], objects: Mapping[str, Any] | None = None) -> Config:
    """`first` is a config file, a run, a checkpoint or a model's folder. `objects` are keys from Python."""
    typed = parse_overrides([word for word in overrides if re.match(r"\w[\w.]*=", word)]) | dict(objects or {})
    folder = first if first and (run_of(first) or has_model(Path(first))) else None
    file = None if folder else first
    written = read_config_file(Path(file)) if file else {}
    keys = _rows_typed(typed) | dict(objects or {})
    if any(str(key).partition(".")[0] not in Config.model_fields for key in written):  # another tool's, or a typo
        return adopt(any_config(file, overrides, keys, training=False))
    given = flatten(merge(written, typed))
    if "model" in typed and "from_scratch" not in typed:
        keys["from_scratch"] = False
    model = str(given.get("model") or folder or "")
    defaults: dict[str, Any] = {"model": folder} if folder else {}
    if run := (folder and run_of(folder)) or (model and run_of(model)):
        defaults |= _settings_of(run, given, is_its_model=run_of(model) == run, is_named_first=bool(folder))
    if _gives("eval_data", given) and not _gives("data", given) and merge(written, typed)["eval_data"]:
        defaults["data"] = "none"  # it is required, and eval_data takes its place
    config = load_config(file, overrides, keys, training=False, defaults=defaults)
    return adopt(_with_kept_models(config, run, given) if run else config)


def _with_kept_models(config: Config, run: Path, given: Collection[str]) -> Config:
    """The run's copies of its teacher and scorers, since the runs that they came from may have trained on."""
    kept, copies = read_record(run).kept, {}
    for key in kept.keys() & model_names(config).keys() - {"model", "tokenizer"}:
        is_given = _is_within(key, given) or _is_within(re.sub(r"\.\d+", "", key), given)
        if not is_given and (copy := run / INPUTS / kept[key]).is_dir():
            copies[key] = str(copy)
    return with_models(config, copies)


def _rows_typed(typed: Mapping[str, Any]) -> dict[str, Any]:
    """Rows that the command names are evaluated whole, in place of those that the config holds out."""
    named = {key for key in ("data", "eval_data") if _gives(key, flatten(typed))}
    if not named and "eval.split" not in flatten(typed):
        return {}
    return {key: None for key in ("eval_data", "eval.split") if key not in {*named, *flatten(typed)}}


def _gives(key: str, given: Collection[str]) -> bool:
    """Whether rows are named, and not only settings of their source, as in `data.split`."""
    inner = {name.split(".")[1] for name in given if name.startswith(f"{key}.")}
    return key in given or bool(inner - (DataSource.model_fields.keys() - {"path"}))


def _settings_of(run: Path, given: Mapping[str, Any], *, is_its_model: bool, is_named_first: bool) -> dict[str, Any]:
    stored = read_config_file(run)
    wanted = [*_DECISIVE, *(_MACHINE if is_named_first else ()), *(() if is_its_model else PROMPTING)]
    method = given.get("method") or _implied_method(stored["method"], given)
    left_out = [key for key, methods in KEY_METHODS.items() if method not in methods]
    left_out += ["objective"] if method != stored["method"] else []
    left_out += ["chat_template"] if is_its_model and stored.get("chat_template") != "none" else []  # it has its own
    left_out += ["reward"] if "reward.source" in given else []
    if _gives("data", given) or _gives("eval_data", given):
        left_out += _ROWS
    elif not stored.get("eval_data") and not stored["eval"].get("split") and "eval.split" not in given:
        logger.info("The run held out no rows, so it is evaluated on its data. Name others with data=FILE.")
    # As a config file, a run is trusted. As a model, it runs no code unless it was made in this very place.
    is_trusted = is_named_first or stored.get("output") == str(run)
    wanted += _SANDBOX_LIMITS if is_trusted else ()  # they decide scores too
    for key in ("data", "eval_data", "reward", "safety", "objective", "tools", "env", "agent"):
        if key not in given and not _is_within(key, left_out) and (reason := _unusable(stored.get(key), is_trusted)):
            logger.info(f"The run's {key} is left out, as {reason}. Give {key}=... to set it.")
            left_out.append(key)
    values = {key: value for key, value in _by_key(stored) if _is_within(key, wanted) and not _is_within(key, left_out)}
    return values | {"method": method, "output": run}  # which may list the held-out rows


def _implied_method(stored: str, given: Collection[str]) -> str:
    """The run's, unless a key is for other methods only."""
    limits = [methods for key, methods in KEY_METHODS.items() if any(_is_within(name, [key]) for name in given)]
    candidates = [stored, "grpo", *(method for methods in limits for method in methods)]
    return next((method for method in candidates if all(method in methods for methods in limits)), stored)


def _unusable(value: Any, is_trusted: bool) -> str | None:
    """Why a stored setting cannot be used."""
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return next(filter(None, (_unusable(item, is_trusted) for item in items)), None)
    if str(value).startswith(IN_MEMORY):
        return "it was a Python object"
    if not is_trusted and _RUNS_CODE_OR_CALLS_OUT.fullmatch(str(value)):
        return "it runs code or calls a server, and the run was made elsewhere"
    return None


def _by_key(stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in stored.items():
        yield from flatten({key: value}).items() if key in ("eval", "rollout", "sandbox") else [(key, value)]


def _is_within(key: str, sections: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{section}.") for section in sections)
