"""Supervised fine-tuning: cross-entropy on the assistant's turns."""

from collections.abc import Iterable

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.config.schema import Config
from burnish.data.dialogues import DialogueReader
from burnish.data.records import Limits, Reader
from burnish.data.template import Template
from burnish.engine.passes import Loss, Metrics
from burnish.model.spec import ModelSpec
from burnish.objectives.supervised import cross_entropy


class Sft:
    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader | None:
        if config.method == "pretrain":
            return None
        return DialogueReader(template, limits, transcripts=config.reads_transcripts)

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {}

    def __init__(self, run: Run) -> None:
        self.policy, self.loss = run.engines["policy"], run.chosen(Loss(cross_entropy))

    def backward(self, batch: Batch, step: int) -> Metrics:
        return self.policy.forward_backward(batch.groups, self.loss)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.policy.evaluate((batch.groups for batch in batches), self.loss)
