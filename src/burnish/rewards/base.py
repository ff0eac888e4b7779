"""What every kind of reward takes and returns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Answer:
    prompt: str | list[dict[str, Any]]
    text: str
    ids: list[int]
    columns: Mapping[str, Any]
    opening: str = ""  # a tag that the rendered prompt left open, such as <think>


@dataclass(frozen=True)
class Verdict:
    """With neither a value nor an error, the reward does not apply to this answer."""

    value: float | None = None
    error: str | None = None
    no_answer: bool = False  # the text holds no answer, as opposed to a wrong one


class Scorer:
    def score(self, answers: Sequence[Answer]) -> list[Verdict]:
        raise NotImplementedError

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        """Why a row with these columns cannot be scored, if it cannot. Asked before the model loads."""
        return None

    def load(self) -> None:
        """Loads any weights now, so that a fault shows before training starts."""

    def close(self) -> None:
        """Ends any process or connection that scoring started."""
