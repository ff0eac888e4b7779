"""The settings of data, rewards, the optimizer, sampling, evaluation, checkpoints and logs."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from burnish.config.fields import Beta, Columns, Folder, Function, Location, Rows, Section, Text, as_list

# Every layout's rows have one of these, and no source has such a setting.
_ROW_COLUMNS = frozenset(
    {"prompt", "question", "problem", "messages", "src", "conversations", "instruction", "query", "input"}
    | {"text", "content", "chosen", "input_ids", "chosen_input_ids", "chosen_ids"}
)


class DataSource(Section):
    shorthand = "path"

    path: Rows
    weight: PositiveFloat | None = None
    proportion: PositiveFloat = 1.0
    split: Text | None = None
    subset: Text | None = None
    subfolder: Text | None = None
    count: PositiveInt | None = None
    layout: Function | None = None
    unique: bool = False
    separator: str | None = None
    columns: Columns = {}
    name: Text | None = None


def _sources(value: Any) -> Any:
    """A list is a list of sources, unless its items are rows."""
    if not isinstance(value, list | tuple):
        return [value]
    first = value[0] if value else {}
    return [value] if isinstance(first, Mapping) and _is_row(first) else list(value)


def _is_row(item: Mapping[str, Any]) -> bool:
    """A row may have a `path` column too. Any other key beside `path` is a setting, so that a typo is reported."""
    return "path" not in item or any(str(name).strip().lower() in _ROW_COLUMNS for name in item)


Sources = Annotated[list[DataSource], BeforeValidator(_sources)]


class RewardPart(Section):
    shorthand = "source"

    source: Function
    weight: float = 1.0
    name: Text | None = None
    timeout: PositiveFloat | None = None
    marker: Text | None = None
    label: Text | None = None
    logit: bool = False
    input: Literal["chat", "joined", "pair", "completion"] | None = None
    retries: NonNegativeInt | None = None
    token_env: Text | None = None
    protocol: Literal["paddlenlp", "openrlhf", "classify", "code"] | None = None
    loose: bool = False

    @property
    def is_remote(self) -> bool:
        return isinstance(self.source, str) and self.source.lower().startswith(("http://", "https://"))


RewardParts = Annotated[list[RewardPart], BeforeValidator(as_list), Field(min_length=1)]


class LossScale(Section):
    initial: PositiveFloat = 2**16
    min: PositiveFloat = 1
    max: PositiveFloat = 2**24
    growth_interval: PositiveInt = 1000

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.min <= self.initial <= self.max:
            raise ValueError("initial must lie between min and max")
        return self


class Optim(Section):
    lr: NonNegativeFloat | None = None
    schedule: Literal["constant", "linear", "cosine", "exponential", "noam"] = "constant"
    warmup: NonNegativeFloat = 0
    decay_steps: PositiveInt | None = None
    decay_epochs: PositiveInt | None = None
    counting: Literal["done", "current"] = "done"
    hold: PositiveInt = 1
    min_lr: NonNegativeFloat = 0
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    eps: PositiveFloat = 1e-8
    weight_decay: NonNegativeFloat = 0
    no_decay: Annotated[list[Text], BeforeValidator(as_list)] | None = None
    state: Location | None = None
    clip: NonNegativeFloat = 1.0
    loss_scale: LossScale = LossScale()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.warmup >= 1 and self.warmup % 1:
            raise ValueError("warmup is a fraction below 1 or a whole number of steps")
        if self.min_lr and self.schedule == "constant":
            raise ValueError("min_lr is the floor of a decay; set a schedule other than constant")
        if (self.decay_steps or self.decay_epochs) and self.schedule not in ("linear", "cosine"):
            raise ValueError("decay_steps needs schedule linear or cosine, and so does decay_epochs")
        if self.decay_steps and self.decay_epochs:
            raise ValueError("decay_steps and decay_epochs are both set; keep one")
        return self


class Rollout(Section):
    group_size: PositiveInt = 8
    max_new_tokens: PositiveInt = 256
    min_new_tokens: NonNegativeInt = 0
    temperature: NonNegativeFloat = 1.0
    final_temperature: PositiveFloat | None = None
    temperature_steps: PositiveInt | None = None
    temperature_epochs: PositiveInt | None = None
    max_prompt_tokens: PositiveInt | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    top_k: NonNegativeInt = 0
    repetition_penalty: PositiveFloat = 1.0
    stop: Annotated[list[Text], BeforeValidator(as_list)] = []
    eos_ids: Annotated[list[NonNegativeInt], BeforeValidator(as_list)] = []
    cache_tokens: PositiveInt | None = None
    steps_per_round: PositiveInt = 1
    passes: PositiveInt = 1
    engine: Literal["builtin", "vllm", "dummy"] = "builtin"
    workers: NonNegativeInt = 0
    max_staleness: NonNegativeInt = 0
    tensor: PositiveInt = 1
    timeout: PositiveFloat = 1800
    python: Location | None = None
    allow_long: bool = False
    gpu_share: Annotated[float, Field(gt=0, le=1)] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens")
        if (self.temperature_steps or self.temperature_epochs) and not self.final_temperature:
            raise ValueError("temperature_steps and temperature_epochs need final_temperature")
        if self.max_staleness and not self.workers:
            raise ValueError("max_staleness lets producers run ahead of the trainer, so it needs workers above 0")
        if (self.tensor > 1 or self.timeout != Rollout.model_fields["timeout"].default) and not self.has_own_model:
            raise ValueError(
                "tensor and timeout are for producers and vLLM; the trainer's own sampler follows parallel"
            )
        if (self.python or self.gpu_share) and self.engine != "vllm":
            raise ValueError("python and gpu_share are for the engine vllm")
        return self

    @property
    def has_own_model(self) -> bool:
        return bool(self.workers) or self.engine == "vllm"

    @property
    def lead(self) -> int:
        """Steps by which a round is ordered early. Its own later steps count against the bound too."""
        return max(0, self.max_staleness - (self.steps_per_round * self.passes - 1))


class Eval(Section):
    every: NonNegativeInt = 0
    every_epochs: NonNegativeInt = 0
    split: Annotated[float, Field(gt=0, lt=1)] | None = None
    limit: PositiveInt | None = None
    samples: PositiveInt = 1
    passing: float = 1.0
    against: Location | None = None
    temperature: NonNegativeFloat | None = None


class Checkpoint(Section):
    every: NonNegativeInt = 50
    every_epochs: NonNegativeInt = 0
    keep: PositiveInt = 2


class Link(Section):
    name: Literal["model", "tensorboard", "wandb", "metrics.jsonl", "eval.jsonl", "samples.jsonl"]
    at: Folder


class Log(Section):
    every: PositiveInt = 1
    bar: bool = True
    links: list[Link] = []
    samples: bool = True
    statistics_every: NonNegativeInt = 0
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = []
    project: Text | None = None
    name: Text | None = None
    group: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.project or self.name or self.group) and "wandb" not in self.trackers:
            raise ValueError("project is for the tracker wandb, and so are name and group")
        self.trackers = list(dict.fromkeys(self.trackers))
        return self
