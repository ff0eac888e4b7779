"""`burnish endpoint`."""

import asyncio
import hmac
import signal
from contextlib import suppress

from burnish.cli.sampling import KEYS, load_sampler, sampling_config
from burnish.connection import read_token
from burnish.errors import InputError

_UP_TO_MAX_LENGTH = 2**31 - 1


def run_endpoint(model: str, settings: list[str], address: tuple[str, int], token_env: str | None) -> None:
    """Until Ctrl-C or SIGTERM."""
    config = sampling_config("endpoint", KEYS, model, settings, {"rollout.max_new_tokens": _UP_TO_MAX_LENGTH})
    token = read_token(token_env, "--token-env") if token_env else None
    try:
        from burnish.web import announce, listen
    except ImportError as error:
        raise InputError(f"endpoint needs {error.name}. Install it with: pip install fastapi uvicorn") from error

    with listen(*address) as listener:  # clients that connect while the model loads wait
        from burnish.endpoint.requests import Refusal
        from burnish.endpoint.server import Server
        from burnish.endpoint.services import ModelService
        from burnish.sampling.samples import SamplingParams

        sampler = load_sampler(config)
        service = ModelService(sampler, SamplingParams.of(config.rollout))

        def service_of(key: str) -> ModelService:
            if token and not hmac.compare_digest(key.encode(), token.encode()):
                raise Refusal(401, "The API key is missing or wrong.", code="invalid_api_key")
            return service

        async def serve(_: None) -> None:
            server = Server(listener, model, service_of)
            try:
                announce(listener, token, "/v1")
                await asyncio.shield(server.task)
            finally:
                await server.stop()

        signal.signal(signal.SIGTERM, signal.default_int_handler)
        with suppress(KeyboardInterrupt):
            sampler.run([None], serve)
