"""Rewards to advantages."""

from itertools import accumulate

import torch
from torch import Tensor
from torch.nn.functional import pad

EPSILON = 1e-6


def advantages(groups: list[Tensor], baseline: str, scale: bool, epsilon: float = EPSILON) -> list[Tensor]:
    """One advantage per reward. `scale` divides by the sample standard deviation of what the baseline covers."""
    if baseline == "none" or not groups:
        return [rewards.float() for rewards in groups]
    if baseline == "best":
        return list(map(_best, groups))
    if baseline == "batch":
        return list(_center(torch.cat(groups), scale, epsilon).split([len(rewards) for rewards in groups]))
    centered = [_center(rewards, scale, epsilon) for rewards in groups]
    if baseline == "leave_one_out":
        return [values * len(values) / max(1, len(values) - 1) for values in centered]
    return centered


def whiten(parts: list[Tensor]) -> list[Tensor]:
    """To mean 0 and deviation 1 over all of them together."""
    return list(_center(torch.cat(parts), True, 1e-8).split([len(part) for part in parts])) if parts else []


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """One completion's advantages and returns. `values` are of the states before its tokens; the last state's is 0."""
    deltas = rewards.double() + gamma * pad(values.double()[1:], (0, 1)) - values
    backwards = accumulate(reversed(deltas.tolist()), lambda later, delta: delta + gamma * lam * later)
    estimates = values.new_tensor(list(backwards)).flip(0)
    return estimates, estimates + values


def sums_to_go(per_token: Tensor) -> Tensor:
    return per_token.flip(0).cumsum(0).flip(0)


def overlength(length: int, limit: int, buffer: int | None) -> float:
    """Rises from 0 to 1 over the last `buffer` tokens before `limit`, by default the last fifth."""
    buffer = min(buffer, limit) if buffer else max(1, limit // 5)
    return max(0, length - (limit - buffer)) / buffer


def _best(rewards: Tensor) -> Tensor:
    """1 for the highest rewards, else 0. Where all are equal, only their sign says whether they are worth keeping."""
    is_best = rewards == rewards.max()
    return (rewards > 0 if is_best.all() else is_best).float()


def _center(rewards: Tensor, scale: bool, epsilon: float) -> Tensor:
    if (rewards == rewards[:1]).all():  # a mean of equal numbers can round, and scaling would blow that up
        return torch.zeros(len(rewards))
    rewards = rewards.double()
    centered = rewards - rewards.mean()
    return (centered / (rewards.std() + epsilon) if scale else centered).float()
