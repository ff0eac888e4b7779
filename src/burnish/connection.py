"""Posting JSON to a user's server: with retries, within limits of time and size, and without showing its secrets."""

import json
import logging
import os
import re
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

import httpx

from burnish.errors import InputError, summarize
from burnish.observe.logs import to_json
from burnish.observe.terminal import logger
from burnish.signals import Stopping, stop_is_requested
from burnish.urls import HIDDEN, public_url, secrets_of

RETRIES = 9
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0  # nine retries wait a minute in all, which outlasts a restart
_MOST_REPLY_BYTES = 2**24
_BUSY, _REFUSED = (429, 502, 503, 504), (401, 403, 404, 405)


class RequestFailed(Exception):
    """Its message holds no secret."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class NoReply(RequestFailed):
    """The time ran out."""


class Outage(RequestFailed):
    """The server refuses us or stays away, so other requests would fail too."""


class _Away(Exception):
    """The server is down or busy, and may come back."""


def _hide_url(record: logging.LogRecord) -> bool:
    """httpx logs each request's URL, which shows once a user's code turns logging on."""
    record.args = tuple(public_url(str(arg)) if isinstance(arg, httpx.URL) else arg for arg in record.args or ())
    return True


logging.getLogger("httpx").addFilter(_hide_url)


class Connection:
    """Threads may share it. `key` is the setting that holds the URL, and `role` names the server in messages."""

    def __init__(
        self, url: str, key: str, role: str, timeout: float, retries: int = RETRIES, token: str | None = None
    ) -> None:
        invalid = InputError(f"{key}: the URL has no valid host and port. Write it as http://HOST:PORT.")
        try:
            self.url = httpx.URL(url)
            urlsplit(url)  # stricter about brackets
        except (httpx.InvalidURL, ValueError):  # its message may quote a password
            raise invalid from None
        if self.url.scheme not in ("http", "https") or not self.url.host or not 0 < (self.url.port or 80) < 2**16:
            raise invalid
        if HIDDEN in secrets_of(url):
            raise InputError(
                f"{key}: a URL's password and query values are never stored, so {url} lacks them. "
                f"Pass the whole URL again, as in {key}=URL."
            )
        if self.url.userinfo and token:
            raise InputError(f"{key}: the URL's password and token_env would go in the same header. Keep one.")
        secrets = sorted(secrets_of(url) | ({token} if token else set()), key=len, reverse=True)
        # A short value, such as 1, counts only as a word of its own.
        self._secrets = "|".join(re.escape(s) if len(s) > 3 else rf"(?<!\w){re.escape(s)}(?!\w)" for s in secrets)
        self._role, self._timeout, self._retries = role, timeout, retries
        headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {token}"} if token else {})}
        local = self.url.host in ("localhost", "127.0.0.1", "::1")  # a proxy could not reach it
        self._client = httpx.Client(headers=headers, timeout=httpx.Timeout(timeout, connect=5), trust_env=not local)

    def end_path_with(self, route: str) -> None:
        """For users who give the server's base URL."""
        self.url = self.url.copy_with(path=self.url.path.rstrip("/").removesuffix(route) + route)

    def post(self, request: Any, is_wanted: Callable[[], bool], headers: Mapping[str, str] | None = None) -> Any:
        """The reply as JSON values, or else as text. Tries again while the server is away and the reply is wanted."""
        content, tries = to_json(request).encode(), 0
        while is_wanted():
            try:
                return self._post_once(content, headers)
            except httpx.TimeoutException:
                raise NoReply(f"no reply within its timeout of {self._timeout:g} s") from None
            except _Away as problem:
                if (tries := tries + 1) > self._retries:
                    raise Outage(f"gave up after {tries} tries: {problem}") from None
                if tries == 3:
                    logger.info(f"Waiting for the {self._role} {self.url.netloc.decode()}: {problem}")
                if stop_is_requested(within=min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(tries - 1, 10))):
                    raise Stopping from None
        raise Outage("the request was withdrawn")

    def without_secrets(self, reply: Any) -> Any:
        """A server's error may quote the request, and errors are stored."""
        if not self._secrets or not isinstance(reply, str | list | dict):
            return reply
        if isinstance(reply, dict):
            return {name: self.without_secrets(value) for name, value in reply.items()}
        if isinstance(reply, list):
            return list(map(self.without_secrets, reply))
        return re.sub(self._secrets, HIDDEN, reply)

    def _post_once(self, content: bytes, headers: Mapping[str, str] | None) -> Any:
        status, body = self._exchange(content, headers)
        try:
            reply = json.loads(body)
            public = self.without_secrets(reply)
        except (ValueError, RecursionError):
            reply = body.decode(errors="replace")
            public = self.without_secrets(reply)
        if status == 200:
            return reply
        message = f"the server replied {status}: {message_in(public)}"
        if status in _BUSY:
            raise _Away(message)
        raise (Outage if status in _REFUSED else RequestFailed)(message, status)

    def _exchange(self, content: bytes, headers: Mapping[str, str] | None) -> tuple[int, bytes]:
        deadline, body = time.monotonic() + self._timeout, bytearray()
        try:
            with self._client.stream("POST", self.url, content=content, headers=headers) as response:
                for piece in response.iter_bytes():  # httpx's own limit is per read, which a trickle never meets
                    body += piece
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
                    if len(body) > _MOST_REPLY_BYTES:
                        raise RequestFailed(f"the reply has over {_MOST_REPLY_BYTES} bytes")
                return response.status_code, bytes(body)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise
        except httpx.DecodingError as error:
            raise RequestFailed(summarize(error)) from error
        except httpx.TransportError as error:
            raise _Away(self.without_secrets(summarize(error))) from error

    def close(self) -> None:
        self._client.close()


def read_token(variable: str, key: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token or not token.isascii() or not token.isprintable():
        raise InputError(f"{key} must name an environment variable that holds the token, in printable ASCII.")
    return token


def message_in(reply: Any) -> str:
    """The text of an error reply, whichever server wrote it."""
    keys = ("error_msg", "error", "message", "detail")
    while isinstance(reply, dict) and (key := next(filter(reply.get, keys), None)):
        reply = reply[key]
    return " ".join(str(reply).split())[:400]
