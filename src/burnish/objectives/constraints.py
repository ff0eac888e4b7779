"""Guards against reward hacking: Safe RLHF's multiplier and BSPO's targets. docs/ppo.md has the formulas."""

import math
from dataclasses import dataclass, field

from torch import Tensor

from burnish.config.online import Safety


@dataclass
class Multiplier:
    log: float
    costs: list[float] = field(default_factory=list)  # the latest
    batches: int = 0

    @property
    def value(self) -> float:
        return math.exp(self.log)

    def update(self, costs: list[float], settings: Safety, held: int = 0) -> None:
        """`held` batches pass before the delay starts."""
        self.costs, self.batches = [*self.costs, *costs][-settings.window :], self.batches + 1
        if costs and self.batches > held + settings.delay:
            excess = sum(self.costs) / len(self.costs) - settings.threshold
            # The step grows with the multiplier, so one unbounded step down could switch the constraint off for good.
            step = max(-1.0, settings.lr * self.value * excess)
            self.log = min(math.log(settings.max_multiplier), self.log + step)

    def mix(self, reward_advantages: Tensor, cost_advantages: Tensor) -> Tensor:
        return (reward_advantages - self.value * cost_advantages) / (1 + self.value)


def supported_targets(returns: Tensor, unsupported: Tensor, value: float) -> Tensor:
    """The critic's targets, with `value` for each state that follows an unsupported token."""
    targets = returns.clone()
    targets[1:][unsupported[:-1]] = value
    return targets
