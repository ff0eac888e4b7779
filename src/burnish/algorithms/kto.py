"""KTO: desirable completions should gain on the reference, and others lose. docs/kto.md has the formula."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial

import torch

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.algorithms.models import reference_spec
from burnish.algorithms.policy_loss import attach_logprobs
from burnish.config import methods
from burnish.config.schema import Config
from burnish.data.groups import Group
from burnish.data.labels import LabelReader, mismatched
from burnish.data.records import Limits, Reader
from burnish.data.template import Template
from burnish.engine.passes import Loss, Metrics
from burnish.model.spec import ModelSpec
from burnish.objectives.terms import Term, TokenResults
from burnish.objectives.transfer import on_host, sent


def kto(results: list[TokenResults], *, settings: methods.Kto) -> dict[str, Term]:
    log_ratios = torch.stack([(r.logprobs - r.sequence.attached["reference_logprobs"]).sum() for r in results])
    baselines = torch.stack([result.sequence.attached["baseline"] for result in results])
    is_desirable = sent([result.sequence.score > 0 for result in results], log_ratios.device, torch.bool)
    gains = settings.beta * (log_ratios - baselines)
    losses = torch.where(
        is_desirable, settings.desirable_weight * (-gains).sigmoid(), settings.undesirable_weight * gains.sigmoid()
    )
    rewards = settings.beta * log_ratios.detach()
    return {
        "kto_loss": Term(losses.sum(), "sequence", 1.0),
        "baseline": Term(baselines.sum(), "sequence"),
        "desirable": Term(is_desirable.sum(), "sequence"),
        "desirable_reward": Term((rewards * is_desirable).sum(), "sequence"),
        "undesirable_reward": Term((rewards * ~is_desirable).sum(), "sequence"),
    }


@dataclass
class _Baseline:
    value: float = 0.0  # a batch with only one prompt has no mismatched pair, and keeps that of the batch before


class Kto:
    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader:
        return LabelReader(template, limits, transcripts=config.reads_transcripts)

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {"reference": reference_spec(setup)}

    def __init__(self, run: Run) -> None:
        self.policy, self.reference, self.settings = run.engines["policy"], run.engines["reference"], run.config.kto
        self.loss, self._is_custom = run.chosen(Loss(partial(kto, settings=self.settings))), bool(run.custom_objective)
        self._baseline = run.checkpointed("baseline", _Baseline())

    def backward(self, batch: Batch, step: int) -> Metrics:
        return self._by_label(self.policy.forward_backward(self._prepared(batch.groups, self._baseline), self.loss))

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        baseline = _Baseline()
        prepared = (self._prepared(batch.groups, baseline) for batch in batches)
        return self._by_label(self.policy.evaluate(prepared, self.loss))

    def _prepared(self, groups: list[Group], baseline: _Baseline) -> list[Group]:
        """The baseline covers the whole batch, so it is found before the first micro-batch trains."""
        others = mismatched(groups, self.policy.info.max_length) if self.settings.baseline else [[] for _ in groups]
        with_others = [own + other for own, other in zip(groups, others, strict=True)]  # which share their prompt
        attach_logprobs("reference_logprobs", self.reference, with_others, 1.0)
        if any(others):
            results = self.policy.forward(others)
            pairs = zip(results, on_host([result.logprobs for result in results]), strict=True)
            total = sum(float((logprobs - r.sequence.attached["reference_logprobs"]).sum()) for r, logprobs in pairs)
            baseline.value = max(0.0, total / len(results))
        for sequence in (sequence for group in groups for sequence in group):
            sequence.attached["baseline"] = torch.tensor(baseline.value)
        return groups

    def _by_label(self, metrics: Metrics) -> Metrics:
        """The rewards' means over all completions become their means over those with each label."""
        names = [] if self._is_custom else [name for name in metrics if name.rpartition("/")[2] == "desirable"]
        for name in names:  # one for each evaluation set too
            prefix, share = name.removesuffix("desirable"), metrics[name]
            desirable = metrics[f"{prefix}desirable_reward"] / share if share > 0 else None
            undesirable = metrics[f"{prefix}undesirable_reward"] / (1 - share) if share < 1 else None
            margin = None if desirable is None or undesirable is None else desirable - undesirable
            means = {"desirable_reward": desirable, "undesirable_reward": undesirable, "margin": margin}
            metrics |= {prefix + key: value for key, value in means.items()}
        return metrics
