"""From prompts to completions, whichever backend draws the tokens."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np

from burnish.config.sections import Rollout
from burnish.data.groups import Ids
from burnish.data.template import Template
from burnish.errors import InputError
from burnish.model.forward import Model
from burnish.model.info import ModelInfo
from burnish.parallel.mesh import Mesh
from burnish.parallel.model import mesh_of
from burnish.sampling.builtin import TreeSampler
from burnish.sampling.dummy import DummySampler
from burnish.sampling.eager import EagerSampler
from burnish.sampling.event_loop import Arrival, EventLoop, OnToken
from burnish.sampling.samples import Request, Sample, SamplerBackend, SamplingParams

T = TypeVar("T")
U = TypeVar("U")


class Sampler:
    """Reads the model's weights as they are at each call of `run` or `complete`."""

    def __init__(self, model: Model, template: Template, cache_tokens: int, engine: str = "builtin") -> None:
        def build() -> SamplerBackend:
            return TreeSampler(model, cache_tokens) if model.backend else EagerSampler(model, cache_tokens)

        backend = DummySampler(model.info.vocabulary) if engine == "dummy" else model.gathered(build)
        self._use(backend, model.info, template, model)

    def _use(self, backend: SamplerBackend, info: ModelInfo, template: Template, model: Model | None = None) -> None:
        """A backend with weights of its own has no `model`."""
        self._backend, self._info, self._model = backend, info, model
        self.template, self.mesh, self.max_length = template, mesh_of(model) if model else Mesh(), info.max_length
        self._loop: EventLoop | None = None

    def complete(
        self, prompts: Sequence[Ids], settings: Rollout, seed: tuple[int, ...], first_place: int = 0
    ) -> list[Sample]:
        """`group_size` completions of each prompt in turn. The randomness of each comes from `seed` and its place."""
        params, size = SamplingParams.of(settings), settings.group_size
        arrivals = [
            Arrival(place * size + index, ids, params, (*seed, place, index))
            for place, ids in enumerate(prompts, first_place)
            for index in range(size)
        ]

        def finish(share: Sequence[Arrival]) -> list[Sample]:
            unfinished = requests = list(map(self._request, share))
            while unfinished:
                unfinished = self._step(unfinished)
            return [request.sample for request in requests]

        return self._spread(arrivals, finish)

    def run(self, items: Sequence[T], play: Callable[[T], Awaitable[U]]) -> list[U]:
        """Plays all items concurrently, each on one rank, and gives every rank the results in order.

        `play` runs on another thread's event loop, and may call `generate`. An error cancels the other items.
        """
        return self._spread(items, partial(self._play, play))

    async def generate(
        self, ids: Ids, params: SamplingParams, seed: tuple[int, ...], on_token: OnToken | None = None
    ) -> Sample:
        """Within `run`. `on_token` is called on the event loop with each token, its log-prob and the top log-probs."""
        if self._loop is None:
            raise RuntimeError("Sampler.generate works only within Sampler.run.")
        if not 0 < len(ids) < self.max_length:
            raise InputError(f"A prompt has {len(ids)} tokens. It needs at least 1 and at most {self.max_length - 1}.")
        if np.min(ids) < 0 or np.max(ids) >= self._info.vocabulary:
            raise InputError(f"A prompt has a token outside the model's vocabulary of {self._info.vocabulary}.")
        if params.max_new_tokens < 1:
            raise InputError(f"max_new_tokens is {params.max_new_tokens}. It must be at least 1.")
        params = replace(params, stop=tuple(params.stop), top_logprobs=min(params.top_logprobs, self._info.vocabulary))
        return await self._loop.generate(np.array(ids, np.int32), params, seed, on_token)

    def _spread(self, items: Sequence[T], work: Callable[[Sequence[T]], list[U]]) -> list[U]:
        def on_this_rank(share: Sequence[T]) -> list[U]:
            with self._backend.running():
                return work(share)

        spread = partial(self.mesh.data.spread, items, on_this_rank)
        return self._model.gathered(spread) if self._model else spread()

    def _play(self, play: Callable[[T], Awaitable[U]], items: Sequence[T]) -> list[U]:
        """Of the ranks that share one model, the first plays, and tells the others what joins and what leaves."""
        tensor, pipeline = self.mesh.tensor, self.mesh.pipeline
        loop = self._loop = EventLoop([] if tensor.rank or pipeline.rank else items, play)
        requests: list[Request] = []
        try:
            with loop:
                while not (changes := self._from_first(partial(loop.changes, len(requests)))).over:
                    requests += map(self._request, changes.arrivals)
                    cancelled = set(changes.cancelled)
                    for request in requests:
                        request.sample.finished = request.number in cancelled
                    if stepping := [request for request in requests if not request.sample.finished]:
                        self._step(stepping)
                        loop.deliver(stepping)
                    requests = [request for request in stepping if not request.sample.finished]
                return self._from_first(loop.results)
        finally:
            self._loop = None

    def _from_first(self, function: Callable[[], T]) -> T:
        return self.mesh.pipeline.once(lambda: self.mesh.tensor.once(function))

    def _request(self, arrival: Arrival) -> Request:
        number, ids, params, seed = arrival
        sample = Sample(ids, min(params.max_new_tokens, self.max_length - len(ids)))
        decode = partial(self.template.decode, special=True)
        return Request(sample, params, np.random.default_rng(list(seed)), self.template.stop_ids, decode, number)

    def _step(self, requests: list[Request]) -> list[Request]:
        """Returns those that are still unfinished."""
        self._backend.step(requests)
        for request in requests:
            if request.sample.finished:
                request.sample.text = self._text(request)
        return [request for request in requests if not request.sample.finished]

    def _text(self, request: Request) -> str:
        """With the special tokens that carry meaning, such as <think>, and without those that only frame a text."""
        tokenizer, sample = self.template.tokenizer, request.sample
        framing = {*request.eos_ids, tokenizer.pad_token_id, tokenizer.bos_token_id, tokenizer.unk_token_id}
        text = request.decode([token for token in sample.ids if token not in framing])
        return text if sample.truncated or sample.ids[-1] in request.eos_ids else request.params.trim(text)
