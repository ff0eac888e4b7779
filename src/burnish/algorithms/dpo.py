"""DPO, IPO, SimPO and ORPO: the better completion should gain on the worse. docs/dpo.md has the formulas."""

import gc
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

import torch
from torch.nn.functional import logsigmoid

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.algorithms.models import reference_spec
from burnish.config import methods
from burnish.config.schema import Config
from burnish.data.groups import Group
from burnish.data.rankings import RankingReader
from burnish.data.records import Limits, Reader
from burnish.data.template import Template
from burnish.engine.passes import Loss, Metrics
from burnish.model.spec import ModelSpec
from burnish.objectives.rankings import best_of, differences, pairs_of, ranking_metrics, totals_and_lengths
from burnish.objectives.terms import Term, TokenResults


def dpo(results: list[TokenResults], *, settings: methods.Dpo) -> dict[str, Term]:
    """A ranking counts as the mean of its pairs."""
    totals, lengths = totals_and_lengths(results)
    beta, pairs, terms = settings.beta or 0.0, pairs_of(results, totals.device), {}
    if settings.variant == "simpo":
        rewards = beta * totals / lengths
        losses = -logsigmoid(differences(rewards, results, pairs) - (settings.margin or 0.0))
    elif settings.variant == "orpo":
        means = (totals / lengths).clamp(max=-1e-7)  # a certain completion has infinite odds
        rewards = means - (-means.expm1()).log()
        losses = -beta * logsigmoid(differences(rewards, results, pairs))
        terms["nll_loss"] = Term(-(totals / lengths)[best_of(results, totals.device)].mean(), "group", 1.0)
    else:
        reference = torch.stack([result.sequence.attached["reference_logprob"] for result in results])
        rewards = beta * (totals - reference.to(totals))
        margins = differences(rewards, results, pairs)
        losses = -logsigmoid(margins) if settings.variant == "dpo" else ((margins - 0.5) / beta).square()
    if settings.sft_weight:
        terms["sft_loss"] = Term(-totals[best_of(results, totals.device)].sum(), "best_token", settings.sft_weight)
    for side, places in zip(("chosen", "rejected"), pairs, strict=True):
        terms[f"{side}_reward"] = Term(rewards.detach()[places].sum(), "pair")
        terms[f"{side}_logprob"] = Term(totals.detach()[places].sum(), "pair")
    return {"preference_loss": Term(losses.mean(), "group", 1.0), **terms, **ranking_metrics(rewards, results, pairs)}


@dataclass
class _ReferenceLogprobs:
    """Each sequence's sum, by its record's id. Computing them again in other batches would round differently."""

    by_record: dict[str, list[float]] = field(default_factory=dict)


class Dpo:
    """The reference's log-probs are computed when a record is first met, and kept. Then the reference is let go."""

    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader:
        return RankingReader(template, limits, candidates=config.dpo.candidates)

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {"reference": reference_spec(setup)} if setup.config.dpo.variant in ("dpo", "ipo") else {}

    def __init__(self, run: Run) -> None:
        self.policy, self.reference = run.engines["policy"], run.engines.pop("reference", None)
        self.loss = run.chosen(Loss(partial(dpo, settings=run.config.dpo), coupled=True))
        self._needs_reference, self._record_count = bool(self.reference), run.record_count
        self._trained, self._held_out = run.checkpointed("reference", _ReferenceLogprobs()), _ReferenceLogprobs()

    def backward(self, batch: Batch, step: int) -> Metrics:
        return self.policy.forward_backward(self._with_reference(batch, self._trained), self.loss)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.policy.evaluate((self._with_reference(batch, self._held_out) for batch in batches), self.loss)

    def _with_reference(self, batch: Batch, known: _ReferenceLogprobs) -> list[Group]:
        if not self._needs_reference:
            return batch.groups
        records = list(zip(map(str, batch.record_ids), batch.groups, strict=True))
        if new := {record: group for record, group in records if record not in known.by_record}:
            assert self.reference
            results = self.reference.forward(list(new.values()))
            totals = iter(torch.stack([result.logprobs.sum() for result in results]).tolist())
            known.by_record |= {record: list(islice(totals, len(group))) for record, group in new.items()}
        if self.reference and len(self._trained.by_record) + len(self._held_out.by_record) >= self._record_count:
            self.reference = None
            gc.collect()  # its layers refer to themselves
        for record, group in records:
            for sequence, total in zip(group, known.by_record[record], strict=True):
                sequence.attached["reference_logprob"] = torch.tensor(total)
        return batch.groups
