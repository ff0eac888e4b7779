"""GRPO and its family: answers are pushed up or down by how their rewards compare, with no critic."""

import torch

from burnish.data.groups import TokenSequence
from burnish.engine.passes import Pass
from burnish.objectives.advantages import advantages, sums_to_go
from burnish.recipes.online import Batch, to_sequence
from burnish.recipes.policy import PolicyRecipe
from burnish.rollout.producer import Episode


class Grpo(PolicyRecipe):
    def prepare(self, batch: Batch, groups: list[list[Episode]]) -> None:
        settings = self.config.rl
        least = 2 if settings.baseline in ("group", "leave_one_out") else 1
        scored = [[attempt for attempt in group if attempt.score.total is not None] for group in groups]
        scored = [group for group in scored if len(group) >= least]
        attempts = [attempt for group in scored for attempt in group]
        rewards = self.shape_rewards(attempts)
        self.move_multiplier(batch, attempts)
        if self.multiplier:  # before the baseline: scaling each apart would change the rate at which they trade
            rewards = self.multiplier.mix(rewards, rewards.new_tensor(list(map(self.shaped_cost, attempts))))
        by_group = list(rewards.split(list(map(len, scored))))
        for group, values in zip(
            scored, advantages(by_group, settings.baseline, settings.scale, settings.scale_eps), strict=True
        ):
            # A masked sample still counts in its baseline.
            if kept := [_with_advantage(a, float(v)) for a, v in zip(group, values, strict=True) if self.trains_on(a)]:
                batch.groups.append(kept)

        active = [[s for s in group if settings.whiten or not self._is_idle(s)] for group in batch.groups]
        if self.reference:
            self.attach_logprobs("reference_logprobs", self.reference, active, batch.temperature)
        if self.needs_old_logprobs:
            self.attach_logprobs("old_logprobs", self.model, active, batch.temperature)
        for sequence in (sequence for group in batch.groups for sequence in group if self.kl_in_reward):
            sequence.attached["advantages"] += sums_to_go(self.kl_rewards(sequence))
        self.finish(batch)

    def _is_idle(self, sequence: TokenSequence) -> bool:
        config = self.config
        other_losses = config.kl or config.rl.entropy or self.custom_objective or self.model.has_balancing_loss
        return not other_losses and config.rollout.engine != "dummy" and not sequence.attached["advantages"].any()

    def passes(self, batch: Batch, step: int) -> list[Pass]:
        if batch.idle is None:  # the first pass moves the advantages to the device, where each look is a wait
            batch.idle = {sequence for group in batch.groups for sequence in group if self._is_idle(sequence)}
        passes = self.policy_passes(batch, step)
        passes[0].idle = batch.idle
        return passes


def _with_advantage(attempt: Episode, advantage: float) -> TokenSequence:
    sequence = to_sequence(attempt)
    sequence.attached["advantages"] = torch.full((sequence.num_trained,), advantage)
    return sequence
