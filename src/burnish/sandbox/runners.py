"""Choosing the sandbox, and trying it before anything depends on it."""

import os
from collections.abc import Callable
from contextlib import closing

from burnish.config.sandbox import Sandbox
from burnish.connection import RETRIES
from burnish.errors import InputError
from burnish.sandbox.base import Runner, SandboxError
from burnish.sandbox.local import LocalRunner
from burnish.sandbox.remote import RemoteRunner

_PROBE = "import json; print(json.loads(input()) + 1)"
_PROBE_SECONDS, _PROBE_RETRIES = 60.0, 2
_CHOICES = (
    "Install bubblewrap 0.7 or later, on a Linux that allows namespaces (default Docker does not). "
    "Or name a SandboxFusion server with sandbox.url=http://HOST:PORT. "
    "Or, only if this machine is isolated already, set sandbox.isolation=none."
)


def open_runner(settings: Sandbox, user: str, further_trial: Callable[[Runner], None] | None = None) -> Runner:
    """`user` names what needs the sandbox, for the refusal. A trial raises SandboxError, and has time to spare."""
    try:
        with closing(_runner(settings.updated({"timeout": _PROBE_SECONDS}), _PROBE_RETRIES)) as trial:
            outcome = trial.run(_PROBE, "41\n")
            if outcome.stdout.strip() != "42":
                raise SandboxError(f"a trial program printed {(outcome.stdout + outcome.stderr)[-200:]!r}")
            if further_trial:
                further_trial(trial)
    except SandboxError as error:
        if settings.url:
            raise InputError(f"sandbox.url: {error}. Start the server, or correct the URL.") from None
        if settings.isolation == "none":
            raise InputError(f"{user} cannot run programs here: {error}. Name a server with sandbox.url.") from None
        reason = str(error).removeprefix("the sandbox did not start: ").rstrip(".")
        raise InputError(
            f"{user} runs what the model writes, and bubblewrap cannot run it here: {reason}. {_CHOICES}"
        ) from None
    return _runner(settings, RETRIES)


def _runner(settings: Sandbox, retries: int) -> Runner:
    if settings.url:
        return RemoteRunner(settings, retries)
    if os.name != "posix":
        raise SandboxError("it needs Linux")
    return LocalRunner(settings)
