"""PPO: each token is pushed up or down by how it changed a critic's forecast. docs/ppo.md has the formulas."""

import math
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from burnish.data.groups import TokenSequence
from burnish.engine.passes import Pass
from burnish.model.forward import Model
from burnish.objectives.advantages import gae
from burnish.objectives.constraints import supported_targets
from burnish.objectives.policy import value_losses
from burnish.objectives.terms import Objective, Outputs, with_terms
from burnish.objectives.transfer import on_host
from burnish.observe.terminal import note
from burnish.parallel.saving import save_model
from burnish.recipes.companions import OwnCritic, Support
from burnish.recipes.online import Batch, to_sequence
from burnish.recipes.policy import PolicyRecipe
from burnish.rollout.producer import Episode
from burnish.training.method import Learner

_VALUES = Outputs(logprobs=False, values=True)
_CRITICS = {"value": "critic", "cost_value": "cost_critic"}  # by what they predict


class Ppo(PolicyRecipe):
    def plan_other_models(self) -> int:
        config = self.config
        self.names = ["value", "cost_value"] if config.safety else ["value"]
        self._critics = {
            name: OwnCritic.of(self, self.reward.trained_on(cost=key != "reward"), key)
            for name, key in zip(self.names, ("reward", "safety.cost"), strict=False)
            if self.training and config.critic.model != "head"
        }
        self._support = Support(self, config.bspo, self.reward.trained_on()) if config.bspo and self.training else None
        if self.training and config.critic.head_start >= self.total_steps:
            note("critic.head_start covers the whole run, so the policy will not change.")
        critics = sum(plan.memory() for plan in self._critics.values())
        return super().plan_other_models() + critics + (self._support.memory() if self._support else 0)

    def load(self, checkpoint: Path | None) -> None:
        super().load(checkpoint)
        self.critics = {
            name: own.load(checkpoint and checkpoint / _CRITICS[name]) for name, own in self._critics.items()
        }
        self.support = self._support.load() if self._support else None
        if self.training and not self.critics:
            width = self.model.network.get_output_embeddings().in_features
            self.model.value_head = torch.nn.Linear(width, len(self.names), device=self.hardware.device)
            for weight in self.model.value_head.parameters():
                torch.nn.init.zeros_(weight)

    def learners(self) -> list[Learner]:
        [policy], settings = super().learners(), self.config.critic
        critics = [
            Learner(f"{_CRITICS[name]}_", own, own.trainable(), self.in_steps(settings.optim))
            for name, own in self.critics.items()
        ]
        if head := self.model.value_head:
            critics = [Learner("critic_", self.model, dict(head.named_parameters()), self.in_steps(settings.optim))]
        return [replace(policy, delay=settings.head_start), *critics]

    def prepare(self, batch: Batch, groups: list[list[Episode]]) -> None:
        scored = [(index, a) for index, group in enumerate(groups) for a in group if a.score.total is not None]
        kept: dict[int, list[TokenSequence]] = {}
        outcomes: dict[TokenSequence, tuple[float, float]] = {}
        for (index, attempt), reward in zip(scored, self.shape_rewards([a for _, a in scored]).tolist(), strict=True):
            if self.trains_on(attempt):
                kept.setdefault(index, []).append(sequence := to_sequence(attempt))
                outcomes[sequence] = reward, self.shaped_cost(attempt)
        batch.groups = list(kept.values())
        self.move_multiplier(batch, [attempt for _, attempt in scored])
        self._attach_estimates(batch)
        for sequence, (reward, cost) in outcomes.items():
            advantages = self._advantages(sequence, "value", self.kl_rewards(sequence), reward)
            if self.multiplier:
                costs = self._advantages(sequence, "cost_value", -self.kl_rewards(sequence), cost)
                advantages = self.multiplier.mix(advantages, costs)
            sequence.attached["advantages"] = advantages
        if self.support:
            self._lower_unsupported(batch, self.support)
        self.finish(batch)

    def _attach_estimates(self, batch: Batch) -> None:
        if self.reference:
            self.attach_logprobs("reference_logprobs", self.reference, batch.groups, batch.temperature)
        if self.critics and self.needs_old_logprobs:
            self.attach_logprobs("old_logprobs", self.model, batch.groups, batch.temperature)
        # A value head gives its values and the old log-probs in one pass.
        outputs = replace(_VALUES, logprobs=self.needs_old_logprobs and not self.critics, temperature=batch.temperature)
        for names, model in [([name], own) for name, own in self.critics.items()] or [(self.names, self.model)]:
            results = self.infer("values", model, batch.groups, outputs)
            values = on_host([result.values for result in results if result.values is not None])
            for result, own, logprobs in zip(results, values, on_host([r.logprobs for r in results]), strict=True):
                estimates = {f"old_{name}s": own[:, column] for column, name in enumerate(names)}
                result.sequence.attached |= estimates | ({"old_logprobs": logprobs} if outputs.logprobs else {})

    def _advantages(self, sequence: TokenSequence, name: str, rewards: torch.Tensor, outcome: float) -> torch.Tensor:
        rewards[-1] += outcome
        settings, attached = self.config.ppo, sequence.attached
        advantages, attached[f"{name}_targets"] = gae(rewards, attached[f"old_{name}s"], settings.gamma, settings.lam)
        return advantages

    def _lower_unsupported(self, batch: Batch, support: Model) -> None:
        settings, count, total = self.config.bspo, 0, 0
        assert settings
        results = self.infer("support", support, batch.groups, Outputs())
        for result, logprobs in zip(results, on_host([result.logprobs for result in results]), strict=True):
            unsupported, attached = logprobs < math.log(settings.threshold), result.sequence.attached
            attached["value_targets"] = supported_targets(attached["value_targets"], unsupported, settings.value)
            count, total = count + int(unsupported.sum()), total + len(unsupported)
        batch.metrics["unsupported"] = count / total if total else None

    def passes(self, batch: Batch, step: int) -> list[Pass]:
        waiting, passes = (
            self.config.start_step + step <= self.config.critic.head_start,
            self.policy_passes(batch, step),
        )
        if self.critics:
            critics = [
                Pass(own, self._value_terms([name]), _VALUES, batch.groups) for name, own in self.critics.items()
            ]
            return [replace(passes[0], groups=[]), *critics] if waiting else [*passes, *critics]
        value_terms = self._value_terms(self.names)
        if waiting:
            return [Pass(self.model, value_terms, replace(_VALUES, head_only=True), batch.groups)]
        passes[0].outputs = replace(passes[0].outputs, values=True)
        passes[0].objective = lambda results: with_terms(self.policy_terms(results), value_terms(results))
        return passes

    def _value_terms(self, names: list[str]) -> Objective:
        config, longest = self.config, self.config.rollout.max_new_tokens
        return partial(value_losses, names=names, critic=config.critic, settings=config.rl, max_new_tokens=longest)

    def save(self, checkpoint: Path) -> None:
        super().save(checkpoint)
        for name, critic in self.critics.items():
            save_model(critic, checkpoint / _CRITICS[name])

    def state(self) -> dict[str, Any]:
        head = self.model.value_head
        return {**super().state(), "value_head": head and head.state_dict()}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        if self.model.value_head:
            self.model.value_head.load_state_dict(state["value_head"])
