"""The commands as functions. docs/python.md is their reference. Each imports what it needs."""

from collections.abc import Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from burnish.training.trainer import Outcome

Base = str | PathLike[str] | Mapping[str, Any] | None


def train(config: Base = None, *, callbacks: Any = None, **keys: Any) -> "Outcome":
    """Trains, or resumes the run in `output`.

    `config` is a YAML, TOML or JSON file, or a mapping; `keys` override it and may be nested or dotted.
    `data` also takes a list of rows or a `datasets` object, and `reward` and `objective` take functions.
    `model` and `tokenizer` may be loaded ones, and the model is then trained in place.
    `callbacks` are Transformers' `TrainerCallback`s, or any objects with some of their methods.
    Raises `InputError` for bad input, and `Interrupted` after saving on Ctrl-C or SIGTERM.
    """
    from burnish.compat.adoption import adopt
    from burnish.compat.dialects import any_config

    config, keys, model, tokenizer = _without_loaded(config, keys)
    settings = adopt(any_config(config, keys=keys))

    from burnish.training import in_place
    from burnish.training.callbacks import CallbackFailure, checked_callbacks
    from burnish.training.start import run_training

    callbacks = checked_callbacks(callbacks, settings)
    try:
        if model is not None:
            given = in_place.user_model(settings, model, tokenizer)
            settings = adopt(any_config(config, keys=keys | in_place.implied_keys(settings, given)))
            return in_place.train_in_place(settings, given, callbacks)
        if tokenizer is not None:
            return in_place.train_with_tokenizer(settings, tokenizer, callbacks)
        return run_training(settings, callbacks)
    except CallbackFailure as failure:
        error = failure.__cause__ or failure
    raise error  # the callback's own, which a caller such as a hyperparameter search may be waiting for


def evaluate(config: Base = None, **keys: Any) -> dict[str, Any]:
    """The metrics that `burnish eval` prints. `config` may also be a run or a model's folder."""
    from burnish.cli.evaluate import evaluation_config
    from burnish.training.evaluation import run_evaluation
    from burnish.training.in_place import with_copies

    first, keys, model, tokenizer = _as_command(config, keys)
    with with_copies(evaluation_config(first, [], keys), model, tokenizer) as settings:
        return run_evaluation(settings)


def generate(config: Base = None, **keys: Any) -> list[dict[str, Any]]:
    """The rows that `burnish generate` prints: each row's columns, a `completion`, and its `reward` if one is set."""
    from burnish.cli.generate import generation_config
    from burnish.training.generation import run_generation
    from burnish.training.in_place import with_copies

    first, keys, model, tokenizer = _as_command(config, keys)
    rows: list[dict[str, Any]] = []
    with with_copies(generation_config(first, [], keys), model, tokenizer) as settings:
        run_generation(settings, rows.append)
    return rows


def export(source: str | PathLike[str], target: str | PathLike[str], **options: Any) -> Path:
    """Writes a run or a checkpoint as a plain Hugging Face folder. `options` are the flags of `burnish export`."""
    from burnish.training.export import export

    export(Path(source), Path(target), **options)
    return Path(target)


def _without_loaded(config: Base, keys: dict[str, Any]) -> tuple[Base, dict[str, Any], Any, Any]:
    """Also returns the model and the tokenizer, each if it is loaded and not named."""
    written = dict(config) if isinstance(config, Mapping) else {}
    model, tokenizer = (keys.get(key, written.get(key)) for key in ("model", "tokenizer"))
    model, tokenizer = (None if isinstance(value, str | PathLike) else value for value in (model, tokenizer))
    keys = keys | ({} if model is None else {"model": "python:model"})
    return config, keys | ({} if tokenizer is None else {"tokenizer": None}), model, tokenizer


def _as_command(config: Base, keys: dict[str, Any]) -> tuple[str | None, dict[str, Any], Any, Any]:
    """A command's first argument and its keys, with a loaded model and tokenizer set apart."""
    from burnish.config.loading import merge

    config, keys, model, tokenizer = _without_loaded(config, keys)
    if isinstance(config, Mapping):
        return None, merge(config, keys), model, tokenizer
    return None if config is None else fspath(config), merge(keys), model, tokenizer
