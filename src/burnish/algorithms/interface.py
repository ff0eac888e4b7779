"""What the trainer needs from a method, and what it gives it. An algorithm has no base class."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Protocol, TypeVar

import torch

from burnish.algorithms.ptx import PretrainingMix
from burnish.config.schema import Config
from burnish.config.sections import Optim
from burnish.data.groups import Group, TokenSequence
from burnish.data.records import Limits, Reader
from burnish.data.template import Template
from burnish.engine.model_engine import ModelEngine
from burnish.engine.passes import Loss, Metrics
from burnish.model.info import ModelInfo
from burnish.model.spec import ModelSpec
from burnish.objectives.terms import Objective
from burnish.rewards.mixture import Reward
from burnish.rollout.episodes import Groups

T = TypeVar("T")


@dataclass
class Batch:
    """What one optimizer step trains on."""

    groups: list[Group]
    metrics: Metrics = field(default_factory=dict)
    temperature: float = 1.0  # at which it was sampled
    record_ids: list[int] = field(default_factory=list)  # each group's place in its dataset
    skipped: set[TokenSequence] | None = None  # those with no gradient, once they are known


@dataclass(frozen=True)
class Setup:
    """What is known before any weights load."""

    config: Config
    policy: ModelInfo
    longest: int  # tokens in a sequence
    reward: Reward | None
    training: bool  # False under `burnish eval`


@dataclass(frozen=True)
class OptimizerSpec:
    engine: ModelEngine
    settings: Optim
    parameters: torch.nn.Module | None = None  # in place of the model's own
    delay: int = 0  # steps before its schedule starts


@dataclass
class Run:
    """The loaded models, and lists to which an algorithm adds what the trainer should do for it."""

    config: Config
    engines: dict[str, ModelEngine]  # "policy", and those that `models` named. Trained ones are saved
    optimizers: dict[str, OptimizerSpec]  # by the prefix of their metrics. The policy's, "", is there already
    custom_objective: Objective | None
    ptx: PretrainingMix | None
    training: bool
    record_count: int  # that training and evaluation will meet
    trusts_samples: bool  # if not, no group is skipped and the sampler's log-probs are not checked
    states: dict[str, Any] = field(default_factory=dict)
    after_update: list[Callable[[], None]] = field(default_factory=list)  # a skipped step calls none
    after_save: list[Callable[[Path], None]] = field(default_factory=list)  # each is given the policy's folder

    def checkpointed(self, name: str, value: T) -> T:
        """Has a dataclass or a module saved in checkpoints, and restored from them."""
        self.states[name] = value
        return value

    def chosen(self, loss: Loss) -> Loss:
        """The method's own loss, or the user's `objective` in its place."""
        if not self.custom_objective:
            return loss
        outputs = replace(loss.outputs, entropy=loss.outputs.logprobs, last_score_only=False)
        return Loss(self.custom_objective, outputs, coupled=True)


class Algorithm(Protocol):
    def __init__(self, run: Run) -> None: ...

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        """Those that it needs beside the policy, by name."""

    def backward(self, batch: Batch, step: int) -> Metrics:
        """Accumulates one optimizer step's gradients. Steps count from 1."""

    def evaluate(self, batches: Iterable[Batch]) -> Metrics: ...


class OfflineAlgorithm(Algorithm, Protocol):
    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader | None:
        """Makes a group of each row. None reads plain text."""


class OnlineAlgorithm(Algorithm, Protocol):
    def prepare(self, groups: Groups, temperature: float, step: int) -> Batch:
        """From scored episodes to the sequences to train on. A batch may then feed several steps."""
