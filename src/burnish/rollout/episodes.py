"""An episode is a prompt, its completion and their score."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, Self

from burnish.data.groups import TokenSequence
from burnish.data.prompts import Prompt
from burnish.rewards.base import Score
from burnish.rewards.figures import mean, score_metrics
from burnish.sampling.samples import Sample


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    sample: Sample
    text: str
    score: Score
    version: int = 0  # optimizer steps that the sampling policy had taken

    @property
    def is_scored(self) -> bool:
        return self.score.total is not None

    @cached_property
    def sequence(self) -> TokenSequence:
        return self.sample.as_sequence(self.score.total or 0.0)

    def state(self) -> dict[str, Any]:
        """JSON values, without the prompt."""
        sample = {name: getattr(self.sample, name) for name in ("limit", "ids", "logprobs", "finished", "truncated")}
        return {"sample": sample, "text": self.text, "score": asdict(self.score), "version": self.version}

    @classmethod
    def from_state(cls, prompt: Prompt, state: dict[str, Any]) -> Self:
        sample = Sample(prompt.ids, text=state["text"], **state["sample"])
        return cls(prompt, sample, state["text"], Score(**state["score"]), state["version"])

    def record(self) -> dict[str, Any]:
        """A line of samples.jsonl."""
        line = {
            "prompt": self.prompt.value,
            "completion": self.text,
            "answer": self.prompt.columns.get("answer"),
            "reward": self.score.total,
            "rewards": self.score.parts,
            **({} if self.score.cost is None else {"cost": self.score.cost}),
            "tokens": len(self.sample.ids),
            "truncated": self.sample.truncated,
            "version": self.version,
            **({} if self.is_scored else {"error": self.score.error}),
        }
        taken = {*line, "step", "cost", "error"}
        return line | {f"logged/{name}" if name in taken else name: value for name, value in self.score.extras.items()}


Groups = list[list[Episode]]  # one for each prompt


def flat(groups: Groups) -> list[Episode]:
    return [episode for group in groups for episode in group]


def has_variance(group: list[Episode]) -> bool:
    return len({(episode.score.total, episode.score.cost) for episode in group if episode.is_scored}) > 1


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    return {
        **score_metrics([episode.score for episode in episodes]),
        "completion_tokens": sum(len(episode.sample.ids) for episode in episodes),
        "completion_length": mean(len(episode.sample.ids) for episode in episodes),
        "surprise": mean(-logprob for episode in episodes for logprob in episode.sample.logprobs),
        "truncated": mean(episode.sample.truncated for episode in episodes),
    }


def failure_report(episodes: list[Episode], *, advise: bool = False) -> str:
    failed = [episode for episode in episodes if not episode.is_scored]
    first = f"The first, from {failed[0].prompt.where}: {failed[0].score.error}"
    advice = (
        "\nA reward should return a low score, such as 0, for a completion that it cannot read or that is wrong, "
        "and None only for a row that it does not apply to."
    )
    return f"scoring failed for {len(failed)} of {len(episodes)} samples. {first}{advice if advise else ''}"
