"""Rewards to advantages."""

import torch
from torch import Tensor

EPSILON = 1e-6


def advantages(groups: list[Tensor], baseline: str, scale: bool) -> list[Tensor]:
    """One advantage per reward. `scale` divides by the sample standard deviation of what the baseline covers."""
    if baseline == "none" or not groups:
        return [rewards.float() for rewards in groups]
    if baseline == "batch":
        return list(_center(torch.cat(groups), scale).split([len(rewards) for rewards in groups]))
    centered = [_center(rewards, scale) for rewards in groups]
    if baseline == "leave_one_out":
        return [values * len(values) / max(1, len(values) - 1) for values in centered]
    return centered


def _center(rewards: Tensor, scale: bool) -> Tensor:
    if is_flat(rewards):  # a mean of equal numbers can round, and scaling would blow that up
        return torch.zeros(len(rewards))
    rewards = rewards.double()
    centered = rewards - rewards.mean()
    return (centered / (rewards.std() + EPSILON) if scale else centered).float()


def is_flat(rewards: Tensor) -> bool:
    return bool((rewards == rewards[:1]).all())
