"""The HTTP side: routes, limits, streams, and cancelling when the client leaves."""

import asyncio
import json
import socket
import time
import uuid
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from functools import cache
from typing import Any

import uvicorn
from starlette import types as asgi
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, StreamingResponse

from burnish.data.errors import RowError
from burnish.endpoint.choices import Json
from burnish.endpoint.requests import ChatRequest, CompletionRequest, Refusal, Sampling
from burnish.endpoint.services import Choose, Service
from burnish.errors import InputError
from burnish.observe.terminal import logger
from burnish.sampling.samples import Sample
from burnish.web import ServedConnection, read_body

MOST_BYTES = 4_000_000
_MOST_RUNNING = 4096  # choices; further requests are told to come back
_CHAT, _COMPLETIONS, _MODELS = "/v1/chat/completions", "/v1/completions", "/v1/models"

Notify = Callable[[str], None]  # says each notice once


class Server:
    """Serves on the running event loop until `stop`. `service_of` takes an API key, and may raise a Refusal."""

    def __init__(
        self, listener: socket.socket, model: str, service_of: Callable[[str], Service], notify: Notify | None = None
    ) -> None:
        self._model, self._service_of, self._running = model, service_of, 0
        self._notify = notify or cache(logger.info)
        self._card = {"id": model, "object": "model", "created": int(time.time()), "owned_by": "burnish"}
        # Clients drop an idle connection after 5 s. If the server did too, a request could meet it closing.
        options: dict[str, Any] = {"http": ServedConnection, "ws": "none", "lifespan": "off", "timeout_keep_alive": 30}
        self._web = uvicorn.Server(uvicorn.Config(self, log_config=None, log_level="warning", **options))
        self.task = asyncio.create_task(self._web.serve([listener]))

    async def stop(self) -> None:
        self._web.should_exit = True
        while not self.task.done():
            for connection in list(self._web.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([self.task], timeout=0.05)
        self.task.result()

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        try:
            with suppress(ClientDisconnect):
                response = await self._respond(Request(scope, receive))
                await response(scope, receive, send)
        except (Refusal, InputError, RowError) as error:
            refusal = _as_refusal(error)
            retry = {"x-should-retry": str(refusal.status == 429).lower()}  # which OpenAI's clients obey
            await JSONResponse(refusal.body, refusal.status, retry)(scope, receive, send)

    async def _respond(self, http: Request) -> asgi.ASGIApp:
        if "origin" in http.headers:  # the server has no pages, so every origin is foreign
            raise Refusal(403, "Requests from web pages are refused. Send it without an Origin header.")
        service = self._service_of(http.headers.get("authorization", "").removeprefix("Bearer "))
        path = http.scope["path"].rstrip("/")
        if http.method == "GET" and path in (_MODELS, f"{_MODELS}/{self._model}".rstrip("/")):
            return JSONResponse({"object": "list", "data": [self._card]} if path == _MODELS else self._card)
        if http.method != "POST" or path not in (_CHAT, _COMPLETIONS):
            raise Refusal(404, f"There is only POST {_CHAT}, POST {_COMPLETIONS} and GET {_MODELS}.")
        if (content := await read_body(http, MOST_BYTES)) is None:
            raise Refusal(413, f"The request has over {MOST_BYTES:,} bytes.")

        request = ChatRequest.read(content) if path == _CHAT else CompletionRequest.read(content)
        for notice in request.notices() if isinstance(request, ChatRequest) else ():
            self._notify(notice)
        chunks = asyncio.Queue[Json | None]()
        send = chunks.put_nowait if request.stream else None
        choices = service.chat(request, send) if isinstance(request, ChatRequest) else service.complete(request, send)
        bodies = self._bodies(request, choices, chunks)
        first = await _unless_disconnected(asyncio.ensure_future(anext(bodies)), http)  # a refusal comes before it
        if request.stream:
            return _EventStream(first, bodies)
        await bodies.aclose()
        return JSONResponse(first)

    async def _bodies(
        self, request: Sampling, choices: list[Choose], chunks: asyncio.Queue[Json | None]
    ) -> AsyncGenerator[Json, None]:
        """The response, or its chunks. Closing this cancels the choices."""
        if self._running + len(choices) > _MOST_RUNNING:
            raise Refusal(429, "Too many requests are running.")
        is_chat = isinstance(request, ChatRequest)
        head = {
            "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
            "object": "chat.completion" + ".chunk" * request.stream if is_chat else "text_completion",
            "created": int(time.time()),
            "model": self._model,
        }

        async def run(choose: Choose) -> tuple[Sample, Json]:
            sample, choice = await choose()
            if request.stream:
                chunks.put_nowait(choice)
            return sample, choice

        tasks = [asyncio.create_task(run(choose)) for choose in choices]
        finished = asyncio.gather(*tasks)
        finished.add_done_callback(lambda _: chunks.put_nowait(None))
        self._running += len(tasks)
        try:
            while chunk := await chunks.get():
                yield head | {"choices": [chunk]}
            samples, whole = zip(*await finished, strict=True)
            prompt, sampled = sum(len(s.prompt) for s in samples[:: request.n]), sum(len(s.ids) for s in samples)
            usage = {"prompt_tokens": prompt, "completion_tokens": sampled, "total_tokens": prompt + sampled}
            if not request.stream or (request.stream_options and request.stream_options.include_usage):
                yield head | {"choices": [] if request.stream else list(whole), "usage": usage}
        finally:
            self._running -= len(tasks)
            for task in tasks:
                task.cancel()
            await asyncio.gather(finished, *tasks, return_exceptions=True)


class _EventStream:
    def __init__(self, first: Json, rest: AsyncGenerator[Json, None]) -> None:
        self._first, self._rest = first, rest

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        async with aclosing(self._rest):
            sending = StreamingResponse(self._events(), media_type="text/event-stream").stream_response(send)
            await _unless_disconnected(asyncio.ensure_future(sending), Request(scope, receive))

    async def _events(self) -> AsyncGenerator[str, None]:
        yield _event(self._first)
        try:
            async for body in self._rest:
                yield _event(body)
        except (Refusal, InputError, RowError) as error:  # of one choice, after another has begun
            yield _event(_as_refusal(error).body)
        yield "data: [DONE]\n\n"


def _event(body: Json) -> str:
    return f"data: {json.dumps(body)}\n\n"  # in ASCII, as some clients also split lines at U+2028


def _as_refusal(error: Exception) -> Refusal:
    if isinstance(error, RowError):
        return Refusal(400, f"The prompt cannot be written: {error}.")
    return error if isinstance(error, Refusal) else Refusal(400, str(error))


async def _unless_disconnected(work: asyncio.Future[Any], http: Request) -> Any:
    """After the request's body, the only message is that the client has left."""
    leaving = asyncio.ensure_future(http.receive())
    try:
        await asyncio.wait([work, leaving], return_when=asyncio.FIRST_COMPLETED)
    finally:
        leaving.cancel()
        work.cancel()
        await asyncio.wait([work])
    if work.cancelled():
        raise ClientDisconnect
    return work.result()
