"""One multi-turn episode's calls to the policy, recorded as token ids."""

import zlib
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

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


@dataclass(frozen=True)
class _Call:
    messages: list[Message]
    sample: Sample
    reply: Reply
    conversation: str
    order: tuple[int, ...]  # by content, with the longest conversation last


class Turns:
    def __init__(self, sampler: Sampler, params: SamplingParams, max_turns: int, seed: tuple[int, ...]) -> None:
        self._sampler, self.params, self._max_turns, self.seed = sampler, params, max_turns, seed
        self.played = Played(rank=sampler.mesh.world.rank)
        self.is_served = False  # to a client of the OpenAI API, whose replies end before their stop string
        self._asked: Counter[int] = Counter()  # by context
        self._last: list[Message] = []
        self._calls: list[_Call] = []  # as they finished
        self._running: list[str] = []  # the conversation of each call under way
        self._concurrent: list[set[str]] = []  # groups of conversations whose calls overlapped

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
        draw, conversation = (key, self._asked[key]), self._begin(messages)
        try:
            sample = await self._sampler.generate(context, fitting, (*self.seed, *draw))
        finally:
            self._running.remove(conversation)
        reply = self._history.record(messages, tools, context, sample.ids, params.stop if self.is_served else ())
        self.played.samples.append(sample)
        dialogue.truncated |= sample.truncated and room <= params.max_new_tokens
        dialogue.prefill_tokens += sample.prefilled
        dialogue.tool_calls += len(reply.message.get("tool_calls") or ()) + len(reply.errors)
        dialogue.tool_errors += len(reply.errors)
        self._calls.append(_Call(messages, sample, reply, conversation, (len(messages), len(context), *draw)))
        self._log(messages, reply)
        return sample, reply

    def _begin(self, messages: list[Message]) -> str:
        """Returns the call's conversation, which is known by the messages before its first reply."""
        conversation = repr([m["content"] for m in takewhile(lambda m: m["role"] != "assistant", messages)])
        if self._running:
            group = {conversation, *self._running}
            apart = [other for other in self._concurrent if not other & group]
            self._concurrent = [*apart, group.union(*(other for other in self._concurrent if other & group))]
        self._running.append(conversation)
        return conversation

    def order_concurrent_calls(self) -> None:
        """At the episode's end. Whole conversations are sorted, since which of their calls overlap is timing too."""
        for group in self._concurrent:
            places = [place for place, call in enumerate(self._calls) if call.conversation in group]
            ordered = sorted((self._calls[place] for place in places), key=lambda call: call.order)
            for place, call in zip(places, ordered, strict=True):
                self._calls[place] = call
        self.played.samples, self.played.dialogue.messages, self._last = [call.sample for call in self._calls], [], []
        for call in self._calls:
            self._log(call.messages, call.reply)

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
