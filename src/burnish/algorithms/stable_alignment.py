"""Stable Alignment: the best completion should lead each other one by a margin that follows their scores."""

from collections.abc import Iterable
from functools import partial

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.config import methods
from burnish.config.schema import Config
from burnish.data.rankings import RankingReader
from burnish.data.records import Limits, Reader
from burnish.data.template import Template
from burnish.engine.passes import Loss, Metrics
from burnish.model.spec import ModelSpec
from burnish.objectives.rankings import best_of, ranking_metrics, totals_and_lengths
from burnish.objectives.terms import Term, TokenResults
from burnish.objectives.transfer import sent


def stable_alignment(results: list[TokenResults], *, settings: methods.StableAlignment) -> dict[str, Term]:
    totals, lengths = totals_and_lengths(results)
    losses, best = -totals / lengths, best_of(results, totals.device)
    top = max(result.sequence.score for result in results)
    shortfalls = sent([top - result.sequence.score for result in results], losses.device, losses.dtype)
    hinges = (losses[best, None] - losses + settings.margin * shortfalls).relu() * (shortfalls > 0)
    return {
        "sft_loss": Term(losses[best].mean(), "group", 1.0),
        "hinge_loss": Term(hinges.sum(1).mean(), "group", settings.weight),
        **ranking_metrics(-losses, results),
    }


class StableAlignment:
    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader:
        return RankingReader(template, limits, candidates=config.stable_alignment.candidates, keep_ties=True)

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {}

    def __init__(self, run: Run) -> None:
        self.policy = run.engines["policy"]
        self.loss = run.chosen(Loss(partial(stable_alignment, settings=run.config.stable_alignment), coupled=True))

    def backward(self, batch: Batch, step: int) -> Metrics:
        return self.policy.forward_backward(batch.groups, self.loss)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.policy.evaluate((batch.groups for batch in batches), self.loss)
