"""The endpoint of `agent` runs, where each API key belongs to one episode."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

from burnish.data.conversation import Message, Tools
from burnish.data.errors import RowError
from burnish.data.reply_parser import Reply
from burnish.data.template import Template
from burnish.endpoint.choices import ChatChoice, Json, Spelling
from burnish.endpoint.requests import ChatRequest, CompletionRequest, Refusal
from burnish.endpoint.server import Notify, Server
from burnish.endpoint.services import Choose, Send
from burnish.errors import InputError, summarize
from burnish.sampling.samples import Sample, SamplingParams
from burnish.web import listen, url_of

# Samples one choice. The seed is the choice's index, and then the client's seed if it gave one.
Handler = Callable[[list[Message], Tools, SamplingParams, tuple[int, ...]], Coroutine[Any, Any, tuple[Sample, Reply]]]


def _unknown_key() -> Refusal:
    return Refusal(401, "The API key is not that of a running episode.", code="invalid_api_key")


class _EpisodeService:
    def __init__(self, handler: Handler, defaults: SamplingParams, spelling: Spelling) -> None:
        self._handler, self._defaults, self._spelling = handler, defaults, spelling
        self._calls: set[asyncio.Task[Any]] = set()
        self._is_over = False
        self.failure: Exception | None = None

    def chat(self, request: ChatRequest, send: Send) -> list[Choose]:
        (messages, tools), params = request.conversation(), request.params(self._defaults)

        async def choose(index: int) -> tuple[Sample, Json]:
            sample, reply = await self._call(messages, tools, params, request.seed_of(index))
            return sample, ChatChoice(index, request, self._spelling, send).finish(sample, reply)

        return [partial(choose, index) for index in range(request.n)]

    def complete(self, request: CompletionRequest, send: Send) -> list[Choose]:
        raise Refusal(400, "An episode is recorded as a conversation. Call /v1/chat/completions.")

    async def _call(self, *arguments: Any) -> tuple[Sample, Reply]:
        if self._is_over:
            raise _unknown_key()
        self._calls.add(call := asyncio.create_task(self._handler(*arguments)))
        try:
            return await call
        except asyncio.CancelledError:
            if self._is_over:
                raise _unknown_key() from None
            raise
        except (InputError, RowError):
            raise
        except Exception as error:
            self.failure = self.failure or error
            raise Refusal(500, summarize(error)) from error
        finally:
            self._calls.discard(call)

    async def end(self) -> None:
        self._is_over = True
        for call in self._calls:
            call.cancel()
        await asyncio.gather(*self._calls, return_exceptions=True)


class AgentEndpoint:
    """One server on loopback, which runs while any episode is connected. `defaults` fill what a request leaves out."""

    def __init__(self, template: Template, defaults: SamplingParams, notify: Notify | None = None) -> None:
        self._defaults, self._spelling, self._notify = defaults, Spelling(template), notify
        self._episodes: dict[str, _EpisodeService] = {}
        self._server: Server | None = None
        self._url = ""

    @asynccontextmanager
    async def connected(self, handler: Handler) -> AsyncIterator[tuple[str, str]]:
        """Gives the base URL and a key. The handler's InputError or RowError is a 400. Any other error is a 500,
        and is raised here at the end, whatever the agent made of it."""
        if self._server is None:
            listener = listen("127.0.0.1", 0)
            self._server = Server(listener, "policy", self._service_of, self._notify)
            self._url = f"{url_of(listener)}/v1"
        key = secrets.token_urlsafe(24)
        episode = self._episodes[key] = _EpisodeService(handler, self._defaults, self._spelling)
        try:
            yield self._url, key
        finally:
            del self._episodes[key]
            server, self._server = (None, self._server) if self._episodes else (self._server, None)
            try:
                await episode.end()
            finally:
                if server:
                    await server.stop()
            if episode.failure:
                raise episode.failure

    def _service_of(self, key: str) -> _EpisodeService:
        if key not in self._episodes:
            raise _unknown_key()
        return self._episodes[key]
