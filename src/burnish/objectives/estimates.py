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
    if (count := len(values)) < 2:
        return None
    mean = statistics.fmean(values)
    if set(values) <= {0, 1}:
        centre, spread = mean + _Z**2 / (2 * count), _Z * math.sqrt(mean * (1 - mean) / count + _Z**2 / (4 * count**2))
        return (centre - spread) / (1 + _Z**2 / count), (centre + spread) / (1 + _Z**2 / count)
    return normal_interval(values)


def normal_interval(values: Sequence[float]) -> tuple[float, float] | None:
    if len(values) < 2:
        return None
    mean, spread = statistics.fmean(values), _Z * statistics.stdev(values) / math.sqrt(len(values))
    return mean - spread, mean + spread


def summarize_rewards(groups: Sequence[Sequence[float]], passing: float) -> dict[str, float]:
    """One prompt's samples are alike, so the interval is over prompts."""
    groups = [group for group in groups if group]
    bounds = interval([statistics.fmean(group) for group in groups])
    summary = dict(zip(("reward_low", "reward_high"), bounds or (), strict=False))
    most = max(map(len, groups), default=0)
    for k in sorted({most, *(2**power for power in range(most.bit_length()))}) if most else ():
        able = [group for group in groups if len(group) >= k]
        summary[f"pass@{k}"] = statistics.fmean(pass_at(k, len(own), sum(r >= passing for r in own)) for own in able)
    return summary
