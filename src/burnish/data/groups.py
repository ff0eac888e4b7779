"""What every method trains on: token sequences, in groups that are compared."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

Ids = NDArray[np.int32]


@dataclass(eq=False)
class TokenSequence:
    ids: Ids
    trained: NDArray[np.bool_]  # per token: whether it is a target. The first never is.
    score: float = 0.0  # a reward or a rank; higher is better
    attached: dict[str, torch.Tensor] = field(default_factory=dict)  # such as advantages or reference log-probs
    source: str = ""  # which part of a mixture it is from
    stale: bool = False  # whether older weights than the trainer's sampled it
    # An episode whose history was rewritten has its branches one after another. Each sees only its own tokens.
    branch_starts: tuple[int, ...] = ()  # of all but the first

    @classmethod
    def from_parts(cls, prompt: ArrayLike, completion: ArrayLike, score: float = 0.0) -> Self:
        head, tail = np.asarray(prompt, np.int32), np.asarray(completion, np.int32)
        return cls(np.concatenate([head, tail]), np.arange(len(head) + len(tail)) >= max(1, len(head)), score)

    @property
    def num_trained(self) -> int:
        return int(self.trained.sum())

    @property
    def context(self) -> Ids:
        """The tokens that some target is predicted from. The rest need no forward pass for log-probs."""
        return self.ids[: np.flatnonzero(self.trained)[-1]]

    @property
    def branches(self) -> list[Self]:
        if not self.branch_starts:
            return [self]
        parts = zip(np.split(self.ids, self.branch_starts), np.split(self.trained, self.branch_starts), strict=True)
        return [replace(self, ids=ids, trained=trained, attached={}, branch_starts=()) for ids, trained in parts]

    def cut(self, length: int) -> Self:
        return replace(self, ids=self.ids[:length], trained=self.trained[:length])

    def state(self) -> dict[str, Any]:
        ids, trained = torch.tensor(self.ids), torch.tensor(self.trained)
        plain = {"score": self.score, "stale": self.stale, "branch_starts": list(self.branch_starts)}
        return {"ids": ids, "trained": trained, "attached": self.attached, **plain}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        values = state | {"ids": state["ids"].numpy(), "trained": state["trained"].numpy()}
        values["branch_starts"] = tuple(state.get("branch_starts", ()))
        return cls(**values)


Group = list[TokenSequence]


def ordered_pairs(group: Group) -> list[tuple[int, int]]:
    """(better, worse) indices. Ties form no pair, and nor do equal sequences, which no model can tell apart."""
    return [
        (high, low)
        for high, better in enumerate(group)
        for low, worse in enumerate(group)
        if better.score > worse.score and not np.array_equal(better.ids, worse.ids)
    ]


def tokens_of(group: Group) -> list[tuple[bytes, bytes]]:
    """Equal for groups that train the same tokens."""
    return [(sequence.ids.tobytes(), sequence.trained.tobytes()) for sequence in group]


def prompt_key(group: Group) -> bytes:
    """The first prompt's tokens, or those that start a plain text."""
    sequence = group[0]
    start = int(np.argmax(sequence.trained)) if sequence.trained.any() else len(sequence.ids)
    return sequence.ids[: start if start > 1 else 64].tobytes()
