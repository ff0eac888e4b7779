"""What answers a request: here a model, and in `agents` an episode."""

import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import numpy as np

from burnish.data.chat_history import ChatHistory
from burnish.data.groups import Ids
from burnish.data.reply_parser import ReplyParser, grammar_of
from burnish.endpoint.choices import ChatChoice, Json, Spelling, TextChoice
from burnish.endpoint.requests import ChatRequest, CompletionRequest, Refusal, Sampling
from burnish.sampling.sampler import Sampler
from burnish.sampling.samples import Sample, SamplingParams

Send = Callable[[Json], None] | None  # takes a choice's chunks, if the response is streamed
Choose = Callable[[], Coroutine[Any, Any, tuple[Sample, Json]]]  # gives a whole choice, or its last chunk


class Service(Protocol):
    """Its methods refuse what they can before anything is sampled, and give a function for each choice."""

    def chat(self, request: ChatRequest, send: Send) -> list[Choose]: ...

    def complete(self, request: CompletionRequest, send: Send) -> list[Choose]: ...


@dataclass
class ModelService:
    """It keeps no conversation: each request is rendered by the template, and the KV cache finds its prefix."""

    sampler: Sampler
    defaults: SamplingParams

    def __post_init__(self) -> None:
        self._template, self._spelling = self.sampler.template, Spelling(self.sampler.template)

    def chat(self, request: ChatRequest, send: Send) -> list[Choose]:
        (messages, tools), params = request.conversation(), request.params(self.defaults)
        history = ChatHistory(self._template, trusts_prompt=False)
        context = self._fitting(history.context(messages, tools), "messages")

        async def choose(index: int) -> tuple[Sample, Json]:
            choice = ChatChoice(index, request, self._spelling, send)
            parser = ReplyParser(grammar_of(self._template), context, tools, params.stop) if send else None
            on_token = partial(choice.on_token, parser) if parser else None
            sample = await self.sampler.generate(context, params, _seed(request, index), on_token)
            return sample, choice.finish(sample, history.record(messages, tools, context, sample.ids, params.stop))

        return [partial(choose, index) for index in range(request.n)]

    def complete(self, request: CompletionRequest, send: Send) -> list[Choose]:
        params, prompts = request.params(self.defaults), list(map(self._prompt_ids, request.prompt))

        async def choose(index: int) -> tuple[Sample, Json]:
            given, ids = request.prompt[index // request.n], prompts[index // request.n]
            echoed = "" if not request.echo else given if isinstance(given, str) else self._template.decode(ids)
            choice = TextChoice(index, self._spelling, ids, params.stop, request.logprobs is not None, echoed)
            on_token = (lambda *token: send(choice.chunk([token]))) if send else None
            sample = await self.sampler.generate(ids, params, _seed(request, index), on_token)
            return sample, choice.finish(sample)

        return [partial(choose, index) for index in range(len(prompts) * request.n)]

    def _prompt_ids(self, prompt: str | list[int]) -> Ids:
        """A text gets a BOS where the tokenizer adds one, and its control tokens are read as such."""
        if isinstance(prompt, str):
            prompt, bos = self._template.encode(prompt).tolist(), self._template.bos
            prompt = prompt if prompt[:1] == bos else [*bos, *prompt]
        return self._fitting(np.array(prompt, np.int32), "prompt")

    def _fitting(self, ids: Ids, param: str) -> Ids:
        if len(ids) >= self.sampler.max_length:
            problem = f"The prompt has {len(ids)} tokens, and the maximum context length is {self.sampler.max_length}."
            raise Refusal(400, problem, param, "context_length_exceeded")
        return ids


def _seed(request: Sampling, choice: int) -> tuple[int, ...]:
    return (secrets.randbits(64),) if request.seed is None else request.seed_of(choice)
