"""What an evaluation can say from its samples, and how surely."""

import math
import statistics
from collections.abc import Sequence

_Z = 1.959964  # for 95%


def pass_at(k: int, samples: int, right: int) -> float:
    """The chance that k of these samples, drawn without replacement, hold a right one."""
    return 1 - math.comb(samples - right, k) / math.comb(samples, k)


def interval(values: Sequence[float]) -> tuple[float, float] | None:
    """For the mean, at 95%: Wilson's if every value is 0 or 1, else the normal one."""
    if len(values) < 2 or not set(values) <= {0, 1}:
        return normal_interval(values)
    mean, count = statistics.fmean(values), len(values)
    centre, spread = mean + _Z**2 / (2 * count), _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2))
    scale = 1 + _Z**2 / count
    return max(0.0, (centre - spread) / scale), min(1.0, (centre + spread) / scale)  # whatever the rounding


def normal_interval(values: Sequence[float]) -> tuple[float, float] | None:
    if len(values) < 2:
        return None
    mean, spread = statistics.fmean(values), _Z * statistics.stdev(values) / math.sqrt(len(values))
    return mean - spread, mean + spread


def reward_interval(groups: Sequence[Sequence[float]]) -> dict[str, float]:
    """One prompt's samples are alike, so the interval is over prompts."""
    bounds = interval([statistics.fmean(group) for group in groups])
    return dict(zip(("reward_low", "reward_high"), bounds or (), strict=False))


def pass_rates(groups: Sequence[Sequence[bool]]) -> dict[str, float]:
    """`groups` are of one size, and say which of a prompt's samples are correct."""
    size = len(groups[0])
    ks = sorted({size, *(2**power for power in range(size.bit_length()))})
    return {f"pass@{k}": statistics.fmean(pass_at(k, size, sum(group)) for group in groups) for k in ks}
