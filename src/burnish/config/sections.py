"""The settings of the optimizer, sampling, evaluation, checkpoints and logs."""

from typing import Annotated, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from burnish.config.best import BestMetric
from burnish.config.fields import Beta, Folder, Location, Section, Text, as_list


class LossScale(Section):
    initial: PositiveFloat = 2**16
    """The first scale. An overflow skips the step and halves it."""
    min: PositiveFloat = 1
    """The least scale. Only overflows here count towards the five that end a run."""
    max: PositiveFloat = 2**24
    """The largest scale."""
    growth_interval: PositiveInt = 1000
    """Steps without an overflow after which the scale doubles."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.min <= self.initial <= self.max:
            raise ValueError("initial must lie between min and max")
        return self


class Optim(Section):
    lr: NonNegativeFloat | None = None
    """The peak learning rate. Unset: the method's, and ten times that with LoRA or a frozen backbone."""
    schedule: Literal["constant", "linear", "cosine", "exponential", "noam"] = "constant"
    """How the learning rate moves after the warm-up."""
    warmup: NonNegativeFloat = 0
    """Steps, or below 1 a fraction of the run, rounded down."""
    decay_steps: PositiveInt | None = None
    """Where `linear` and `cosine` reach the floor. Unset: the run's end."""
    decay_epochs: PositiveInt | None = None
    """As `decay_steps`, in epochs."""
    counting: Literal["done", "current"] = "done"
    """`current` counts the step itself in the schedule, and does not round a fractional warm-up."""
    hold: PositiveInt = 1
    """The learning rate changes every so many steps."""
    min_lr: NonNegativeFloat = 0
    """The floor of the decay."""
    betas: tuple[Beta, Beta] = (0.9, 0.95)
    """The decay of AdamW's two moments."""
    eps: PositiveFloat = 1e-8
    """Added to AdamW's denominator."""
    weight_decay: NonNegativeFloat = 0
    """Decoupled decay of all that `no_decay` does not exempt."""
    no_decay: Annotated[list[Text], BeforeValidator(as_list)] | None = None
    """Words that exempt a parameter whose name has them; `[]` decays all. Unset: biases and norm gains."""
    state: Location | None = None
    """A checkpoint whose optimizer state the run starts with."""
    clip: NonNegativeFloat = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    loss_scale: LossScale = LossScale()
    """Scales the loss under `precision: fp16`."""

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
    """Completions per prompt."""
    max_new_tokens: PositiveInt = 256
    """The longest completion, or one turn of an episode."""
    min_new_tokens: NonNegativeInt = 0
    """The shortest completion."""
    temperature: NonNegativeFloat = 1.0
    """Of sampling, and of the log-probs that are trained on."""
    final_temperature: PositiveFloat | None = None
    """The temperature moves linearly to this, once per rollout batch."""
    temperature_steps: PositiveInt | None = None
    """Steps in which it gets there. Unset: the whole run."""
    temperature_epochs: PositiveInt | None = None
    """As `temperature_steps`, in epochs."""
    max_prompt_tokens: PositiveInt | None = None
    """Longer prompts are dropped and counted."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draws from the likeliest tokens that hold this much probability, after `top_k`."""
    top_k: NonNegativeInt = 0
    """Draws from this many of the likeliest tokens; 0 is off."""
    repetition_penalty: PositiveFloat = 1.0
    """On the tokens of the prompt and the completion so far; 1 is off."""
    stop: Annotated[list[Text], BeforeValidator(as_list)] = []
    """Strings that end a completion. The string stays in the text."""
    eos_ids: Annotated[list[NonNegativeInt], BeforeValidator(as_list)] = []
    """Stop tokens beside the model's own."""
    max_turns: PositiveInt = 8
    """The most replies in an episode with `tools`, `env` or `agent`."""
    concurrency: PositiveInt = 256
    """The most such episodes that one process plays at a time."""
    tool_timeout: PositiveFloat = 60
    """Seconds for one call of a tool or an environment, and for an agent between its calls of the model."""
    max_result_chars: PositiveInt = 8000
    """A longer tool result loses its middle, and says so."""
    cache_tokens: PositiveInt | None = None
    """The size of the built-in sampler's KV cache. Unset: automatic."""
    steps_per_round: PositiveInt = 1
    """The steps that one rollout batch feeds, each with its own prompts."""
    passes: PositiveInt = 1
    """How many times a rollout batch is trained on."""
    engine: Literal["builtin", "vllm", "dummy"] = "builtin"
    """What samples. `dummy` gives random completions, to profile the trainer."""
    workers: NonNegativeInt = 0
    """Rollout workers, which share each rollout batch's prompts. At 0 the trainer samples."""
    max_staleness: NonNegativeInt = 0
    """Optimizer steps by which a sample's weights may be behind when it is trained on."""
    tensor: PositiveInt = 1
    """Devices of each rollout worker, by tensor parallelism."""
    timeout: PositiveFloat = 1800
    """Seconds that the trainer waits for one rollout batch from a rollout worker."""
    python: Location | None = None
    """The Python that has vLLM. Unset: this one."""
    allow_long: bool = False
    """Lets vLLM go beyond the model's declared context."""
    gpu_share: Annotated[float, Field(gt=0, le=1)] | None = None
    """vLLM's share of GPU memory. Unset: 0.85, or automatic beside the trainer."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min_new_tokens > self.max_new_tokens:
            raise ValueError("min_new_tokens is above max_new_tokens")
        if (self.temperature_steps or self.temperature_epochs) and not self.final_temperature:
            raise ValueError("temperature_steps and temperature_epochs need final_temperature")
        if self.max_staleness and not self.workers:
            raise ValueError("max_staleness lets rollout workers run ahead of the trainer, so it needs workers above 0")
        if (self.tensor > 1 or self.timeout != Rollout.model_fields["timeout"].default) and not self.has_own_model:
            raise ValueError(
                "tensor and timeout are for rollout workers and vLLM; the trainer's own sampler follows parallel"
            )
        if (self.python or self.gpu_share) and self.engine != "vllm":
            raise ValueError("python and gpu_share are for the engine vllm")
        return self

    @property
    def has_own_model(self) -> bool:
        return bool(self.workers) or self.engine == "vllm"

    @property
    def lead(self) -> int:
        """Steps by which a rollout batch is requested early. Its own later steps count against the bound too."""
        return max(0, self.max_staleness - (self.steps_per_round * self.passes - 1))


class Eval(Section):
    every: NonNegativeInt = 0
    """Also evaluates every so many steps."""
    every_epochs: NonNegativeInt = 0
    """Also evaluates every so many epochs."""
    split: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The share of `data` to hold out, on average: a hash of the user's own text picks the same rows in every stage."""
    limit: PositiveInt | None = None
    """Evaluates this many records, evenly spread. Unset: all."""
    samples: PositiveInt = 1
    """Completions sampled per prompt. Every evaluation uses the same random streams."""
    passing: float = 1.0
    """The least score of the `correctness` parts for `pass@k`. With none marked, a value but 1 is for the sum."""
    against: Location | None = None
    """For `burnish eval`: a second model to compare with, or DPO's reference."""
    temperature: NonNegativeFloat | None = None
    """0 is greedy. Unset: the rollout's."""
    patience: PositiveInt | None = None
    """Ends the run after so many evaluations without a better `checkpoint.best`."""


def _best_metric(text: str) -> str:
    BestMetric.parse(text)
    return text


class Checkpoint(Section):
    every: NonNegativeInt = 50
    """Steps between checkpoints; 0 saves only at the end and on a signal."""
    every_epochs: NonNegativeInt = 0
    """Also saves every so many epochs."""
    keep: PositiveInt = 2
    """How many of the newest stay."""
    best: Annotated[Text, AfterValidator(_best_metric)] | None = None
    """The evaluation metric whose best checkpoint stays and becomes `model/`. Your own needs `max:` or `min:` first."""


class Link(Section):
    name: Literal["model", "tensorboard", "wandb", "metrics.jsonl", "eval.jsonl", "samples.jsonl"]
    """What in the run folder the link leads to."""
    at: Folder
    """Where the link is made."""


class Log(Section):
    every: PositiveInt = 1
    """Steps between tracker points and plain progress lines. `metrics.jsonl` has every step."""
    bar: bool = True
    """`false` prints lines on a terminal too."""
    links: list[Link] = []
    """Symbolic links to make into the run folder."""
    samples: bool = True
    """Writes sampled completions to the run folder."""
    statistics_every: NonNegativeInt = 0
    """Writes statistics of each trained parameter and its gradient every so many steps."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], BeforeValidator(as_list)] = []
    """Where metrics also go. Each is an extra to install."""
    project: Text | None = None
    """The W&B project. Unset: `burnish`."""
    name: Text | None = None
    """The W&B run's name. Unset: the run folder's."""
    group: Text | None = None
    """The W&B group."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.project or self.name or self.group) and "wandb" not in self.trackers:
            raise ValueError("project is for the tracker wandb, and so are name and group")
        self._fill({"trackers": list(dict.fromkeys(self.trackers))})
        return self
