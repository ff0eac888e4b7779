"""An episode is a prompt, all that the policy sampled after it, and their score."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
import torch

from burnish.data.conversation import Message
from burnish.data.groups import Ids, TokenSequence
from burnish.data.prompts import Prompt
from burnish.data.tree import shared_length
from burnish.rewards.base import Score
from burnish.rewards.figures import mean, score_metrics
from burnish.sampling.samples import Sample


@dataclass
class Dialogue:
    """What a multi-turn episode has beside its tokens."""

    messages: list[Message] = field(default_factory=list)  # the policy's have their text under "sampled"
    truncated: bool = False  # it ran out of max_turns or max_length
    tool_calls: int = 0
    tool_errors: int = 0
    prefill_tokens: int = 0


@dataclass(frozen=True)
class Episode:
    prompt: Prompt
    samples: list[Sample]  # one for each turn, with its whole context. One that failed at its start has none
    text: str  # of the last reply
    score: Score
    version: int = 0  # optimizer steps that the sampling policy had taken
    dialogue: Dialogue | None = None

    @property
    def is_scored(self) -> bool:
        return self.score.total is not None

    @property
    def truncated(self) -> bool:
        return self.dialogue.truncated if self.dialogue else self.samples[0].truncated

    @property
    def sampled_tokens(self) -> int:
        return sum(len(sample.ids) for sample in self.samples)

    @cached_property
    def sequence(self) -> TokenSequence:
        """Trains each sampled token once. A turn whose context does not go on from the last one starts a branch."""
        turns, branches = [sample.as_sequence() for sample in self.samples], list[TokenSequence]()
        for sample, turn in zip(self.samples, turns, strict=True):
            if branches and shared_length(branches[-1].ids, sample.prompt) == len(branches[-1].ids):
                earlier = branches.pop().trained
                turn.trained[: len(earlier)] = earlier
            branches.append(turn)
        return TokenSequence(
            np.concatenate([branch.ids for branch in branches]),
            np.concatenate([branch.trained for branch in branches]),
            self.score.total or 0.0,
            {"sampler_logprobs": torch.cat([turn.attached["sampler_logprobs"] for turn in turns])},
            branch_starts=tuple(np.cumsum([len(branch.ids) for branch in branches[:-1]]).tolist()),
        )

    def state(self) -> dict[str, Any]:
        """JSON values, without the prompt."""
        state = {"text": self.text, "score": asdict(self.score), "version": self.version}
        if not self.dialogue:
            return state | {"sample": _state_of(self.samples[0])}
        turns, before = [], self.prompt.ids
        for sample in self.samples:  # each context as a change of the last, or they would take the episode's square
            kept = shared_length(before, sample.prompt)
            turns.append({"kept": kept, "added": sample.prompt[kept:].tolist(), "sample": _state_of(sample)})
            before = _whole(sample)
        return state | {"turns": turns, "dialogue": asdict(self.dialogue)}

    @classmethod
    def from_state(cls, prompt: Prompt, state: dict[str, Any]) -> Self:
        rest = state["text"], Score(**state["score"]), state["version"]
        if "dialogue" not in state:
            return cls(prompt, [Sample(prompt.ids, **state["sample"])], *rest)
        samples, before = [], prompt.ids
        for turn in state["turns"]:
            context = np.concatenate([before[: turn["kept"]], np.array(turn["added"], np.int32)])
            samples.append(Sample(context, **turn["sample"]))
            before = _whole(samples[-1])
        return cls(prompt, samples, *rest, Dialogue(**state["dialogue"]))

    def record(self) -> dict[str, Any]:
        """A line of samples.jsonl."""
        line = {
            "prompt": self.prompt.value,
            "completion": self.text,
            **({"messages": self.dialogue.messages} if self.dialogue else {}),
            "answer": self.prompt.columns.get("answer"),
            "reward": self.score.total,
            "rewards": self.score.parts,
            **({} if self.score.cost is None else {"cost": self.score.cost}),
            "tokens": self.sampled_tokens,
            "truncated": self.truncated,
            "version": self.version,
            **({} if self.is_scored else {"error": self.score.error}),
        }
        taken = {*line, "step", "cost", "error"}
        return line | {f"logged/{name}" if name in taken else name: value for name, value in self.score.extras.items()}


def _state_of(sample: Sample) -> dict[str, Any]:
    return {name: getattr(sample, name) for name in ("limit", "ids", "logprobs", "finished", "truncated")}


def _whole(sample: Sample) -> Ids:
    return np.concatenate([sample.prompt, np.array(sample.ids, np.int32)])


Groups = list[list[Episode]]  # one for each prompt


def flat(groups: Groups) -> list[Episode]:
    return [episode for group in groups for episode in group]


def has_variance(group: list[Episode]) -> bool:
    return len({(episode.score.total, episode.score.cost) for episode in group if episode.is_scored}) > 1


def episode_metrics(episodes: Sequence[Episode]) -> dict[str, float | None]:
    metrics = {
        **score_metrics([episode.score for episode in episodes]),
        "completion_tokens": sum(episode.sampled_tokens for episode in episodes),
        "completion_length": mean(episode.sampled_tokens for episode in episodes),
        "surprise": mean(-logprob for episode in episodes for sample in episode.samples for logprob in sample.logprobs),
        "truncated": mean(episode.truncated for episode in episodes),
    }
    if dialogues := [episode.dialogue for episode in episodes if episode.dialogue]:
        metrics["turns"] = mean(len(episode.samples) for episode in episodes)
        metrics["tool_calls"] = mean(dialogue.tool_calls for dialogue in dialogues)
        metrics["tool_errors"] = mean(dialogue.tool_errors for dialogue in dialogues)
        metrics["prefill_tokens"] = sum(dialogue.prefill_tokens for dialogue in dialogues)
    return metrics


def failure_report(episodes: list[Episode], *, advise: bool = False) -> str:
    failed = [episode for episode in episodes if not episode.is_scored]
    first = f"The first, from {failed[0].prompt.where}: {failed[0].score.error}"
    advice = (
        "\nA reward should return a low score, such as 0, for a completion that it cannot read or that is wrong, "
        "and None only for a row that it does not apply to."
    )
    if failed[0].dialogue and str(failed[0].score.error).startswith(("env: ", "agent: ")):
        advice = "\nAn env or an agent must cope with any reply, and give a low reward for one that it cannot read."
    return f"scoring failed for {len(failed)} of {len(episodes)} samples. {first}{advice if advise else ''}"
