"""The run folder: its lock, its saved config and record, and its logs. Only what Burnish wrote is ever replaced."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import yaml
from filelock import FileLock, Timeout

from burnish.config.schema import FORMAT, Config
from burnish.errors import InputError
from burnish.observe.logs import StepLog, latest_series, to_line
from burnish.observe.terminal import logger
from burnish.reporting.report import is_report, render, shows_private_text
from burnish.store import files
from burnish.store.checkpoints import Checkpoint, list_checkpoints
from burnish.store.checksums import checksums, has_checksum
from burnish.store.record import RECORD, Record, saved_config
from burnish.store.result import INPUTS, has_model, read_record
from burnish.store.upgrade import named_evaluations
from burnish.training.checkpoints import newest_whole, remove_checkpoint
from burnish.training.export import copy_model
from burnish.training.inputs import Inputs
from burnish.training.links import make_links
from burnish.training.origin import Origin

_OTHER_FILES = ("trace.json", "held_out.json")


class RunFolder:
    def __init__(self, path: str | Path, origin: Origin | None = None) -> None:
        self.path = Path(path)
        self.origin = origin or Origin(Inputs(self.path))
        self.config_file, self.report = self.path / "config.yaml", self.path / "report.html"
        self.checkpoints, self.model = self.path / "checkpoints", self.path / "model"
        self.metrics, self.evaluations, self.statistics = (
            StepLog(self.path / f"{name}.jsonl") for name in ("metrics", "eval", "statistics")
        )
        self.samples, self.eval_samples, self.warnings = (  # these quote rows
            StepLog(self.path / f"{name}.jsonl", private=self.origin.private)
            for name in ("samples", "eval_samples", "warnings")
        )
        self.logs = (self.metrics, self.evaluations, self.samples, self.eval_samples, self.statistics, self.warnings)

    def saved_config(self) -> Config | None:
        return saved_config(self.path)

    def required_config(self) -> Config:
        if (config := self.saved_config()) is None:
            raise InputError(f"{self.path} is not a run folder: it has no config.yaml of Burnish's.")
        return config

    def record(self) -> Record:
        return read_record(self.path)

    def write_record(self, record: Record) -> None:
        files.update_text(self.path / RECORD, json.dumps(asdict(record), indent=1))

    def current_evaluations(self, config: Config) -> list[dict[str, Any]]:
        """Those of the data that the run evaluates on now."""
        label = self.origin.evaluated
        lines = latest_series(named_evaluations(self.evaluations.read(), self.path, config, label))
        return [line for line in lines if line.get("fingerprint") == label.get("fingerprint")]

    def edited_functions(self) -> list[str]:
        before = self.record().functions
        return [key for key, digest in self.origin.functions.items() if before.get(key, digest) != digest]

    def write_report(self) -> None:
        if self.report.exists() and not is_report(self.report):
            raise InputError(f"{self.report} is another page. Move it, or run burnish report with --output.")
        page = render([(self.path, self.required_config())])
        files.write_text(self.report, page, private=self.origin.private or shows_private_text([self.path]))

    def run_to_continue(self, config: Config) -> Config | None:
        """The settings of the run that `config` goes on with. Refuses a folder that it cannot use."""
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"output: {self.path} is a file. Choose a folder.")
        saved = self.saved_config()
        if saved is None:
            ours = [self.config_file, self.model, self.checkpoints, self.report, *(log.path for log in self.logs)]
            ours += [self.path / name for name in _OTHER_FILES]
            ours += [] if self._has_own_record() else [self.path / RECORD]  # which a first start writes first
            ours += [self.path / "base"] if config.lora and config.lora.save_base else []
            if taken := [path.name for path in ours if path.exists()]:
                raise InputError(f"output: {self.path} holds {taken[0]} but no Burnish run. Choose another folder.")
            return None
        if config.afresh:
            for log in self.logs:
                log.refuse_other_lines()
            return None
        if not list_checkpoints(self.checkpoints):
            if has_model(self.model) and "model" in self.record().files:
                raise InputError(
                    f"output: {self.path} has a finished model and no checkpoint. "
                    "Choose another folder, or replace the model with afresh=true."
                )
            if not self.metrics.read():  # it failed before its first step, so there is nothing to protect
                return None
        return saved

    def _has_own_record(self) -> bool:
        try:
            self.record()
        except InputError:
            return False
        return True

    @contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise InputError(f"Another run is using {self.path}. Wait for it, or choose another output.") from None
        except OSError as error:
            raise InputError(f"output: cannot write to {self.path}: {error.strerror}.") from error
        with lock:
            yield

    def last_checkpoint(self, config: Config, total_steps: int) -> Checkpoint | None:
        """Of a run that has nothing left to do. Only its weights need be whole."""
        newest = list_checkpoints(self.checkpoints)[-1:]
        if not newest or newest[0].step != total_steps or newest[0].damage("model/"):
            return None
        evaluated = (line["step"] for line in self.current_evaluations(config))
        return newest[0] if not config.evaluates or total_steps in evaluated else None

    def resume_point(self, total_steps: int) -> Checkpoint | None:
        for draft in files.unfinished(self.checkpoints, "step-*"):
            logger.warning(f"the run was killed while saving, so {draft} is discarded.")
        checkpoint = newest_whole(self.checkpoints)
        if checkpoint and (reached := max(checkpoint.step, self.record().step or 0)) > total_steps:
            raise InputError(f"steps: {self.path} is at step {reached} already, beyond {total_steps}.")
        return checkpoint

    def begin(self, config: Config, step: int) -> None:
        """Before training on from `step`; -1 is before the first evaluation."""
        if config.afresh and self.saved_config():
            self._clear()
        inputs, record = self.origin.inputs, self.record()
        if config.save:
            inputs.keep()
        kept = inputs.kept if config.save else record.kept
        self._store(config, replace(record, weights=inputs.weights, kept=kept, functions=self.origin.functions))
        self._rewind(config, step)
        for log in self.logs:
            log.protect()

    def tidy(self, config: Config, step: int) -> None:
        """For a run that finished at `step`. Unless a kill came before, or a setting differs, nothing is written."""
        if self._stored_form(self.required_config()) != self._stored_form(self.origin.inputs.as_given(config)):
            self._store(config, self.record())
        self._rewind(config, step)

    def _stored_form(self, config: Config) -> str:
        return dump_yaml(config.as_dict() | {"format": FORMAT})

    def _store(self, config: Config, record: Record) -> None:
        """The config comes last, since what an older format does not say is worked out from it."""
        lines = self.evaluations.read()
        if (named := named_evaluations(lines, self.path, config, self.origin.evaluated)) != lines:
            files.write_text(self.evaluations.path, "".join(map(to_line, named)))
        self.write_record(record)
        files.update_text(self.config_file, self._stored_form(self.origin.inputs.as_given(config)))

    def _rewind(self, config: Config, step: int) -> None:
        parts = (self.checkpoints, self.model, self.path / "base", self.path / INPUTS)
        for folder in (self.path, *parts, *self.checkpoints.glob("step-*")):
            files.remove_unfinished(folder)
        for log in self.logs:
            log.rewind(step)
        make_links(self.path, config.log.links)

    @contextmanager
    def replacing(self, name: str) -> Iterator[Path]:
        """Yields a draft of `model` or `base`. Its files take the place of those that Burnish wrote there."""
        with files.new_folder(self.path / name) as draft:
            yield draft
            written = checksums(draft)
            self._remove_written(name)
            record = self.record()
            self.write_record(replace(record, files=record.files | {name: written}))

    def has_result(self, step: int, precision: str) -> bool:
        record = self.record()
        needed = (name for name in record.files.get("model", ()) if name.endswith((".safetensors", "config.json")))
        return (record.step, record.precision) == (step, precision) and all((self.model / n).exists() for n in needed)

    def write_result(self, checkpoint: Checkpoint, precision: str, ended: int) -> None:
        """Copies the checkpoint's model to `model/`, unless that is there and whole. The run's last step is `ended`."""
        if not self.has_result(checkpoint.step, precision):
            with self.replacing("model") as draft:
                copy_model(checkpoint.path / "model", draft, precision)
        record = self.record()
        written = replace(record, step=checkpoint.step, precision=precision)
        if (written := replace(written, ended=ended if ended > checkpoint.step else None)) != record:
            self.write_record(written)

    def _remove_written(self, name: str) -> None:
        record = self.record()
        if name == "model":
            self.write_record(replace(record, step=None))
        written = record.files.get(name, {})
        unedited = [file for file in written if has_checksum(self.path / name / file, written[file])]
        # Without its config, nothing loads what is left of a model.
        files.remove_files(self.path / name, sorted(unedited, key=lambda file: not file.endswith("config.json")))

    def _clear(self) -> None:
        record, checkpoints = self.record(), list_checkpoints(self.checkpoints)
        logger.info(f"Starting afresh: what Burnish wrote in {self.path} is deleted.")
        for name in record.files:
            self._remove_written(name)
        usual_files = {name for checkpoint in checkpoints for name in checkpoint.files}
        for checkpoint in checkpoints:
            remove_checkpoint(checkpoint, usual_files or ["state.json"])
        doomed = [*(log.path for log in self.logs), *(self.path / name for name in (*_OTHER_FILES, "wandb/run-id"))]
        doomed += [*self.path.glob("tensorboard/events.out.tfevents.*"), *filter(is_report, [self.report])]
        for path in doomed:
            path.unlink(missing_ok=True)
        # A copy of the old adapter, wherever it is, names its base here.
        needed = [record.kept.get(key) for key in ("model", "model/base") if self.required_config().lora]
        for name in set(record.kept.values()) - {*needed, *self.origin.inputs.kept.values()}:
            files.remove_folder(self.path / INPUTS / name)
        self.write_record(Record())


def dump_yaml(values: dict[str, Any]) -> str:
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)
