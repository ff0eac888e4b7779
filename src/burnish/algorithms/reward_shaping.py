"""From episodes' scores to the rewards and costs that GRPO and PPO train on."""

import math
from functools import partial

import torch
from torch import Tensor

from burnish.algorithms.interface import Run
from burnish.engine.passes import Metrics
from burnish.objectives.advantages import overlength
from burnish.objectives.constraints import Multiplier
from burnish.objectives.scoring import Normalizer
from burnish.rollout.episodes import Episode


class RewardShaper:
    def __init__(self, run: Run) -> None:
        self._config, self._rl, safety = run.config, run.config.rl, run.config.safety
        self.normalizer = run.checkpointed("normalizer", Normalizer("running" if self._rl.normalize_reward else "none"))
        self.multiplier = run.checkpointed("multiplier", Multiplier(math.log(safety.multiplier))) if safety else None

    def rewards(self, episodes: list[Episode]) -> Tensor:
        """Of one step's scored episodes."""
        rl, fixed = self._rl, self._rl.truncated_reward
        # Each sample has its own limit, since max_length may leave it less than max_new_tokens.
        lengths = [max(overlength(len(s.ids), s.limit, rl.length_buffer) for s in e.samples) for e in episodes]
        scores = [fixed if fixed is not None and e.truncated else e.score.total for e in episodes]
        totals, excess = torch.tensor([scores, lengths], dtype=torch.float64)
        rewards = totals - rl.length_penalty * excess
        if rl.normalize_reward and episodes:
            self.normalizer.update(rewards)
            rewards = rewards.apply_(partial(self.normalizer.apply, center=True))
        bound = rl.reward_clip or torch.inf
        return (rewards + rl.reward_bias).clamp(-bound, bound)

    def cost(self, episode: Episode) -> float:
        bound = self._rl.reward_clip or math.inf
        return max(-bound, min(bound, episode.score.cost or 0.0))

    def update_multiplier(self, episodes: list[Episode], step: int) -> Metrics:
        config, multiplier, passes = self._config, self.multiplier, self._config.rollout.passes
        if not (multiplier and config.safety):
            return {}
        if config.rl.statistics == "round":  # one update stands for all of a rollout batch's steps
            multiplier.batches = (step - 1) // passes
        # The policy cannot respond during the critic's warm-up. Batches before start_step count as done.
        held = config.critic.head_start // passes - config.start_step // passes
        multiplier.update([episode.score.cost or 0.0 for episode in episodes], config.safety, held)
        return {"multiplier": multiplier.value}

    def trains_on(self, episode: Episode) -> bool:
        return self._rl.truncated == "train" or not episode.truncated
