"""PPO: each token is pushed up or down by how it changed a critic's forecast. docs/ppo.md has the formulas."""

import math
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

from torch import Tensor

from burnish.algorithms.critics import critic_spec, support_spec
from burnish.algorithms.interface import Batch, OptimizerSpec, Run, Setup
from burnish.algorithms.models import reference_spec
from burnish.algorithms.policy_loss import PolicyLoss, attach_logprobs
from burnish.algorithms.reward_shaping import RewardShaper
from burnish.config.online import Bspo
from burnish.data.groups import TokenSequence
from burnish.engine.model_engine import ModelEngine, summed
from burnish.engine.passes import Loss, Metrics
from burnish.model.spec import ModelSpec
from burnish.objectives.advantages import gae
from burnish.objectives.constraints import supported_targets
from burnish.objectives.policy import value_losses
from burnish.objectives.terms import Objective, Outputs
from burnish.objectives.transfer import on_host
from burnish.rollout.episodes import Groups, flat

_VALUES = Outputs(logprobs=False, values=True)
_CRITICS = {"value": "critic", "cost_value": "cost_critic"}  # by what they predict


class Ppo:
    @staticmethod
    def models(setup: Setup) -> dict[str, ModelSpec]:
        config = setup.config
        if not setup.training:
            return {}
        specs = {"reference": reference_spec(setup)} if config.kl else {}
        if config.critic.model != "head":
            specs["critic"] = critic_spec(setup, of_cost=False)
            specs |= {"cost_critic": critic_spec(setup, of_cost=True)} if config.safety else {}
        return specs | ({"support": support_spec(setup, config.bspo.model)} if config.bspo else {})

    def __init__(self, run: Run) -> None:
        self.config, engines, settings = run.config, run.engines, run.config.critic
        self.policy, self.reference, self.support = engines["policy"], engines.get("reference"), engines.get("support")
        self.loss, self.shaper = PolicyLoss(run), RewardShaper(run)
        self.predicted = ["value", "cost_value"] if self.config.safety else ["value"]
        self.critics = {name: engines[critic] for name, critic in _CRITICS.items() if critic in engines}
        run.optimizers[""] = replace(run.optimizers[""], delay=settings.head_start)
        for name, critic in self.critics.items():
            run.optimizers[f"{_CRITICS[name]}_"] = OptimizerSpec(critic, settings.optim)
        if run.training and not self.critics:
            head = run.checkpointed("value_head", self.policy.add_value_head(len(self.predicted)))
            run.optimizers["critic_"] = OptimizerSpec(self.policy, settings.optim, head)

    def prepare(self, groups: Groups, temperature: float, step: int) -> Batch:
        scored = [episode for episode in flat(groups) if episode.is_scored]
        kept = ([e.sequence for e in group if e.is_scored and self.shaper.trains_on(e)] for group in groups)
        batch = Batch([group for group in kept if group], self.shaper.update_multiplier(scored, step), temperature)
        self._attach_estimates(batch)
        for episode, reward in zip(scored, self.shaper.rewards(scored).tolist(), strict=True):
            if not self.shaper.trains_on(episode):
                continue
            sequence = episode.sequence
            advantages = self._advantages(sequence, "value", self.loss.kl_rewards(sequence), reward)
            if multiplier := self.shaper.multiplier:
                kl_costs = -self.loss.kl_rewards(sequence)
                costs = self._advantages(sequence, "cost_value", kl_costs, self.shaper.cost(episode))
                advantages = multiplier.mix(advantages, costs)
            sequence.attached["advantages"] = advantages
        if self.support and self.config.bspo:
            _lower_unsupported(batch, self.support, self.config.bspo)
        return self.loss.finish(batch)

    def _attach_estimates(self, batch: Batch) -> None:
        needs_old = self.loss.needs_old_logprobs
        if self.reference:
            attach_logprobs("reference_logprobs", self.reference, batch.groups, batch.temperature)
        if self.critics and needs_old:
            attach_logprobs("old_logprobs", self.policy, batch.groups, batch.temperature)
        # A value head gives its values and the old log-probs in one pass.
        outputs = replace(_VALUES, logprobs=needs_old and not self.critics, temperature=batch.temperature)
        estimators = [([name], critic) for name, critic in self.critics.items()] or [(self.predicted, self.policy)]
        for names, engine in estimators:
            results = engine.forward(batch.groups, outputs)
            all_values = on_host([result.values for result in results if result.values is not None])
            all_logprobs = on_host([result.logprobs for result in results])
            for result, values, logprobs in zip(results, all_values, all_logprobs, strict=True):
                estimates = {f"old_{name}s": values[:, column] for column, name in enumerate(names)}
                result.sequence.attached |= estimates | ({"old_logprobs": logprobs} if outputs.logprobs else {})

    def _advantages(self, sequence: TokenSequence, name: str, rewards: Tensor, outcome: float) -> Tensor:
        """Also attaches the critic's targets."""
        rewards[-1] += outcome
        settings, attached = self.config.ppo, sequence.attached
        advantages, attached[f"{name}_targets"] = gae(rewards, attached[f"old_{name}s"], settings.gamma, settings.lam)
        return advantages

    def backward(self, batch: Batch, step: int) -> Metrics:
        is_warming_up = self.config.start_step + step <= self.config.critic.head_start
        if not self.critics:
            value_terms = self._value_terms(self.predicted)
            if is_warming_up:
                return self.policy.forward_backward(batch.groups, Loss(value_terms, replace(_VALUES, head_only=True)))
            return self.loss.backward(batch, step, value_terms=value_terms)
        metrics = [{"loss": 0.0, "computed_tokens": 0} if is_warming_up else self.loss.backward(batch, step)]
        for name, critic in self.critics.items():
            metrics.append(critic.forward_backward(batch.groups, Loss(self._value_terms([name]), _VALUES)))
        return summed(*metrics)

    def _value_terms(self, names: list[str]) -> Objective:
        config, longest = self.config, self.config.rollout.max_new_tokens
        return partial(value_losses, names=names, critic=config.critic, settings=config.rl, max_new_tokens=longest)

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        return self.loss.evaluate(batches)


def _lower_unsupported(batch: Batch, support: ModelEngine, settings: Bspo) -> None:
    """BSPO: the critic learns a low value for what follows a token that the reward model's data does not support."""
    results, count, total = support.forward(batch.groups), 0, 0
    for result, logprobs in zip(results, on_host([result.logprobs for result in results]), strict=True):
        unsupported, attached = logprobs < math.log(settings.threshold), result.sequence.attached
        attached["value_targets"] = supported_targets(attached["value_targets"], unsupported, settings.value)
        count, total = count + int(unsupported.sum()), total + len(unsupported)
    batch.metrics["unsupported"] = count / total if total else None
