"""GRPO: answers to one prompt are pushed up or down by how their rewards compare."""

from functools import partial
from pathlib import Path

import torch

from burnish.data.groups import Group, TokenSequence
from burnish.model.forward import Model
from burnish.objectives.advantages import advantages
from burnish.objectives.policy import kl_penalty, logprob_gap, policy_gradient
from burnish.objectives.terms import Term, TokenResults, Wants
from burnish.recipes.online import OnlineRecipe, to_sequence
from burnish.rollout.producer import Attempt
from burnish.training.passes import Pass


class Grpo(OnlineRecipe):
    @property
    def needs_reference(self) -> bool:
        return self.training and self.config.kl > 0

    def load(self, checkpoint: Path | None) -> None:
        super().load(checkpoint)
        self.reference = self.load_reference() if self.needs_reference else None

    def prepare(self, groups: list[list[Attempt]]) -> list[Group]:
        settings, rollout = self.config.rl, self.config.rollout
        least = 2 if settings.baseline in ("group", "leave_one_out") else 1
        scored = [[attempt for attempt in group if attempt.score.total is not None] for group in groups]
        scored = [group for group in scored if len(group) >= least]
        rewards = [torch.tensor([attempt.score.total for attempt in group], dtype=torch.float64) for group in scored]
        kept = [
            # A masked sample still counts in its baseline.
            [_with_advantage(a, float(v)) for a, v in zip(group, values, strict=True) if self._trains_on(a)]
            for group, values in zip(scored, advantages(rewards, settings.baseline, settings.scale), strict=True)
        ]
        active = [sequence for group in kept for sequence in group if not self._is_idle(sequence)]
        if self.reference:
            self._attach("reference_logprobs", self.reference, active)
        # Otherwise the training pass itself gives the old log-probs.
        if rollout.steps_per_round * rollout.passes > 1 or (self.config.lora and self.config.lora.dropout):
            self._attach("old_logprobs", self.model, active)
        return [group for group in kept if group]

    def _trains_on(self, attempt: Attempt) -> bool:
        return self.config.rl.truncated == "train" or not attempt.sample.truncated

    def _is_idle(self, sequence: TokenSequence) -> bool:
        other_losses = self.config.kl or self.custom_objective or self.model.has_balancing_loss
        return not other_losses and not sequence.attached["advantages"].any()

    def _attach(self, name: str, model: Model, sequences: list[TokenSequence]) -> None:
        with self.trace.span(name):
            for result in model.infer(sequences, Wants(temperature=self.config.rollout.temperature), self.micro_tokens):
                result.sequence.attached[name] = result.logprobs

    def passes(self, groups: list[Group]) -> list[Pass]:
        config, custom = self.config, self.custom_objective
        longest = config.rollout.max_new_tokens
        loss = custom or partial(policy_gradient, settings=config.rl, max_new_tokens=longest)

        def objective(results: list[TokenResults]) -> dict[str, Term]:
            terms = loss(results)
            kl = {"kl": kl_penalty(results, config.kl, config.rl, longest)} if config.kl else {}
            return {**terms, **kl, "logprob_gap": logprob_gap(results)} if isinstance(terms, dict) else terms

        idle = {sequence for group in groups for sequence in group if self._is_idle(sequence)}
        wants = Wants(entropy=bool(custom), temperature=config.rollout.temperature)
        return [Pass(self.model, objective, wants, groups, coupled=bool(custom), idle=idle)]


def _with_advantage(attempt: Attempt, advantage: float) -> TokenSequence:
    sequence = to_sequence(attempt)
    sequence.attached["advantages"] = torch.full((sequence.num_trained,), advantage)
    return sequence
