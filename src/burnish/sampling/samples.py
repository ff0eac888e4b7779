"""What a sampler is asked for and what it returns, whichever engine draws."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch

from burnish.config.sections import Rollout
from burnish.data.groups import Ids, TokenSequence


@dataclass(eq=False)
class Sample:
    """A request, which the sampler fills in."""

    prompt: Ids
    limit: int  # new tokens
    random: np.random.Generator  # its own stream, so the draw does not depend on the batch
    ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # at the temperature, over the whole vocabulary
    finished: bool = False
    truncated: bool = False
    number: int = 0  # its place in the rollout batch

    def as_sequence(self, score: float = 0.0) -> TokenSequence:
        """The sampled ids themselves: text is never tokenised again."""
        if len(self.ids) != len(self.logprobs):
            raise RuntimeError(f"The sampler gave {len(self.ids)} tokens and {len(self.logprobs)} log-probs.")
        sequence = TokenSequence.from_parts(self.prompt, self.ids, score)
        sequence.attached["sampler_logprobs"] = torch.tensor(self.logprobs)
        return sequence


@dataclass(frozen=True)
class SamplingParams:
    settings: Rollout
    eos_ids: frozenset[int]
    decode: Callable[[list[int]], str]  # with special tokens

    def append(self, sample: Sample, token: int, logprob: float) -> None:
        sample.ids.append(token)
        sample.logprobs.append(logprob)
        ended = token in self.eos_ids or self._reached_stop(sample.ids)
        sample.finished = ended or len(sample.ids) >= sample.limit
        sample.truncated = sample.finished and not ended

    def _reached_stop(self, ids: list[int]) -> bool:
        stops = self.settings.stop
        if not stops or len(ids) < self.settings.min_new_tokens:
            return False
        # A token is at least a byte. One more gives the first its context, such as a leading space.
        tail = ids[-max(len(stop.encode()) for stop in stops) - 1 :]
        now, before = self.decode(tail), self.decode(tail[:-1])
        return any(now.count(stop) > before.count(stop) for stop in stops)

    def trim(self, text: str) -> str:
        """The last token may run past the stop string. The text ends with the stop string itself."""
        ends = [text.rindex(stop) + len(stop) for stop in self.settings.stop if stop in text]
        return text[: max(ends)] if ends else text
