"""What a user's environment derives from and returns."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Step:
    """The answer to a reply. A tool may return one too, to give a reward or to end the episode."""

    observation: str | list[dict[str, Any]] | None = None  # a user turn's text, or messages
    reward: float = 0.0
    done: bool = False


class Env:
    """Reads each of the model's replies itself. One instance plays one episode, and any method may be async."""

    def reset(self, *arguments: Any, **row: Any) -> Any:
        """Takes the row's columns by name. Text that it returns joins the prompt's last message."""

    def step(self, reply: str) -> Any:
        """Returns a `Step`. It sees every reply, the last included."""
        raise NotImplementedError

    def close(self) -> Any:
        """Called however the episode ends."""
