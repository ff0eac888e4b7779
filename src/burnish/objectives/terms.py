"""What an objective receives and returns."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from burnish.data.groups import Group, TokenSequence


@dataclass(frozen=True)
class Wants:
    """Which results the model computes."""

    entropy: bool = False
    temperature: float = 1.0


@dataclass
class TokenResults:
    """The model's results for one sequence, in float32."""

    sequence: TokenSequence
    logprobs: Tensor  # of each trained token
    entropy: Tensor  # at each trained token; empty unless wanted
    balance: Tensor | None = None  # a mixture of experts' own balancing loss, weighted


class Term(NamedTuple):
    """A sum that the loop divides by the whole step's count of `per`, and logs under its name.

    `per` is "token", "sequence" or "group", or "max" to log the largest value.
    The loss is the sum of the terms times their weights, so a weight of 0 makes a metric.
    """

    total: Tensor
    per: str
    weight: float = 0.0


Objective = Callable[[list[TokenResults]], dict[str, Term]]

UNITS = ("token", "sequence", "group")


def count_units(groups: Iterable[Group]) -> Counter[str]:
    counts: Counter[str] = Counter()
    for group in groups:
        counts.update(token=sum(sequence.num_trained for sequence in group), sequence=len(group), group=1)
    return counts
