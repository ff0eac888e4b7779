"""RRHF: completions should rank by their log-probs as they do by their scores. docs/rrhf.md has the formula."""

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
from burnish.objectives.rankings import best_of, differences, pairs_of, ranking_metrics, totals_and_lengths
from burnish.objectives.terms import Term, TokenResults


def rrhf(results: list[TokenResults], *, settings: methods.Rrhf) -> dict[str, Term]:
    totals, lengths = totals_and_lengths(results)
    scores, pairs = totals / lengths**settings.length_penalty, pairs_of(results, totals.device)
    return {
        "rank_loss": Term((-differences(scores, results, pairs)).relu().sum(), "group", settings.weight),
        "sft_loss": Term(-totals[best_of(results, totals.device)].mean(), "group", 1.0),
        **ranking_metrics(scores, results, pairs),
    }


class Rrhf:
    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader:
        return RankingReader(template, limits, candidates=config.rrhf.candidates, keep_ties=True)

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {}

    def __init__(self, run: Run) -> None:
        self.policy = run.engines["policy"]
        self.loss = run.chosen(Loss(partial(rrhf, settings=run.config.rrhf), coupled=True))

    def backward(self, batch: Batch, step: int) -> Metrics:
        return self.policy.forward_backward(batch.groups, self.loss)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.policy.evaluate((batch.groups for batch in batches), self.loss)
