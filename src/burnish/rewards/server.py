"""A reward over HTTP."""

import asyncio
import hmac
import json
import signal
import socket
import threading
from contextlib import suppress

import uvicorn
from fastapi import FastAPI, Request, Response
from starlette.requests import ClientDisconnect

from burnish.observe.logs import to_json
from burnish.observe.terminal import logger
from burnish.rewards import protocols
from burnish.rewards.base import Completion, Score
from burnish.rewards.batcher import Batcher
from burnish.rewards.mixture import Reward
from burnish.rewards.protocols import BadMessage
from burnish.web import ServedConnection, read_body

_MOST_WAITING = 1024  # requests; further ones are told to come back


def serve(reward: Reward, listener: socket.socket, token: str | None, max_bytes: int) -> None:
    """Until Ctrl-C or SIGTERM."""
    batcher = Batcher(reward)
    server = web_server(batcher, token, max_bytes)
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    thread.start()
    with suppress(KeyboardInterrupt):
        batcher.run(thread.is_alive)


def web_server(batcher: Batcher, token: str | None, max_bytes: int) -> uvicorn.Server:
    app = FastAPI(openapi_url=None)

    async def respond(request: Request, protocol: protocols.PaddleNlp | protocols.OpenRlhf) -> Response:
        if "origin" in request.headers:
            return _from_a_page()
        authorization = request.headers.get("authorization", "")
        if token and not hmac.compare_digest(authorization.encode(), f"Bearer {token}".encode()):
            return _refusal(401, "The token is missing or wrong. Name its variable with reward.token_env.")
        if batcher.waiting >= _MOST_WAITING:
            return _refusal(503, "Too many requests are waiting.")
        try:
            if (content := await read_body(request, max_bytes)) is None:
                remedy = "Send fewer samples, or raise --max-bytes."
                return _refusal(413, f"The request has over {max_bytes} bytes. {remedy}")
            if not isinstance(body := json.loads(content), dict):
                raise BadMessage("it must be a JSON object")
            if "rows" not in body and protocols.ROWS_HEADER in request.headers:
                return _refusal(protocols.ROWS_WANTED, "Send the rows.")
            completions = protocols.read_rows(body["rows"]) if "rows" in body else protocol.read_request(body)
            scores = await _score(batcher, completions, request)
        except (ValueError, RecursionError, ClientDisconnect) as error:
            return _refusal(422, f"The request cannot be read: {error}.")
        if "rows" in body:
            return _json(protocols.verdicts_of(scores))
        errors = [f"sample {index}: {score.error}" for index, score in enumerate(scores) if score.total is None]
        if errors:
            logger.warning(f"scoring failed for {len(errors)} of {len(scores)} samples. The first is {errors[0]}")
        parts = {name: [score.parts.get(name) for score in scores] for name in (scores[0].parts if scores else ())}
        status, reply = protocol.reply([score.total for score in scores], parts, errors[0] if errors else None)
        return _json(reply, status)

    @app.post("/")
    async def paddlenlp(request: Request) -> Response:
        return await respond(request, protocols.PaddleNlp())

    @app.post("/get_reward")
    async def openrlhf(request: Request) -> Response:
        return await respond(request, protocols.OpenRlhf())

    @app.get("/health")
    async def health(request: Request) -> Response:
        return _from_a_page() if "origin" in request.headers else _json({"status": "ok"})

    return uvicorn.Server(uvicorn.Config(app, http=ServedConnection, ws="none", log_level="warning"))


async def _score(batcher: Batcher, completions: list[Completion], request: Request) -> list[Score]:
    scores = asyncio.wrap_future(batcher.submit(completions))
    while not (await asyncio.wait([scores], timeout=0.5))[0]:
        if await request.is_disconnected():
            scores.cancel()
            raise ClientDisconnect
    return scores.result()


def _from_a_page() -> Response:
    """The server has no pages, so every origin is foreign, even one whose name was made to resolve to this host."""
    return _refusal(403, "Requests from web pages are refused. Send it without an Origin header.")


def _refusal(status: int, message: str) -> Response:
    return _json({"error_code": status, "error_msg": message}, status)


def _json(body: object, status: int = 200) -> Response:
    return Response(to_json(body), status, media_type="application/json")
