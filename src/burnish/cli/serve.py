"""`burnish serve`."""

from collections.abc import Sequence
from contextlib import closing

from burnish.cli.score import reward_parts
from burnish.config.fields import Section
from burnish.config.loading import merge, parse_overrides, validate
from burnish.config.parts import Runtime
from burnish.config.rewards import RewardPart
from burnish.config.sandbox import Sandbox
from burnish.connection import read_token
from burnish.errors import InputError
from burnish.rewards.mixture import Reward

_FUNCTION_SECONDS = 60.0  # a hung group takes this three times, and must fail before its client gives up


class _ServeSettings(Section):
    sandbox: Sandbox = Sandbox()


def sandbox_of(overrides: Sequence[str]) -> Sandbox:
    return validate(_ServeSettings, merge(parse_overrides(overrides))).sandbox


def run_server(spec: str, runtime: Runtime, address: tuple[str, int], token_env: str | None, max_bytes: int) -> None:
    try:
        from burnish.rewards.server import serve
        from burnish.web import announce, listen
    except ImportError as error:
        raise InputError(f"serve needs {error.name}. Install it with: pip install fastapi uvicorn") from error
    token = read_token(token_env, "--token-env") if token_env else None
    parts = [_with_time_limit(part) for part in reward_parts(spec)]
    with closing(Reward(parts, runtime)) as reward, listen(*address) as listener:
        reward.load()  # clients that connect meanwhile wait
        announce(listener, token)
        serve(reward, listener, token, max_bytes)


def _with_time_limit(part: RewardPart) -> RewardPart:
    is_function = ".py:" in str(part.source) and not part.is_remote
    return part.updated({"timeout": part.timeout or _FUNCTION_SECONDS}) if is_function else part
