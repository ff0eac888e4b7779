"""Learning rate schedules."""

import math

from burnish.config.sections import Optim

_EXPONENTIAL_FACTOR = 0.95  # per step


def learning_rate(settings: Optim, done: int, total: int) -> float:
    """The learning rate of the update that follows `done` earlier ones, in a run of `total`."""
    assert settings.lr is not None
    peak, floor = settings.lr, settings.min_lr
    warmup = settings.warmup if settings.warmup >= 1 else round(settings.warmup * total, 9)
    done -= done % settings.hold
    done, warmup = (done + 1, warmup) if settings.counting == "current" else (done, math.floor(warmup))
    if done < warmup:
        return peak * done / (warmup**1.5 if settings.schedule == "noam" else warmup)
    span = (settings.decay_steps or total) - warmup
    progress = min(1.0, (done - warmup) / (span if span > 0 else 1))
    match settings.schedule:
        case "linear":
            return floor + (peak - floor) * (1 - progress)
        case "cosine":
            return floor + (peak - floor) * (1 + math.cos(math.pi * progress)) / 2
        case "exponential":
            return max(floor, peak * _EXPONENTIAL_FACTOR ** (done - warmup))
        case "noam":
            return max(floor, peak / math.sqrt(max(1, done)))
    return peak
