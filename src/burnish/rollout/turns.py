"""One multi-turn episode's calls to the policy, recorded as token ids."""

import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property

from burnish.data.chat_history import ChatHistory, Reply
from burnish.data.conversation import Message, Tools
from burnish.rollout.episodes import Dialogue
from burnish.sampling.sampler import Sampler
from burnish.sampling.samples import Sample, SamplingParams


class OutOfRoom(Exception):
    """The episode has used up its turns or its length."""


@dataclass
class Played:
    """An episode before it is scored."""

    samples: list[Sample] = field(default_factory=list)
    dialogue: Dialogue = field(default_factory=Dialogue)
    reward: float | None = None  # the environment's or the agent's own
    error: str | None = None
    rank: int = 0  # that played it, and has its environment
    opening: str = ""  # what the environment added to the prompt

    @property
    def text(self) -> str:
        return self.samples[-1].text if self.samples else ""

    def add_reward(self, value: float) -> None:
        self.reward = (self.reward or 0.0) + value


class Turns:
    def __init__(self, sampler: Sampler, params: SamplingParams, max_turns: int, seed: tuple[int, ...]) -> None:
        self._sampler, self.params, self._max_turns, self.seed = sampler, params, max_turns, seed
        self.played = Played(rank=sampler.mesh.world.rank)
        self.is_served = False  # to a client of the OpenAI API, whose replies end before their stop string
        self._asked: Counter[int] = Counter()  # by context
        self._last: list[Message] = []

    @cached_property
    def _history(self) -> ChatHistory:
        """What an environment or an agent puts in the prompt may come from anywhere, so it stays text."""
        return ChatHistory(self._sampler.template, trusts_prompt=not (self.played.opening or self.is_served))

    async def take(
        self, messages: list[Message], tools: Tools, params: SamplingParams | None = None
    ) -> tuple[Sample, Reply]:
        params, dialogue, max_length = params or self.params, self.played.dialogue, self._sampler.max_length
        if self._asked.total() >= self._max_turns:
            dialogue.truncated = True
            raise OutOfRoom(f"the episode has had its rollout.max_turns={self._max_turns} turns")
        context = self._history.context(messages, tools)
        if (room := max_length - len(context)) <= 0:
            dialogue.truncated = True
            raise OutOfRoom(f"{len(context)} tokens leave no room for a reply within max_length={max_length}")
        # By content, so that the order in which an agent's concurrent calls arrive does not change their draws.
        key = zlib.crc32(context.tobytes())
        self._asked[key] += 1
        fitting = replace(params, max_new_tokens=min(params.max_new_tokens, room))
        sample = await self._sampler.generate(context, fitting, (*self.seed, key, self._asked[key]))
        reply = self._history.record(messages, tools, context, sample.ids, params.stop if self.is_served else ())
        self.played.samples.append(sample)
        dialogue.truncated |= sample.truncated and room <= params.max_new_tokens
        dialogue.prefill_tokens += sample.prefilled
        dialogue.tool_calls += len(reply.message.get("tool_calls") or ()) + len(reply.errors)
        dialogue.tool_errors += len(reply.errors)
        self._log(messages, reply)
        return sample, reply

    def _log(self, messages: list[Message], reply: Reply) -> None:
        """A call that does not go on from the last one, as an agent's may not, is logged whole."""
        known = len(self._last)
        continues = 0 < known <= len(messages) and messages[: known - 1] == self._last[:-1]
        continues = continues and _gist(messages[known - 1]) == _gist(self._last[-1])
        self.played.dialogue.messages += [*messages[known * continues :], reply.message | {"sampled": reply.text}]
        self._last = [*messages, reply.message]


def _gist(message: Message) -> tuple[str, str, list[str]]:
    """What every client sends back of a reply."""
    called = [call["function"]["name"] for call in message.get("tool_calls") or ()]
    return message["role"], message["content"].strip(), called[:1]
