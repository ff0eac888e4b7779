"""What all recipes share. Building one reads and checks the data, and loads no weights."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Generic, TypeVar

from burnish.config.functions import load_function
from burnish.config.schema import Config
from burnish.config.sections import DataSource
from burnish.data.dataset import Dataset, load_dataset
from burnish.data.groups import Group
from burnish.data.order import Order
from burnish.data.readers import Row
from burnish.data.template import Template
from burnish.model.blueprint import read_blueprint
from burnish.model.forward import Model
from burnish.model.hardware import choose_hardware
from burnish.model.loading import load_model, save_model
from burnish.model.memory import Footprint
from burnish.observe.trace import Trace
from burnish.training.method import Evaluation, Work

R = TypeVar("R")


class Recipe(Generic[R]):
    model: Model

    def __init__(self, config: Config, *, training: bool = True) -> None:
        self.config, self.training, self.trace = config, training, Trace()
        self.custom_objective = load_function(config.objective, "objective") if config.objective else None
        self.blueprint = read_blueprint(config)
        self.template = Template(self.blueprint.tokenizer, config)
        self.hardware = choose_hardware(config.device, config.precision)
        self.data, self.held_out = self.read_data()
        self.longest = max(self.length(data) for data in (self.data, self.held_out) if data is not None)
        self.footprint = Footprint.estimate(self.blueprint, config, self.hardware, reference=self.needs_reference)
        config.precision = self.hardware.precision
        self.micro_tokens = config.micro_tokens = config.micro_tokens or self.footprint.micro_tokens(self.longest)

    def read_data(self) -> tuple[Dataset[R], Dataset[R] | None]:
        if not self.training:
            data = self.read(self.config.data, "test")
            return data, data
        eval_data = self.config.eval_data
        return self.read(self.config.data, "train"), self.read(eval_data, "test") if eval_data else None

    def read(self, sources: list[DataSource], split: str) -> Dataset[R]:
        return load_dataset(sources, self.config, self.convert, split)

    def convert(self, row: Row) -> R:
        raise NotImplementedError

    def sequences(self, record: R) -> Group:
        """The record's tokens, as far as they are known before training."""
        raise NotImplementedError

    def length(self, data: Dataset[R]) -> int:
        """Of the longest sequence that this data may give."""
        return max(len(sequence.ids) for record in data for sequence in self.sequences(record))

    @property
    def needs_reference(self) -> bool:
        return False

    @cached_property
    def order(self) -> Order:
        return self.data.order(self.config)

    @property
    def total_steps(self) -> int:
        return self.config.steps or (self.config.epochs or 1) * self.order.batches_per_epoch

    @property
    def fingerprint(self) -> str:
        return self.data.fingerprint

    def batch(self, number: int) -> list[R]:
        return [self.data[index] for index in self.order.batch(number)]

    def held_out_records(self) -> list[R]:
        """With a limit, evenly spread, so that every source has its share."""
        assert self.held_out is not None
        size = len(self.held_out)
        count = min(size, self.config.eval.limit or size)
        return [self.held_out[index * size // count] for index in range(count)]

    def load(self, checkpoint: Path | None) -> None:
        blueprint = replace(self.blueprint, path=str(checkpoint / "model")) if checkpoint else self.blueprint
        self.model = load_model(blueprint, self.config, self.hardware, self.longest, frozen=not self.training)

    def load_reference(self) -> Model:
        return load_model(self.blueprint, self.config, self.hardware, self.longest, frozen=True)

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
