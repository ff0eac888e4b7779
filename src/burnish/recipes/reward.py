"""Reward models, cost models and ScoreLMs."""

from dataclasses import asdict, replace
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.config.schema import Config
from burnish.data.groups import Group
from burnish.engine.passes import Pass
from burnish.model.info import model_folder
from burnish.model.score_card import ScoreCard, choose_pad_token
from burnish.objectives.scoring import Normalizer, bradley_terry
from burnish.objectives.terms import Objective, Outputs, Term, TokenResults
from burnish.parallel.mesh import current_mesh
from burnish.recipes.offline import OfflineRecipe
from burnish.training.method import Work


class RewardModel(OfflineRecipe):
    coupled = True

    def __init__(self, config: Config, *, training: bool = True) -> None:
        card = None if training else ScoreCard.read(model_folder(config.model))
        if card:  # evaluated as `score` would run it
            config.reward_model.kind = card.kind
            config.chat_template = card.chat_template if config.chat_template == "auto" else config.chat_template
            config.system_prompt = config.system_prompt or card.system_prompt
            config.template_kwargs = config.template_kwargs or card.template_kwargs
        super().__init__(config, training=training)
        settings = config.reward_model
        normalizer = Normalizer(settings.normalizer, settings.momentum, applies=settings.normalize != "never")
        if card:
            normalizer = replace(card.normalizer, applies=card.normalizer.applies and normalizer.applies)
        self._normalizes = bool(card) or settings.normalize == "training"
        self.card = ScoreCard(
            settings.kind, bool(config.lm_coef), config.system_prompt, config.template_kwargs, normalizer
        )
        # A sequence that was cut ends anywhere, and is not what a user will score.
        whole = (s for group in self.data for s in group if len(s.ids) < self.info.max_length)
        choose_pad_token(self.info, {int(sequence.ids[-1]) for sequence in whole})

    @property
    def outputs(self) -> Outputs:
        reads_all = self.config.reward_model.loss == "token" or bool(self.custom_objective)
        return Outputs(logprobs=bool(self.config.lm_coef), scores=True, last_score_only=not reads_all)

    @property
    def objective(self) -> Objective:
        return partial(bradley_terry, settings=self.config.reward_model, lm_coef=self.config.lm_coef)

    def _pass(self, groups: list[Group]) -> Pass:
        own = super()._pass(groups)
        if self._normalizes:
            loss, scaled = own.objective, partial(self.card.normalizer.apply, center=self.card.kind != "cost")
            own.objective = lambda results: loss([replace(result, scores=scaled(result.scores)) for result in results])
        return own

    def work(self, step: int) -> Work:
        work, ends = super().work(step), dict[int, Tensor]()
        if self.card.normalizer.kind == "none":
            return work
        [only] = work.passes
        loss, places = only.objective, {s: place for place, s in enumerate(chain(*only.groups))}

        def collecting(results: list[TokenResults]) -> dict[str, Term]:
            ends.update((places[result.sequence], result.scores[-1].detach()) for result in results)
            return loss(results)

        def update_normalizer() -> None:
            here = dict(zip(ends, torch.stack(list(ends.values())).tolist(), strict=True)) if ends else {}
            scores = {place: score for own in current_mesh().world.gather(here) for place, score in own.items()}
            self.card.normalizer.update(torch.tensor([scores[place] for place in sorted(scores)]))

        only.objective, work.after_update = collecting, update_normalizer
        return work

    def save(self, checkpoint: Path) -> None:
        super().save(checkpoint)
        current_mesh().world.once(lambda: self.card.write(checkpoint / "model"))

    def state(self) -> dict[str, Any]:
        return {"normalizer": asdict(self.card.normalizer)}

    def restore(self, state: dict[str, Any]) -> None:
        self.card.normalizer = Normalizer(**state["normalizer"])
