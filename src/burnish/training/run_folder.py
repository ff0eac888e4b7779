"""The run folder: its lock, its saved config, its logs, and the rules for resuming in it."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import yaml

from burnish.config.files import read_config_file
from burnish.config.loading import flatten, validate
from burnish.config.rewards import RewardPart
from burnish.config.schema import Config
from burnish.config.sections import Eval
from burnish.errors import InputError
from burnish.observe.logs import StepLog
from burnish.observe.report import render
from burnish.observe.terminal import note
from burnish.training import files
from burnish.training.checkpoints import Checkpoint, list_checkpoints, newest_whole
from burnish.training.links import make_links

# These change how long, where or how visibly a run goes on, not what it computes.
HARMLESS = (
    *("steps", "epochs", "output", "format", "checkpoint", "log", "eval_data"),
    *(f"eval.{key}" for key in Eval.model_fields if key != "split"),
    *(
        "micro_tokens",
        "recompute",
        "forward",
        "rollout.cache_tokens",
        "device",
        "precision",
        "parallel",
        "trust_remote_code",
    ),
    *("cluster", *(f"rollout.{key}" for key in ("workers", "tensor", "timeout", "python", "gpu_share", "allow_long"))),
    *(
        "critic.recompute",
        "tf32",
        "save",
        "lora.save_base",
        "save_precision",
        "optim.loss_scale",
        "critic.optim.loss_scale",
    ),
    *("data", "ptx.data"),  # compared by content instead, so that a file may move
)
_OURS = (
    "config.yaml",
    "model",
    "checkpoints",
    "metrics.jsonl",
    "eval.jsonl",
    "samples.jsonl",
    "eval_samples.jsonl",
    "statistics.jsonl",
    *("warnings.jsonl", "report.html", "trace.json"),
)


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.config_file = self.path / "config.yaml"
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.metrics, self.evaluations = StepLog(self.path / "metrics.jsonl"), StepLog(self.path / "eval.jsonl")
        self.samples, self.eval_samples = (
            StepLog(self.path / "samples.jsonl"),
            StepLog(self.path / "eval_samples.jsonl"),
        )
        self.statistics = StepLog(self.path / "statistics.jsonl")
        self.warnings = StepLog(self.path / "warnings.jsonl")
        self.logs = (self.metrics, self.evaluations, self.samples, self.eval_samples, self.statistics, self.warnings)

    def has_evaluated(self, step: int) -> bool:
        return any(line["step"] == step for line in self.evaluations.read())

    def saved_config(self) -> Config | None:
        if not self.config_file.is_file() or "format" not in (values := read_config_file(self.config_file)):
            return None
        return validate(Config, values, self.config_file)

    def required_config(self) -> Config:
        if (config := self.saved_config()) is None:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml of Burnish's.")
        return config

    def write_report(self, config: Config) -> None:
        files.write_text(self.path / "report.html", render([(self.path, config)]))

    def adopt(self, config: Config) -> Config | None:
        """Refuses a folder that `config` cannot continue, and fills in the automatic choices that it stored."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output: {self.path} is a file. Choose a folder.")
        saved = self.saved_config()
        if saved is None:
            ours = [*_OURS, "base"] if config.lora and config.lora.save_base else _OURS
            if taken := [name for name in ours if (self.path / name).exists()]:
                raise InputError(f"output: {self.path} holds {taken[0]} but no Burnish run. Choose another folder.")
            return None
        if not list_checkpoints(self.checkpoints):
            if self.model.exists():
                raise InputError(f"output: {self.path} has a finished model and no checkpoint. Choose another folder.")
            if not self.metrics.read():  # it failed before its first step, so there is nothing to protect
                return None
        if (config.parallel.tensor, config.parallel.ranks) == (saved.parallel.tensor, saved.parallel.ranks):
            config.micro_tokens = config.micro_tokens or saved.micro_tokens
            config.rollout.cache_tokens = config.rollout.cache_tokens or saved.rollout.cache_tokens
        config.precision = saved.precision if config.precision == "auto" else config.precision
        config.overlong = saved.overlong if config.overlong == "auto" else config.overlong
        config.reward = config.reward or saved.reward
        config.template_date = config.template_date or saved.template_date
        return saved

    def refuse_changes(self, saved: Config, config: Config) -> None:
        before, now = _settings(saved), _settings(config)
        changed = [
            f"{key} was {before.get(key)!r} and is now {now.get(key)!r}"
            for key in before | now
            if before.get(key) != now.get(key) and not any(f"{key}.".startswith(f"{name}.") for name in HARMLESS)
        ]
        if changed:
            raise InputError(
                f"{self.path} holds a run with other settings: {'; '.join(changed[:5])}. "
                "Restore them to resume, or choose another output."
            )

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.path / ".lock", os.O_RDWR | os.O_CREAT, 0o644)
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path}: {error.strerror}.") from error
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(f"Another run is using {self.path}. Wait for it, or choose another output.") from None
            yield
        finally:
            os.close(descriptor)

    def resume_point(self, has_same_data: Callable[[Checkpoint], bool], total_steps: int) -> Checkpoint | None:
        for draft in files.unfinished(self.checkpoints, "step-*"):
            note(f"Warning: the run was killed while saving, so {draft} is discarded.")
        checkpoint = newest_whole(self.checkpoints)
        if checkpoint and not has_same_data(checkpoint):
            raise InputError(
                f"data: the rows or their template differ from those that {self.path} was trained on. "
                f"Restore them to resume, or start a new run from it with model={checkpoint.path} and another output."
            )
        if checkpoint and checkpoint.step > total_steps:
            raise InputError(f"steps: {self.path} is at step {checkpoint.step} already, beyond {total_steps}.")
        return checkpoint

    def begin(self, config: Config, step: int) -> None:
        """Winds the folder back to just after `step`; -1 is before the first evaluation."""
        files.remove_unfinished(self.path)
        files.remove_unfinished(self.checkpoints)
        files.write_text(self.config_file, dump_yaml(config.as_dict()))
        for log in self.logs:
            log.rewind(step)
        make_links(self.path, config.log.links)


def _settings(config: Config) -> dict[str, Any]:
    """A reward server may come back at another address, and how long it is waited for changes no score."""

    def lasting(part: RewardPart) -> RewardPart:
        source = f"server:{urlsplit(str(part.source)).path.rstrip('/')}" if part.is_remote else part.source
        return part.model_copy(update={"source": source, "timeout": None, "retries": None, "token_env": None})

    changes: dict[str, Any] = {"reward": config.reward and [lasting(part) for part in config.reward]}
    if config.safety:
        changes["safety"] = config.safety.model_copy(update={"cost": [lasting(part) for part in config.safety.cost]})
    return flatten(config.model_copy(update=changes).as_dict())


def config_of_run(model: str) -> Config | None:
    """The config of the run that `model` names: the run itself, its result or one of its checkpoints."""
    path = Path(model).absolute()
    for run in map(RunFolder, (path, *path.parents[:3]) if path.is_dir() else ()):
        inside = path == run.path or any(path.is_relative_to(part) for part in (run.model, run.checkpoints))
        if inside and (saved := run.saved_config()):
            return saved
    return None


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
