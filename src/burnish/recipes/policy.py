"""What PPO and GRPO share: shaping rewards, the reference, and the policy's pass."""

import math
from dataclasses import asdict, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from burnish.config.online import PRESETS
from burnish.config.schema import Config
from burnish.data.dataset import Dataset
from burnish.data.groups import Group, TokenSequence
from burnish.data.prompts import Prompt
from burnish.engine.passes import Pass
from burnish.model.forward import Model
from burnish.objectives.advantages import overlength, whiten
from burnish.objectives.constraints import Multiplier
from burnish.objectives.names import is_rl_metric
from burnish.objectives.policy import entropy_bonus, kl_penalty, logprob_gap, policy_gradient
from burnish.objectives.scoring import Normalizer
from burnish.objectives.terms import Outputs, Term, TokenResults, set_aside, with_terms
from burnish.objectives.transfer import on_host
from burnish.observe.terminal import note
from burnish.recipes.online import Batch, OnlineRecipe, to_sequence
from burnish.recipes.ptx import PretrainingMix
from burnish.rollout.producer import Episode


class PolicyRecipe(OnlineRecipe):
    def __init__(self, config: Config, *, training: bool = True) -> None:
        super().__init__(config, training=training)
        self.normalizer = Normalizer("running" if config.rl.normalize_reward else "none")
        self.multiplier = Multiplier(math.log(config.safety.multiplier)) if config.safety else None
        if config.method == "grpo" and config.rl.kl_in == "reward" and not config.kl:
            note("kl is 0, so there is no KL term for rl.kl_in to place.")
        preset = PRESETS.get(config.rl.preset or "", {})
        if changed := [key for key, value in preset.items() if attrgetter(key)(config) != value]:
            note(f"Your own {', '.join(changed)} replace those of the preset {config.rl.preset}.")

    def read_data(self) -> tuple[Dataset[Prompt], Dataset[Prompt] | None]:
        config = self.config
        self.mix = (
            PretrainingMix(config.ptx, config, self.info, self.template) if config.ptx and self.training else None
        )
        return super().read_data()

    def length(self, data: Dataset[Prompt]) -> int:
        return max(super().length(data), self.mix.longest if self.mix else 0)

    @property
    def fingerprint(self) -> str:
        return super().fingerprint + (self.mix.data.fingerprint if self.mix else "")

    @property
    def needs_reference(self) -> bool:
        return self.training and self.config.kl > 0

    @property
    def kl_in_reward(self) -> bool:
        return self.needs_reference and self.config.rl.kl_in == "reward"

    @property
    def needs_old_logprobs(self) -> bool:
        """Otherwise the training pass itself gives them."""
        rollout, lora = self.config.rollout, self.config.lora
        return self.kl_in_reward or rollout.steps_per_round * rollout.passes > 1 or bool(lora and lora.dropout)

    def load(self, checkpoint: Path | None) -> None:
        super().load(checkpoint)
        self.reference = self.load_reference() if self.needs_reference else None

    def shape_rewards(self, attempts: list[Episode]) -> Tensor:
        """Of one step's scored attempts."""
        settings = self.config.rl
        # Each sample's own limit: max_length may leave it less than max_new_tokens.
        lengths = [overlength(len(a.sample.ids), a.sample.limit, settings.length_buffer) for a in attempts]
        fixed = settings.truncated_reward
        scores = [fixed if fixed is not None and a.sample.truncated else a.score.total for a in attempts]
        totals, excess = torch.tensor([scores, lengths], dtype=torch.float64)
        rewards = totals - settings.length_penalty * excess
        if settings.normalize_reward and attempts:
            self.normalizer.update(rewards)
            rewards = rewards.apply_(partial(self.normalizer.apply, center=True))
        bound = settings.reward_clip or torch.inf
        return (rewards + settings.reward_bias).clamp(-bound, bound)

    def shaped_cost(self, attempt: Episode) -> float:
        bound = self.config.rl.reward_clip or math.inf
        return max(-bound, min(bound, attempt.score.cost or 0.0))

    def move_multiplier(self, batch: Batch, scored: list[Episode]) -> None:
        config, multiplier, passes = self.config, self.multiplier, self.config.rollout.passes
        if not (multiplier and config.safety):
            return
        if config.rl.statistics == "round":  # one update stands for all of a round's batches
            multiplier.batches = self._steps_done // passes
        # The policy cannot respond during the critic's head start. Batches before start_step count as done.
        held = config.critic.head_start // passes - config.start_step // passes
        multiplier.update([attempt.score.cost or 0.0 for attempt in scored], config.safety, held)
        batch.metrics["multiplier"] = multiplier.value

    def trains_on(self, attempt: Episode) -> bool:
        return self.config.rl.truncated == "train" or not attempt.sample.truncated

    def infer(self, name: str, model: Model, groups: list[Group], outputs: Outputs) -> list[TokenResults]:
        with self.trace.span(name):
            return model.infer_groups([group for group in groups if group], outputs, self.micro_tokens)

    def attach_logprobs(self, name: str, model: Model, groups: list[Group], temperature: float) -> None:
        results = self.infer(name, model, groups, Outputs(temperature=temperature))
        for result, logprobs in zip(results, on_host([result.logprobs for result in results]), strict=True):
            result.sequence.attached[name] = logprobs

    def kl_rewards(self, sequence: TokenSequence) -> Tensor:
        return -self.config.kl * _log_ratio(sequence) if self.kl_in_reward else torch.zeros(sequence.num_trained)

    def finish(self, batch: Batch) -> None:
        """The steps of `prepare` that come after the advantages."""
        sequences = [sequence for group in batch.groups for sequence in group]
        for sequence in sequences if batch.metrics["staleness"] and self.config.rollout.engine != "dummy" else ():
            sequence.attached["stale"] = torch.tensor(True)
        if self.config.rl.whiten:
            for sequence, values in zip(sequences, whiten([s.attached["advantages"] for s in sequences]), strict=True):
                sequence.attached["advantages"] = values
        if self.kl_in_reward:
            batch.metrics["answer_kl"] = _answer_kl(sequences)

    def measure(self, groups: list[list[Episode]]) -> dict[str, Any]:
        if not (self.reference and self.kl_in_reward):
            return {}
        sampled, temperature = [list(map(to_sequence, group)) for group in groups], self.config.rollout.temperature
        self.attach_logprobs("old_logprobs", self.model, sampled, temperature)
        self.attach_logprobs("reference_logprobs", self.reference, sampled, temperature)
        return {"answer_kl": _answer_kl([sequence for group in sampled for sequence in group])}

    def policy_terms(self, results: list[TokenResults]) -> dict[str, Term]:
        config, longest = self.config, self.config.rollout.max_new_tokens
        terms = (self.custom_objective or partial(policy_gradient, settings=config.rl, max_new_tokens=longest))(results)
        added = {}
        if config.kl and not self.kl_in_reward:
            added["kl"] = kl_penalty(results, config.kl, config.rl, longest)
        if config.rl.entropy:
            added["entropy"] = entropy_bonus(results, config.rl, longest)
        # Where the sampler had other weights, the gap is the one that the check after their update found.
        if config.rollout.engine != "dummy" and "stale" not in results[0].sequence.attached:
            added["logprob_gap"] = logprob_gap(results)
        return with_terms(set_aside(terms, is_rl_metric), added)

    def policy_passes(self, batch: Batch, step: int) -> list[Pass]:
        custom = bool(self.custom_objective)
        outputs = Outputs(entropy=custom or self.config.rl.entropy > 0, temperature=batch.temperature)
        own = Pass(self.model, self.policy_terms, outputs, batch.groups, coupled=custom)
        passes = [own, self.mix.work(self.model, self.config.start_step + step)] if self.mix else [own]
        return [replace(part, weight=0.5) for part in passes] if self.config.ptx and self.config.ptx.halve else passes

    def state(self) -> dict[str, Any]:
        multiplier = self.multiplier and asdict(self.multiplier)
        return {**super().state(), "normalizer": asdict(self.normalizer), "multiplier": multiplier}

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.normalizer = Normalizer(**state["normalizer"])
        self.multiplier = Multiplier(**state["multiplier"]) if self.multiplier else None


def _log_ratio(sequence: TokenSequence) -> Tensor:
    return sequence.attached["old_logprobs"] - sequence.attached["reference_logprobs"]


def _answer_kl(sequences: list[TokenSequence]) -> float | None:
    return sum(float(_log_ratio(sequence).sum()) for sequence in sequences) / len(sequences) if sequences else None
