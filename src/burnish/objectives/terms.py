"""What an objective receives and returns."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from burnish.data.groups import Group, TokenSequence, ordered_pairs


@dataclass(frozen=True)
class Outputs:
    """Which results the model computes."""

    logprobs: bool = True
    entropy: bool = False
    scores: bool = False
    temperature: float = 1.0
    values: bool = False
    head_only: bool = False  # no gradient reaches the backbone
    last_score_only: bool = False
    states: bool = False
    # A `TeacherStates`, for the divergence from it. The log-probs then come free, if they need no gradient.
    teacher: Any = None
    every_token: bool = False  # also those that predict nothing are computed
    routing: Any = None  # a `Routing`, which watches a mixture of experts' routers

    @property
    def predicts(self) -> bool:
        return self.logprobs or self.teacher is not None

    @property
    def scored(self) -> slice:
        """Which of a sequence's tokens get a score."""
        return slice(-1, None) if self.last_score_only else slice(None)


@dataclass
class TokenResults:
    """The model's results for one sequence, in float32."""

    sequence: TokenSequence
    # Each is empty unless it is wanted.
    logprobs: Tensor  # of each trained token
    entropy: Tensor  # at each trained token
    scores: Tensor  # the score head's output at every token, unless only the last is wanted
    values: Tensor | None = None  # [trained tokens, critics]: each critic's value of the state before the token
    states: Tensor | None = None  # [trained tokens, width]: the final hidden state before the token
    divergence: Tensor | None = None  # from the teacher's distribution, at each trained token

    def named(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}

    def tensors(self, device: Any) -> dict[str, Any]:
        """Compact copies, by name."""
        return {name: value.to(device, copy=True) for name, value in self.named().items()}


class Term(NamedTuple):
    """A sum that the loop divides by the whole step's count of `per`, and logs under its name.

    `per` is a unit that `count_units` counts, or "max" to log the largest value.
    The loss is the sum of the terms times their weights, so a weight of 0 makes a metric.
    """

    total: Tensor
    per: str
    weight: float = 0.0


Objective = Callable[[list[TokenResults]], dict[str, Term]]


def count_units(groups: Iterable[Group], *, ranked: bool = False) -> Counter[str]:
    counts: Counter[str] = Counter()
    for group in groups:
        tokens = sum(sequence.num_trained for sequence in group)
        counts.update({"token": tokens, f"token/{group[0].source}": tokens, "sequence": len(group), "group": 1})
        if ranked:
            top = max(sequence.score for sequence in group)
            counts["pair"] += len(ordered_pairs(group))
            counts["best_token"] += sum(sequence.num_trained for sequence in group if sequence.score == top)
    return counts


def set_aside(terms: dict[str, Term], is_taken: Callable[[str], bool]) -> dict[str, Term]:
    """Burnish's own metrics keep their names, which warnings and reports read. A namesake becomes objective/NAME."""
    if not isinstance(terms, dict):
        return terms  # the pass refuses it, with a message
    return {f"objective/{name}" if is_taken(str(name)) else name: term for name, term in terms.items()}


def with_terms(terms: dict[str, Term], added: dict[str, Term]) -> dict[str, Term]:
    return set_aside(terms, added.__contains__) | added if isinstance(terms, dict) else terms
