"""A reward over HTTP. Requests that arrive while one batch is scored make up the next."""

import asyncio
import hmac
import json
import signal
import socket
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice
from queue import Empty, Queue

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from burnish.errors import summarize
from burnish.observe.logs import to_json
from burnish.observe.terminal import note
from burnish.rewards import protocols
from burnish.rewards.base import Answer
from burnish.rewards.mixture import Reward, Score
from burnish.rewards.protocols import BadMessage

_BATCH = 256  # samples, after which no further request joins
_MOST_WAITING = 1024  # requests; further ones are told to come back


@dataclass
class _Waiting:
    answers: list[Answer]
    scores: Future[list[Score]] = field(default_factory=Future)


class Batcher:
    """The web server's thread submits. The main thread scores, as in training: some functions need its signals."""

    def __init__(self, reward: Reward) -> None:
        self._reward, self.waiting = reward, Queue[_Waiting]()

    async def score(self, answers: list[Answer], request: Request) -> list[Score]:
        self.waiting.put(own := _Waiting(answers))
        scores = asyncio.wrap_future(own.scores)
        while not (await asyncio.wait([scores], timeout=0.5))[0]:
            if await request.is_disconnected():  # no time is spent on a client that has given up
                scores.cancel()
                raise ClientDisconnect
        return scores.result()

    def run(self, going: Callable[[], bool]) -> None:
        while going():
            taken: list[_Waiting] = []
            with suppress(Empty):
                while sum(len(own.answers) for own in taken) < _BATCH:
                    if (own := self.waiting.get(timeout=0 if taken else 0.1)).scores.set_running_or_notify_cancel():
                        taken.append(own)
            for own, scores in zip(taken, self._score([own.answers for own in taken]), strict=True):
                own.scores.set_result(scores)

    def _score(self, requests: list[list[Answer]]) -> list[list[Score]]:
        try:
            answers = [answer for request in requests for answer in request]
            scores = iter(self._reward.score(answers) if answers else [])
            return [list(islice(scores, len(request))) for request in requests]
        except Exception as error:  # one client's request must not fail another's, or end the server
            if len(requests) > 1:
                return [self._score([request])[0] for request in requests]
            return [[Score(None, {}, summarize(error))] * len(requests[0])]


def serve(reward: Reward, listener: socket.socket, token: str | None, max_bytes: int) -> None:
    """Until Ctrl-C or SIGTERM."""
    batcher = Batcher(reward)
    server = uvicorn.Server(uvicorn.Config(_create_app(batcher, token, max_bytes), log_level="warning"))
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    thread.start()
    with suppress(KeyboardInterrupt):
        batcher.run(thread.is_alive)


def _create_app(batcher: Batcher, token: str | None, max_bytes: int) -> FastAPI:
    app = FastAPI(openapi_url=None)

    async def respond(request: Request, protocol: protocols.PaddleNlp | protocols.OpenRlhf) -> Response:
        if token and not hmac.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {token}".encode()
        ):
            return _refusal(401, "The token is missing or wrong. Name its variable with reward.token_env.")
        if batcher.waiting.qsize() >= _MOST_WAITING:
            return _refusal(503, "Too many requests are waiting.")
        try:
            if (content := await _read(request, max_bytes)) is None:
                return _refusal(
                    413, f"The request has over {max_bytes} bytes. Send fewer samples, or raise --max-bytes."
                )
            if not isinstance(body := json.loads(content), dict):
                raise BadMessage("it must be a JSON object")
            if "rows" not in body and protocols.ROWS_HEADER in request.headers:
                return _refusal(protocols.ROWS_WANTED, "Send the rows.")
            answers = protocols.read_rows(body["rows"]) if "rows" in body else protocol.read_request(body)
            scores = await batcher.score(answers, request)
        except (ValueError, RecursionError, ClientDisconnect) as error:
            return _refusal(422, f"The request cannot be read: {error}.")
        errors = [f"sample {index}: {score.error}" for index, score in enumerate(scores) if score.total is None]
        if errors and "rows" not in body:
            note(f"Warning: scoring failed for {len(errors)} of {len(scores)} samples. The first is {errors[0]}")
        if "rows" in body:
            return Response(to_json(protocols.verdicts_of(scores)), media_type="application/json")
        parts = {name: [score.parts.get(name) for score in scores] for name in (scores[0].parts if scores else ())}
        status, reply = protocol.reply([score.total for score in scores], parts, errors[0] if errors else None)
        return Response(to_json(reply), status, media_type="application/json")

    @app.post("/")
    async def paddlenlp(request: Request) -> Response:
        return await respond(request, protocols.PaddleNlp())

    @app.post("/get_reward")
    async def openrlhf(request: Request) -> Response:
        return await respond(request, protocols.OpenRlhf())

    @app.get("/health")
    async def health() -> dict[str, str]:
        return {"status": "ok"}

    return app


async def _read(request: Request, max_bytes: int) -> bytes | None:
    """None if it is too large."""
    content = bytearray()
    async for piece in request.stream():
        content += piece
        if len(content) > max_bytes:
            return None
    return bytes(content)


def _refusal(status: int, message: str) -> Response:
    return Response(to_json({"error_code": status, "error_msg": message}), status, media_type="application/json")
