"""What every kind of reward takes and returns."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

DOES_NOT_APPLY = "every reward returned None"


@dataclass(frozen=True)
class Transcript:
    """An exchange in the policy's own template, which is what other tools send to their reward servers."""

    plain_prompt: str  # without special tokens
    prompt: str
    whole: str


@dataclass(frozen=True)
class Completion:
    prompt: str | list[dict[str, Any]]
    text: str
    ids: list[int]
    columns: Mapping[str, Any]
    opening: str = ""  # a tag that the rendered prompt left open, such as <think>
    transcript: Callable[[], Transcript] | None = None
    verbatim: str | None = None  # the prompt and the text, as a server's client has already rendered them
    # Of a multi-turn episode, whose `text` is its last reply.
    messages: list[dict[str, Any]] | None = None  # all that follow the prompt
    environment: Any = None  # only on the rank that played it
    rank: int | None = None

    @property
    def turns(self) -> list[dict[str, Any]]:
        return self.messages or [{"role": "assistant", "content": self.text}]

    @property
    def prompt_text(self) -> str:
        return self.prompt if isinstance(self.prompt, str) else "\n\n".join(str(m["content"]) for m in self.prompt)


@dataclass(frozen=True)
class Verdict:
    """With neither a value nor an error, the reward does not apply to this completion."""

    value: float | None = None
    error: str | None = None
    no_answer: bool = False  # the text holds no answer, as opposed to a wrong one
    timed_out: bool = False  # with a value, a checker gave up and the answer counts as wrong
    metrics: dict[str, float] = field(default_factory=dict)  # from `log_metric`, for the completion's whole batch
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`


@dataclass(frozen=True)
class Score:
    total: float | None  # None if scoring failed. A failure is never a zero.
    parts: dict[str, float | None]
    error: str | None = None
    no_answer: bool = False
    cost: float | None = None
    cost_parts: dict[str, float | None] = field(default_factory=dict)
    timed_out: bool = False
    # The parts that failed, by their metric's name, and whether a higher value of each is better.
    failures: dict[str, bool] = field(default_factory=dict)
    metrics: dict[str, list[float]] = field(default_factory=dict)  # from `log_metric`: one value per function
    extras: dict[str, Any] = field(default_factory=dict)  # from `log_extra`


class Scorer:
    # A server sets this, so that it can serve others between time-outs. `score` then returns after the first one,
    # and each completion that has no verdict yet gets an error with `timed_out`.
    stops_at_timeout = False

    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        raise NotImplementedError

    def expect_columns(self, names: Iterable[str]) -> None:
        """Learns the columns of the whole dataset."""

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        """Why a row with these columns cannot be scored, if it cannot. Asked before the model loads."""
        return None

    def unreadable_gold(self, columns: Mapping[str, Any]) -> str | None:
        """Why the row's gold answer cannot be read whole, if it cannot. Rows are dropped and counted by this reason."""
        return None

    def spans_ranks(self) -> bool:
        """Whether all ranks score every completion together, rather than each its share."""
        return False

    def memory(self) -> int:
        """The bytes that its weights will take."""
        return 0

    def load(self) -> None:
        """Loads any weights now, so that a fault shows before training starts."""

    def close(self) -> None:
        """Ends any process or connection that scoring started."""
