"""GRPO and its family: completions are pushed up or down by how their rewards compare, with no critic."""

from collections.abc import Iterable

import torch

from burnish.algorithms.interface import Batch, Run, Setup
from burnish.algorithms.models import reference_spec
from burnish.algorithms.policy_loss import PolicyLoss, attach_logprobs
from burnish.algorithms.reward_shaping import RewardShaper
from burnish.data.groups import Group, TokenSequence
from burnish.engine.passes import Metrics
from burnish.model.spec import ModelSpec
from burnish.objectives.advantages import advantages, sums_to_go
from burnish.rollout.episodes import Groups, flat


class Grpo:
    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        return {"reference": reference_spec(setup)} if setup.training and setup.config.kl else {}

    def __init__(self, run: Run) -> None:
        config, self.rl = run.config, run.config.rl
        self.policy, self.reference = run.engines["policy"], run.engines.get("reference")
        self.loss, self.shaper = PolicyLoss(run), RewardShaper(run)
        self._least_scored = config.least_scored
        has_other_terms = config.kl or self.rl.entropy or run.custom_objective or self.policy.model.has_balancing_loss
        self._may_skip = run.trusts_samples and not has_other_terms

    def prepare(self, groups: Groups, temperature: float, step: int) -> Batch:
        scored = [[episode for episode in group if episode.is_scored] for group in groups]
        scored = [group for group in scored if len(group) >= self._least_scored]
        metrics = self.shaper.update_multiplier(flat(scored), step)
        batch = Batch(self._with_advantages(scored), metrics, temperature)

        active = [[s for s in group if self.rl.whiten or not self._has_no_gradient(s)] for group in batch.groups]
        if self.reference:
            attach_logprobs("reference_logprobs", self.reference, active, temperature)
        if self.loss.needs_old_logprobs:
            attach_logprobs("old_logprobs", self.policy, active, temperature)
        if self.loss.kl_in_reward:
            for sequence in (sequence for group in batch.groups for sequence in group):
                sequence.attached["advantages"] += sums_to_go(self.loss.kl_rewards(sequence))
        return self.loss.finish(batch)

    def _with_advantages(self, groups: Groups) -> list[Group]:
        rewards = self.shaper.rewards(flat(groups))
        if multiplier := self.shaper.multiplier:  # before the baseline, or the rate at which they trade would change
            rewards = multiplier.mix(rewards, rewards.new_tensor(list(map(self.shaper.cost, flat(groups)))))
        by_group = list(rewards.split(list(map(len, groups))))
        values = advantages(by_group, self.rl.baseline, self.rl.scale, self.rl.scale_eps)
        for episode, advantage in zip(flat(groups), (float(value) for group in values for value in group), strict=True):
            episode.sequence.attached["advantages"] = torch.full((episode.sequence.num_trained,), advantage)
        # A masked episode has still counted in its baseline.
        kept = ([episode.sequence for episode in group if self.shaper.trains_on(episode)] for group in groups)
        if self.rl.baseline == "best":  # the loss is a mean over the completions that are kept
            kept = ([sequence for sequence in group if sequence.attached["advantages"].any()] for group in kept)
        return [group for group in kept if group]

    def _has_no_gradient(self, sequence: TokenSequence) -> bool:
        return self._may_skip and not sequence.attached["advantages"].any()

    def backward(self, batch: Batch, step: int) -> Metrics:
        if batch.skipped is None:  # the first pass moves the advantages to the device, where each look is a wait
            batch.skipped = {s for group in batch.groups for s in group if self._has_no_gradient(s)}
        return self.loss.backward(batch, step, batch.skipped)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.loss.evaluate(batches)
