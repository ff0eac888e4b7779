"""One episode with placeholder replies, which shows that the template and the user's code work without any weights."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from burnish.config.sections import Rollout
from burnish.data.conversation import Conversation, Message
from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.model.info import ModelInfo
from burnish.observe.trace import Trace
from burnish.rewards.base import Score
from burnish.rollout.episodes import Episode
from burnish.rollout.player import Player
from burnish.rollout.turns import Turns
from burnish.sampling.sampler import Sampler
from burnish.sampling.samples import Request, SamplingParams

_REPLY: Message = {"role": "assistant", "content": "A sampled reply."}
# Of no real tool, since a call with made-up arguments could do harm.
_CALL = {"id": "call00001", "type": "function", "function": {"name": "a_sampled_call", "arguments": {}}}
_MOST_TURNS = 3


class _Placeholders(Sampler):
    def __init__(self, info: ModelInfo, template: Template, replies: list[list[int]]) -> None:
        self._replies = replies
        self._use(self, info, template)

    def running(self) -> AbstractContextManager[None]:
        return nullcontext()

    def step(self, requests: Sequence[Request]) -> None:
        for request in requests:
            request.sample.ids = (self._replies.pop(0) if self._replies[1:] else self._replies[0]).copy()
            request.sample.logprobs, request.sample.finished = [0.0] * len(request.sample.ids), True


def rehearse(player: Player, prompt: Prompt, info: ModelInfo, template: Template, settings: Rollout) -> Episode:
    """The episode has no score."""

    def ids_of(reply: Message) -> list[int]:
        [sequence] = template.dialogue(Conversation([{"role": "user", "content": "Go."}, reply], player.tools))
        return list(sequence.ids[sequence.trained].tolist())

    calls: list[Message] = [{"role": "assistant", "content": "", "tool_calls": [_CALL]}] if player.tools else []
    sampler, params = _Placeholders(info, template, list(map(ids_of, [*calls, _REPLY]))), SamplingParams.of(settings)
    turns = Turns(sampler, params, min(settings.max_turns, _MOST_TURNS), (0,))
    play = player.for_batch(template, params, Trace())
    sampler.run([prompt], lambda prompt: play(prompt, turns))
    if (played := turns.played).error:
        raise InputError(f"An episode on {prompt.where} with placeholder replies failed. {played.error}")
    return Episode(prompt, played.samples, played.text, Score(None, {}), dialogue=played.dialogue)
