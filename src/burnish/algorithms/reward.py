"""Reward models, cost models and ScoreLMs, by the Bradley-Terry loss."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial

import torch

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.config.schema import Config
from burnish.data.rankings import RankingReader
from burnish.data.records import Limits, Reader
from burnish.data.template import Template
from burnish.engine.last_scores import LastScores
from burnish.engine.passes import Loss, Metrics
from burnish.model.info import model_folder
from burnish.model.score_card import ScoreCard
from burnish.model.spec import ModelSpec
from burnish.objectives.scoring import Normalizer, bradley_terry
from burnish.objectives.terms import Outputs, Term, TokenResults


class Reward:
    @staticmethod
    def reader(config: Config, template: Template, limits: Limits) -> Reader:
        return RankingReader(template, limits, whole_text=True, cost=config.reward_model.kind == "cost")

    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {}

    def __init__(self, run: Run) -> None:
        config, settings, self.policy = run.config, run.config.reward_model, run.engines["policy"]
        normalizer = Normalizer(settings.normalizer, settings.momentum, applies=settings.normalize != "never")
        stored = None if run.training else ScoreCard.read(model_folder(config.model_at_revision))
        if stored:  # evaluated as `score` would run it
            normalizer = replace(stored.normalizer, applies=stored.normalizer.applies and normalizer.applies)
        self.normalizer = run.checkpointed("normalizer", normalizer)
        card = ScoreCard(settings.kind, bool(config.lm_coef), config.system_prompt, config.template_kwargs, normalizer)
        run.after_save.append(card.write)

        outputs = Outputs(logprobs=bool(config.lm_coef), scores=True, last_score_only=settings.loss != "token")
        self.loss = run.chosen(Loss(partial(bradley_terry, settings=settings, lm_coef=config.lm_coef), outputs, True))
        if stored or settings.normalize == "training":
            self.loss = _on_scaled_scores(self.loss, partial(normalizer.apply, center=settings.kind != "cost"))
        if normalizer.kind != "none":
            run.after_update.append(lambda: normalizer.update(self._scores.collect()))

    def backward(self, batch: Batch, step: int) -> Metrics:
        if self.normalizer.kind == "none":
            return self.policy.forward_backward(batch.groups, self.loss)
        self._scores = LastScores(batch.groups, self.loss)
        return self.policy.forward_backward(batch.groups, self._scores.loss)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.policy.evaluate((batch.groups for batch in batches), self.loss)


def _on_scaled_scores(loss: Loss, scale: Callable[[torch.Tensor], torch.Tensor]) -> Loss:
    def objective(results: list[TokenResults]) -> dict[str, Term]:
        return loss.objective([replace(result, scores=scale(result.scores)) for result in results])

    return replace(loss, objective=objective)
