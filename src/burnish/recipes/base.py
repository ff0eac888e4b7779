"""What all recipes share. Building one reads and checks the data, and loads no weights."""

import hashlib
import pickle
from copy import copy
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

import torch

from burnish.config.functions import load_function
from burnish.config.schema import Config
from burnish.config.sections import LossScale, Optim
from burnish.config.sources import DataSource
from burnish.data.dataset import Dataset, Part, load_part
from burnish.data.format1 import read_as_format1
from burnish.data.groups import Group, prompt_key
from burnish.data.held_out import choose_held_out, hold_out, report_overlap
from burnish.data.order import Order
from burnish.data.records import Reader
from burnish.data.template import Template
from burnish.engine.loading import load_model
from burnish.errors import InputError
from burnish.model.adapters import resolve
from burnish.model.forward import Model
from burnish.model.hardware import choose_hardware
from burnish.model.info import read_model_info
from burnish.model.memory import MemoryEstimate
from burnish.observe.terminal import muted, note
from burnish.observe.trace import Trace
from burnish.parallel.mesh import alone, current_mesh
from burnish.parallel.saving import save_model
from burnish.recipes.stored_data import StoredData
from burnish.reporting.advice import dropped_rows
from burnish.store.checkpoints import Checkpoint
from burnish.training.method import Evaluation, Learner, Work

R = TypeVar("R")


class Recipe(Generic[R]):
    model: Model

    def __init__(self, config: Config, *, training: bool = True) -> None:
        self.config, self.training, self.trace = config, training, Trace(f"trainer {current_mesh().world.rank}")
        self.custom_objective = load_function(config.objective, "objective") if config.objective else None
        self.info = read_model_info(config)
        self.template = Template(self.info.tokenizer, config, self.info.eos_ids)
        self.info = replace(self.info, eos_ids=self.template.stop_ids)
        self._settle_adapter()
        self.hardware = choose_hardware(config.device, config.precision)
        self.data, self.held_out = self.read_data()
        if config.batch_tokens:
            config.batch_size = self._records_in(config.batch_tokens)
        self.longest = max(self.length(data) for data in (self.data, self.held_out) if data is not None)
        own = MemoryEstimate.estimate(self.info, config, self.hardware, reference=self.needs_reference)
        self.footprint = replace(own, others=self.plan_other_models())
        config.precision = self.hardware.precision
        automatic = current_mesh().world.once(lambda: self.footprint.micro_tokens(self.longest))
        self.micro_tokens = config.micro_tokens = config.micro_tokens or automatic
        self._note_idle_settings()

    def _records_in(self, tokens: int) -> int:
        """On average, judged by up to a thousand records of each source."""
        total = weights = 0.0
        for part in self.data.parts:
            some = part.index["tokens"][:: -(-len(part.records) // 1000)]
            weight = part.source.weight or len(part.records)
            total += weight * int(some.sum()) / len(some)
            weights += weight
        count = max(1, round(tokens * weights / total))
        note(f"batch_tokens makes a step {count} records.")
        return count

    def _note_idle_settings(self) -> None:
        config, layout, device = self.config, self.config.parallel, self.hardware.device.type
        scales = (config.optim.loss_scale, config.critic.optim.loss_scale)
        idle = {
            "tf32 is for CUDA devices": config.tf32 and device != "cuda",
            "parallel.offload moves things to the host, where they are already": layout.offload and device == "cpu",
            "parallel.shard needs several data ranks to shard over": layout.shard != "none" and layout.data == 1,
            "loss_scale is for fp16": config.precision != "fp16" and any(own != LossScale() for own in scales),
        }
        for reason in [*config.idle_settings(), *(reason for reason, applies in idle.items() if applies)]:
            note(f"{reason}, so it changes nothing in this run.")

    def memory_table(self) -> dict[str, int]:
        return self.footprint.table(max(self.micro_tokens, self.longest), self.config.rollout.cache_tokens or 0)

    def _settle_adapter(self) -> None:
        adapter, config = self.info.adapter, self.config
        if not self.training:
            config.lora = None  # the model is evaluated as it is
        elif config.lora:
            resolve(config.lora, adapter.settings if adapter else None)
        elif adapter:
            note(
                "The model is an adapter. It is merged and all weights are trained; lora={} trains it further instead."
            )

    def read_data(self) -> tuple[Dataset[R], Dataset[R] | None]:
        config, seed = self.config, self.config.seed
        whole = [self.read(source, "train" if self.training or config.eval.split else "test") for source in config.data]
        self.stored = StoredData(
            config, whole, lambda: read_as_format1(config, whole, self.reader, self.sequences), training=self.training
        )
        parts = self.usable(whole)
        evaluated = self.usable([self.read(source, "test") for source in config.eval_data or () if self.training])
        held_out = [part.in_proportion(seed) for part in evaluated]
        if config.eval.split:
            parts, held_out = hold_out(parts, self.stored.held_out(parts) or choose_held_out(parts, config.eval.split))
        data = Dataset([part.in_proportion(seed) for part in parts])
        if not self.training:
            data = Dataset(held_out) if held_out else data
            return data, data
        if evaluated:
            report_overlap(data, Dataset(held_out))
        return data, Dataset(held_out) if held_out else None

    def read(self, source: DataSource, split: str) -> Part[R]:
        assert self.reader
        return load_part(source, self.config, self.reader, self.template, split)

    @property
    def reader(self) -> Reader | None:
        """Makes a record of a row."""
        return None

    def usable(self, parts: list[Part[R]]) -> list[Part[R]]:
        def key(record: R) -> bytes:
            return prompt_key(self.sequences(record))

        return [part.without_repeats(key) if part.source.unique else part for part in parts]

    def sequences(self, record: R) -> Group:
        """The record's tokens, as far as they are known before training."""
        raise NotImplementedError

    def length(self, data: Dataset[R]) -> int:
        """Of the longest sequence that this data may give."""
        return int(data.column("longest").max())

    @property
    def needs_reference(self) -> bool:
        return False

    def plan_other_models(self) -> int:
        """Checks whatever models the method needs beside `model`, and returns the bytes that they will take."""
        return 0

    @cached_property
    def order(self) -> Order:
        return self.data.order(self.config)

    @property
    def steps_per_epoch(self) -> int:
        return self.order.batches_per_epoch

    @property
    def total_steps(self) -> int:
        return self.config.steps or max(1, (self.config.epochs or 1) * self.steps_per_epoch - self.config.start_step)

    @property
    def fingerprint(self) -> str:
        return self._with_template(self.data.fingerprint)

    def _with_template(self, rows: str) -> str:
        return hashlib.sha256(f"{rows}{self.template.source}".encode()).hexdigest()

    def has_same_data(self, checkpoint: Checkpoint) -> bool:
        stored, then = checkpoint.manifest["data"], self.stored.format1
        if then and checkpoint.manifest["format"] == 1:
            return self.stored.upgrade(checkpoint, is_recognised=stored == self._with_template(then.fingerprint))
        columns = checkpoint.manifest.get("columns", self.config.columns)
        if columns != self.config.columns:
            return self._reads_the_same_under(columns, stored)
        return stored == self.fingerprint

    def _reads_the_same_under(self, columns: dict[str, Any], fingerprint: str) -> bool:
        """Whether these columns give that fingerprint, and the records that today's give."""
        earlier = copy(self)
        earlier.config = self.config.model_copy(update={"columns": columns})
        try:
            with muted(), alone():
                earlier.data, _ = earlier.read_data()
        except InputError:
            return False
        if earlier.fingerprint != fingerprint or len(earlier.data) != len(self.data):
            return False
        return all(pickle.dumps(then) == pickle.dumps(now) for then, now in zip(earlier.data, self.data, strict=True))

    def held_out_indices(self) -> list[int]:
        """With a limit, evenly spread, so that every source has its share."""
        assert self.held_out is not None
        size = len(self.held_out)
        count = min(size, self.config.eval.limit or size)
        return [index * size // count for index in range(count)]

    def load(self, checkpoint: Path | None) -> None:
        options: dict[str, Any] = {"frozen": not self.training, "resume": checkpoint / "model" if checkpoint else None}
        self._random_start = torch.get_rng_state()
        self.model = load_model(self.info, self.config, self.hardware, self.longest, **options)

    def load_reference(self) -> Model:
        if self.model.adapter:
            return self.model.as_it_started()
        if self.info.from_scratch:  # the same random weights
            torch.set_rng_state(self._random_start)
        return load_model(self.info, self.config, self.hardware, self.longest, frozen=True, reference=True)

    def data_warnings(self) -> dict[str, str]:
        return dropped_rows(sum(part.kept for part in self.data.parts), self.data.dropped)

    def learners(self) -> list[Learner]:
        return [Learner("", self.model, self.model.trainable(), self.in_steps(self.config.optim))]

    def in_steps(self, settings: Optim) -> Optim:
        epochs = settings.decay_epochs
        return settings.model_copy(update={"decay_steps": epochs * self.steps_per_epoch}) if epochs else settings

    def work(self, step: int) -> Work:
        raise NotImplementedError

    def evaluate(self) -> Evaluation:
        raise NotImplementedError

    def save(self, checkpoint: Path) -> None:
        save_model(self.model, checkpoint / "model")

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, state: dict[str, Any]) -> None:
        pass

    def close(self) -> None:
        pass
