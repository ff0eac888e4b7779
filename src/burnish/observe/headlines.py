"""The metrics that say how a run is going, for the console. Which of them a run has depends on its method."""

from collections.abc import Iterable, Mapping
from typing import Any

# In the order shown. A name that ends in / or @ stands for all that start with it.
_HEADLINES = (
    *("reward", "reward/", "pass@", "cost", "unsafe", "multiplier", "divergence", "loss", "accuracy", "margin"),
    *("chosen_reward", "rejected_reward", "desirable_reward", "undesirable_reward", "safety_accuracy"),
    *("kl", "answer_kl", "value_loss", "turns", "tool_calls", "tool_errors", "completion_length"),
)
_UNLESS_ZERO = ("truncated", "failed", "skipped")


def headlines(metrics: Mapping[str, Any], also: Iterable[str] = ()) -> str:
    """Such as `reward 0.5  kl 0.01`."""
    names = [name for headline in _HEADLINES for name in _named(headline, metrics)]
    parts = _named("reward/", metrics)
    repeats = [parts[0]] if len(parts) == 1 and metrics[parts[0]] == metrics.get("reward") else []
    repeats += ["loss"] if metrics.get("loss") == metrics.get("divergence") else []
    names = [name for name in names if name not in repeats] + list(filter(metrics.get, _UNLESS_ZERO))
    known = [name for name in dict.fromkeys([*names, *also]) if metrics.get(name) is not None]
    return "  ".join(f"{name} {metrics[name]:.4g}" for name in known)


def headlines_by_set(metrics: Mapping[str, Any], also: Iterable[str] = ()) -> dict[str, str]:
    """Of an evaluation's named sets, whose metrics are `SET/NAME`."""
    sets = [name.removesuffix("records") for name in metrics if name.endswith("/records")]

    def own(names: Iterable[str], prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in names if name.startswith(prefix)]

    return {
        prefix[:-1]: headlines({name: metrics[prefix + name] for name in own(metrics, prefix)}, own(also, prefix))
        for prefix in sets
    }


def _named(headline: str, metrics: Mapping[str, Any]) -> list[str]:
    return [name for name in metrics if name.startswith(headline)] if headline[-1] in "/@" else [headline]
