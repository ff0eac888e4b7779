"""The policy's side of GRPO and PPO: the clipped loss, the KL to the reference, entropy and the pretraining mix."""

from collections.abc import Collection, Iterable
from functools import partial

import torch
from torch import Tensor

from burnish.algorithms.interface import Batch, Run
from burnish.data.groups import Group, TokenSequence
from burnish.engine.model_engine import ModelEngine, summed
from burnish.engine.passes import Loss, Metrics
from burnish.objectives.advantages import whiten
from burnish.objectives.names import is_rl_metric
from burnish.objectives.policy import entropy_bonus, kl_penalty, logprob_gap, policy_gradient
from burnish.objectives.terms import Objective, Outputs, Term, TokenResults, set_aside, with_terms
from burnish.objectives.transfer import on_host


class PolicyLoss:
    def __init__(self, run: Run) -> None:
        config, self._run = run.config, run
        self.policy, self.reference = run.engines["policy"], run.engines.get("reference")
        self.kl_in_reward = bool(self.reference) and config.rl.kl_in == "reward"
        # Otherwise the training pass itself gives the old log-probs.
        feeds_several_steps = config.rollout.steps_per_round * config.rollout.passes > 1
        self.needs_old_logprobs = self.kl_in_reward or feeds_several_steps or bool(config.lora and config.lora.dropout)

    def terms(self, results: list[TokenResults]) -> dict[str, Term]:
        config, longest = self._run.config, self._run.config.rollout.max_new_tokens
        sampler_differs = self._run.trusts_samples and config.sampler_differs
        built_in = partial(policy_gradient, settings=config.rl, max_new_tokens=longest, sampler_differs=sampler_differs)
        terms, added = (self._run.custom_objective or built_in)(results), {}
        if config.kl and not self.kl_in_reward:
            added["kl"] = kl_penalty(results, config.kl, config.rl, longest)
        if config.rl.entropy:
            added["entropy"] = entropy_bonus(results, config.rl, longest)
        # Where the sampler had other weights, the gap is the one that the check after their update found.
        if self._run.trusts_samples and not results[0].sequence.stale:
            added["logprob_gap"] = logprob_gap(results)
        return with_terms(set_aside(terms, is_rl_metric), added)

    def backward(
        self, batch: Batch, step: int, skipped: Collection[TokenSequence] = (), value_terms: Objective | None = None
    ) -> Metrics:
        """With `value_terms`, a value head is trained in the same pass."""
        config, ptx, is_custom = self._run.config, self._run.ptx, bool(self._run.custom_objective)

        def objective(results: list[TokenResults]) -> dict[str, Term]:
            return with_terms(self.terms(results), value_terms(results)) if value_terms else self.terms(results)

        needs_entropy = is_custom or config.rl.entropy > 0
        outputs = Outputs(entropy=needs_entropy, temperature=batch.temperature, values=bool(value_terms))
        share = 0.5 if config.ptx and config.ptx.halve else 1.0

        def passes() -> Metrics:
            metrics = self.policy.forward_backward(batch.groups, Loss(objective, outputs, is_custom, skipped), share)
            return summed(metrics, ptx.backward(self.policy, config.start_step + step, share)) if ptx else metrics

        return self.policy.together(passes)

    def kl_rewards(self, sequence: TokenSequence) -> Tensor:
        return -self._run.config.kl * _log_ratio(sequence) if self.kl_in_reward else torch.zeros(sequence.num_trained)

    def finish(self, batch: Batch) -> Batch:
        """Once the advantages are attached."""
        sequences = [sequence for group in batch.groups for sequence in group]
        if self._run.config.rl.whiten:
            whitened = whiten([sequence.attached["advantages"] for sequence in sequences])
            for sequence, values in zip(sequences, whitened, strict=True):
                sequence.attached["advantages"] = values
        if self.kl_in_reward:
            batch.metrics["answer_kl"] = _mean_kl(sequences)
        return batch

    def evaluate(self, batches: Iterable[Batch]) -> Metrics:
        if not (self.reference and self.kl_in_reward):
            return {}
        [batch] = batches
        attach_logprobs("old_logprobs", self.policy, batch.groups, batch.temperature)
        attach_logprobs("reference_logprobs", self.reference, batch.groups, batch.temperature)
        return {"answer_kl": _mean_kl([sequence for group in batch.groups for sequence in group])}


def attach_logprobs(name: str, engine: ModelEngine, groups: list[Group], temperature: float) -> None:
    results = engine.forward(groups, Outputs(temperature=temperature))
    for result, logprobs in zip(results, on_host([result.logprobs for result in results]), strict=True):
        result.sequence.attached[name] = logprobs


def _log_ratio(sequence: TokenSequence) -> Tensor:
    return sequence.attached["old_logprobs"] - sequence.attached["reference_logprobs"]


def _mean_kl(sequences: list[TokenSequence]) -> float | None:
    return sum(float(_log_ratio(sequence).sum()) for sequence in sequences) / len(sequences) if sequences else None
