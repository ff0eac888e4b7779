"""Failures that are shown as a message, without a traceback."""

import difflib
from collections.abc import Iterable

from burnish.urls import with_public_urls


class BurnishError(RuntimeError):
    """The run cannot go on, and the message says why."""

    exit_code = 1

    def __init__(self, message: object = "") -> None:
        super().__init__(with_public_urls(str(message)))


class InputError(BurnishError, ValueError):
    """The user's input is wrong. The message names the file, line or key, and the fix."""

    exit_code = 2


class SamplingError(BurnishError):
    """The samplers cannot go on. The steps so far are sound."""


class Interrupted(BurnishError):
    """The run saved and stopped on a signal."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that names the nearest known word, or else all of them."""
    options = sorted(known)
    nearest = difflib.get_close_matches(word.lower(), options, n=1)
    return f"Did you mean '{nearest[0]}'?" if nearest else f"Choose from: {', '.join(options)}."


def summarize(error: BaseException) -> str:
    """Another library's error, cut to one line."""
    return f"{type(error).__name__}: {' '.join(with_public_urls(str(error)).split())[:400]}"
