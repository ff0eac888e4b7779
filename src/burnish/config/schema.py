"""A run's settings, and the rules that tie them together."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, JsonValue, NonNegativeFloat, NonNegativeInt, PositiveInt, model_validator

from burnish.config.sections import (
    Checkpoint,
    Column,
    DataSource,
    Eval,
    Folder,
    Function,
    Location,
    Log,
    Optim,
    Parallel,
    RewardParts,
    Rl,
    Rollout,
    Section,
    Text,
)

FORMAT = 1  # of the run folder

DEFAULT_RATES = {"grpo": 1e-6}


def _sources(value: Any) -> Any:
    """A list is a list of sources, unless its items are rows."""
    if not isinstance(value, list | tuple):
        return [value]
    first = value[0] if value else {}
    is_row = isinstance(first, Mapping) and not ("path" in first and _names_source(first))
    return [value] if is_row else list(value)


def _names_source(item: Mapping[str, Any]) -> bool:
    # A row may have a `path` column too, but its other columns are then not all settings or near misses of them.
    return not item.keys() & {"prompt", "question", "problem", "messages", "src", "text", "chosen", "input_ids"}


Sources = Annotated[list[DataSource], BeforeValidator(_sources)]


class Config(Section):
    format: PositiveInt = FORMAT
    method: Literal["grpo"] = "grpo"
    model: Location
    trust_remote_code: bool = False
    data: Sources
    eval_data: Sources | None = None
    columns: dict[Column, Text] = {}
    system_prompt: str | None = None
    chat_template: Location = "auto"
    template_kwargs: dict[str, JsonValue] = {}
    output: Folder = ""
    steps: PositiveInt | None = None
    epochs: PositiveInt | None = None
    batch_size: PositiveInt = 8
    drop_last: bool = False
    micro_tokens: PositiveInt | None = None
    max_length: Annotated[int, Field(ge=2)] | None = None
    shuffle: bool = True
    seed: NonNegativeInt = 0
    device: Text = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    forward: Literal["auto", "plain"] = "auto"
    recompute: bool = False
    objective: Function | None = None
    reward: RewardParts | None = None
    kl: NonNegativeFloat = 0.0
    optim: Optim = Optim()
    rollout: Rollout = Rollout()
    rl: Rl = Rl()
    eval: Eval = Eval()
    checkpoint: Checkpoint = Checkpoint()
    log: Log = Log()
    parallel: Parallel = Parallel()

    @model_validator(mode="after")
    def _fill_defaults(self) -> Self:
        self.output = self.output or os.fspath(Path("runs", self.method).absolute())
        if self.optim.lr is None:
            self.optim.lr = DEFAULT_RATES[self.method]
        if self.steps is None and self.epochs is None:
            self.epochs = 1
        tasks = [source.path for source in self.data if str(source.path)[:5] == "task:" and not source.split]
        if "eval_data" not in self.model_fields_set and tasks:
            self.eval_data = [DataSource(path=task, split="test") for task in tasks]
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.format > FORMAT:
            raise ValueError(f"format {self.format} is newer than this version reads ({FORMAT}); upgrade Burnish")
        if self.steps and self.epochs:
            raise ValueError("steps and epochs are both set; keep one")
        if self.optim.min_lr > (self.optim.lr or 0):
            raise ValueError(f"optim.min_lr is above optim.lr ({self.optim.lr})")
        if len({source.weight is None for source in self.data}) > 1:
            raise ValueError("data: give a weight to every source or to none")
        if any(source.weight for source in self.eval_data or ()):
            raise ValueError("eval_data: every row is evaluated once, so remove the weights")
        return self

    def check_training(self) -> None:
        """Rules that do not bind `burnish eval`, which takes the same keys."""
        if self.rollout.temperature == 0:
            raise ValueError("rollout.temperature must be above 0 to train; eval.temperature=0 evaluates greedily")
        if self.rollout.group_size == 1 and self.rl.baseline in ("group", "leave_one_out"):
            raise ValueError(
                f"rollout.group_size is 1, which leaves the {self.rl.baseline} baseline nothing to compare; "
                "raise it, or set rl.baseline to batch or none"
            )
        if self.rl.baseline == "batch" and self.rollout.group_size * self.batch_size == 1:
            raise ValueError("the batch baseline needs two samples per step; raise batch_size")
        if self.eval_data is None and self.eval != Eval():
            raise ValueError("the eval settings need eval_data")

    def as_dict(self) -> dict[str, Any]:
        """Plain values that load back to this config."""
        values = self.model_dump(mode="json")
        for key in ("data", "eval_data", "reward"):
            if getattr(self, key):
                values[key] = _shorten(getattr(self, key))
        return values


def _shorten(parts: list[Section]) -> Any:
    items = [part.model_dump(mode="json", exclude_defaults=True) for part in parts]
    short = [next(iter(item.values())) if len(item) == 1 else item for item in items]
    return short[0] if len(short) == 1 else short
