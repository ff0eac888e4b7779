"""What the loop needs from a method."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from torch.nn import Parameter

from burnish.config.schema import Config
from burnish.config.sections import Optim
from burnish.engine.passes import Pass
from burnish.model.forward import Model
from burnish.observe.trace import Trace
from burnish.store.checkpoints import Checkpoint


@dataclass(frozen=True)
class Learner:
    """Weights with an optimizer of their own."""

    prefix: str  # of its metrics and its state; the policy's is empty
    model: Model
    weights: dict[str, Parameter]
    settings: Optim
    delay: int = 0  # steps before its schedule starts


@dataclass
class Work:
    """One optimizer step. The losses of its passes add up; the first pass is the policy's."""

    passes: list[Pass]
    metrics: dict[str, Any]
    samples: list[dict[str, Any]] = field(default_factory=list)
    after_update: Callable[[], None] = lambda: None  # for running statistics; a skipped step leaves them alone


@dataclass
class Evaluation:
    metrics: dict[str, Any]
    samples: list[dict[str, Any]] = field(default_factory=list)
    by_prompt: dict[str, float] = field(default_factory=dict)  # mean rewards, by the prompt's place in its file


class Method(Protocol):
    config: Config
    trace: Trace

    @property
    def steps_per_epoch(self) -> int: ...

    @property
    def total_steps(self) -> int: ...

    @property
    def fingerprint(self) -> str:
        """Of the training data."""

    def has_same_data(self, checkpoint: Checkpoint) -> bool:
        """Whether the checkpoint was trained on these rows."""

    def load(self, checkpoint: Path | None) -> None:
        """Loads the models; the trained ones from `checkpoint`, if there is one."""

    def data_warnings(self) -> dict[str, str]:
        """By kind."""

    def learners(self) -> list[Learner]:
        """The policy first."""

    def work(self, step: int) -> Work:
        """Steps count from 1. If this raises, `state` must still describe the step before."""

    def evaluate(self) -> Evaluation: ...

    def save(self, checkpoint: Path) -> None:
        """Writes the result to `checkpoint / "model"`."""

    def state(self) -> dict[str, Any]:
        """Whatever else an exact resume needs, as JSON values and tensors."""

    def restore(self, state: dict[str, Any]) -> None: ...
