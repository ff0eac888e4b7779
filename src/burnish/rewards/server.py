"""A reward over HTTP. Requests that arrive while one batch is scored make up the next."""

import asyncio
import hmac
import json
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from burnish.errors import summarize
from burnish.observe.logs import to_json
from burnish.observe.terminal import note
from burnish.rewards import protocols
from burnish.rewards.base import Answer
from burnish.rewards.mixture import Reward, Score
from burnish.rewards.protocols import BadMessage

_BATCH = 256  # samples; a larger request is a batch of its own
_MOST_WAITING = 1024  # requests; further ones are told to come back


class Batcher:
    def __init__(self, reward: Reward) -> None:
        self._reward, self._worker = reward, ThreadPoolExecutor(1)
        self.waiting: deque[tuple[list[Answer], asyncio.Future[list[Score]]]] = deque()
        self._task: asyncio.Task[None] | None = None

    async def score(self, answers: list[Answer]) -> list[Score]:
        self.waiting.append((answers, future := asyncio.get_running_loop().create_future()))
        if self._task is None or self._task.done():
            self._task = asyncio.create_task(self._drain())
        return await future

    async def _drain(self) -> None:
        while self.waiting:
            taken = [self.waiting.popleft()]
            while self.waiting and sum(len(answers) for answers, _ in [*taken, self.waiting[0]]) <= _BATCH:
                taken.append(self.waiting.popleft())
            results = await asyncio.wrap_future(self._worker.submit(self._score, [answers for answers, _ in taken]))
            for (_, future), scores in zip(taken, results, strict=True):
                if not future.done():
                    future.set_result(scores)

    def _score(self, requests: list[list[Answer]]) -> list[list[Score]]:
        try:
            answers = [answer for request in requests for answer in request]
            scores = iter(self._reward.score(answers) if answers else [])
            return [list(islice(scores, len(request))) for request in requests]
        except Exception as error:  # one client's request must not fail another's, or end the server
            if len(requests) > 1:
                return [self._score([request])[0] for request in requests]
            return [[Score(None, {}, summarize(error))] * len(requests[0])]


def create_app(reward: Reward, token: str | None, max_bytes: int) -> FastAPI:
    app, batcher = FastAPI(openapi_url=None), Batcher(reward)

    async def respond(request: Request, protocol: protocols.PaddleNlp | protocols.OpenRlhf) -> Response:
        if token and not hmac.compare_digest(
            request.headers.get("authorization", "").encode(), f"Bearer {token}".encode()
        ):
            return _refusal(401, "The token is missing or wrong. Name its variable with reward.token_env.")
        if len(batcher.waiting) >= _MOST_WAITING:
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
        except (ValueError, RecursionError, ClientDisconnect) as error:
            return _refusal(422, f"The request cannot be read: {error}.")
        scores = await batcher.score(answers)
        errors = [f"sample {index}: {score.error}" for index, score in enumerate(scores) if score.total is None]
        if errors:
            note(f"Warning: scoring failed for {len(errors)} of {len(scores)} samples. The first is {errors[0]}")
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
