"""Rewards outside a run."""

from contextlib import closing

from burnish.config.rewards import RewardPart
from burnish.rewards.base import Completion
from burnish.rewards.mixture import Reward


def reward_of(*parts):
    return closing(Reward([RewardPart.model_validate(part) for part in parts]))


def answers(*texts, gold=None):
    return [Completion("question", text, [1], {"answer": gold}) for text in texts]


def totals(reward, batch):
    return [score.total for score in reward.score(batch)]
