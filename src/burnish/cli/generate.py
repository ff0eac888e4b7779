"""The settings of `burnish generate`: those given, over what decides the samples in a config or a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from burnish.cli.sampling import KEYS, is_among, refuse_other_keys
from burnish.compat.adoption import adopt
from burnish.config.files import read_config_file
from burnish.config.loading import flatten, known_keys, load_config, merge, parse_overrides
from burnish.config.schema import Config
from burnish.store.result import has_model, run_of

_KEYS = (
    *KEYS,
    *("model", "tokenizer", "data", "columns", "template_date", "seed", "tf32", "parallel", "cluster"),
    *("reward", "tools", "env", "agent", "sandbox"),
    *(f"rollout.{key}" for key in ("group_size", "max_prompt_tokens", "max_turns", "tool_timeout", "max_result_chars")),
    *(f"rollout.{key}" for key in ("concurrency", "engine", "workers", "tensor", "timeout", "python")),
    *("rollout.allow_long", "rollout.gpu_share"),
)


def generation_config(first: str | None, overrides: list[str], keys: Mapping[str, Any] | None = None) -> Config:
    """`first` is a config file, a run, a checkpoint or a model's folder. `keys` are from Python."""
    refuse_other_keys("generate", merge(parse_overrides(overrides), keys or {}), _KEYS)
    written: dict[str, Any] = {}
    if first and (run := run_of(first)):  # its result has its own tokenizer and template
        stored = read_config_file(run)
        its_own = ("tokenizer", "revision", *["chat_template"] * (stored.get("chat_template") != "none"))
        written = {key: value for key, value in stored.items() if key not in its_own} | {"model": first}
    elif first:
        written = {"model": first} if has_model(Path(first)) else read_config_file(Path(first))
    return adopt(load_config(_without_training(written) | {"method": "grpo"}, overrides, keys, training=False))


def _without_training(written: Mapping[str, Any]) -> dict[str, Any]:
    """Unknown keys stay, to be refused."""
    values = merge(written)
    if isinstance(values.get("rollout"), dict):
        values |= flatten({"rollout": values.pop("rollout")})
    return {key: value for key, value in values.items() if is_among(key, _KEYS) or key not in known_keys(Config)}
