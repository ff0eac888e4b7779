"""The metric that picks a run's best checkpoint, and which way is better."""

from dataclasses import dataclass
from typing import Self

from burnish.errors import suggest

_OF_REWARDS = {
    **dict.fromkeys(("reward", "reward_low", "reward_high", "pass@k"), True),
    **dict.fromkeys(("cost", "unsafe", "truncated", "no_answer", "tool_errors", "answer_kl"), False),
}
_OF_RANKINGS = {"accuracy": True, "margin": True}
_HIGHER_IS_BETTER = {"loss": False, "divergence": False, **_OF_RANKINGS, **_OF_REWARDS}


@dataclass(frozen=True)
class BestMetric:
    name: str
    higher_is_better: bool

    @classmethod
    def parse(cls, text: str) -> Self:
        """`max:NAME`, `min:NAME`, or the name of a metric that we know, with or without TRL's `eval_` in front."""
        direction, _, name = text.partition(":")
        if direction in ("max", "min") and name:
            return cls(name, direction == "max")
        name = text.removeprefix("eval_").removeprefix("eval/")
        if (kind := _kind(name)) is None:
            raise ValueError(
                f"'{text}' is no metric that we know to be better high or low. {suggest(name, _HIGHER_IS_BETTER)} "
                f"For any other, write max:{name} or min:{name}"
            )
        return cls(name, _HIGHER_IS_BETTER[kind])

    def check(self, method: str, *, has_rewards: bool) -> None:
        """As far as the method tells. The evaluation before the first step shows the rest."""
        kind = _kind(self.name)
        has_no_rankings = method in ("sft", "pretrain", "distill") and kind in _OF_RANKINGS
        is_offline_metric = kind == "loss" or kind in _OF_RANKINGS
        if is_offline_metric if has_rewards else has_no_rankings or (kind in _OF_REWARDS and method != "distill"):
            usual = "reward" if has_rewards else "loss"
            raise ValueError(f"checkpoint.best: an evaluation of {method} has no '{self.name}'; take {usual}")


def _kind(name: str) -> str | None:
    """A name is METRIC, SET/METRIC, METRIC/PART or SET/METRIC/PART."""
    for word in name.split("/")[:2]:
        kind = "pass@k" if word.startswith("pass@") else "loss" if word.endswith("_loss") else word
        if kind in _HIGHER_IS_BETTER:
            return kind
    return None
