"""A reward server as a scorer. Whatever is not a well-formed score is a failure, never a zero."""

import json
import logging
import os
import re
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import httpx

from burnish.config.rewards import RewardPart
from burnish.errors import InputError, summarize
from burnish.observe.logs import to_json
from burnish.observe.terminal import logger
from burnish.rewards import protocols
from burnish.rewards.base import Completion, Scorer, Verdict
from burnish.rewards.protocols import BadMessage
from burnish.signals import Deadline, Stopping, stop_is_requested
from burnish.urls import HIDDEN, public_url, secrets_of

_SECONDS, _RETRIES = 300.0, 9
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 15.0  # nine retries wait a minute in all, which outlasts a restart
_CONNECTIONS = 8
_POLL_SECONDS = 0.25
_MOST_TIMEOUTS = 16  # in a row; then the rest of the batch fails untried
_MOST_REPLY_BYTES = 2**24
_BUSY, _REFUSED = (429, 502, 503, 504), (401, 403, 404, 405)


class _Away(Exception):
    """The server is down or busy, and may come back."""


def _hide_url(record: logging.LogRecord) -> bool:
    """httpx logs each request's URL, which shows once a user's code turns logging on."""
    record.args = tuple(public_url(str(arg)) if isinstance(arg, httpx.URL) else arg for arg in record.args or ())
    return True


logging.getLogger("httpx").addFilter(_hide_url)


class RemoteScorer(Scorer):
    def __init__(self, part: RewardPart, key: str = "reward") -> None:
        invalid = InputError(f"{key}: the URL has no valid host and port. Write it as http://HOST:PORT.")
        try:
            self._url = httpx.URL(str(part.source))
            urlsplit(str(part.source))  # stricter about brackets
        except (httpx.InvalidURL, ValueError):  # its message may quote a password
            raise invalid from None
        if not self._url.host or not 0 < (self._url.port or 80) < 2**16:
            raise invalid
        secrets = sorted(secrets_of(str(part.source)), key=len, reverse=True)
        if HIDDEN in secrets:
            raise InputError(
                f"{key}: a URL's password and query values are never stored, so {part.source} lacks them. "
                f"Pass the whole URL again, as in {key}=URL."
            )
        if self._url.userinfo and part.token_env:
            raise InputError(f"{key}: the URL's password and token_env would go in the same header. Keep one.")
        # A short value, such as 1, counts only as a word of its own.
        self._secrets = "|".join(re.escape(s) if len(s) > 3 else rf"(?<!\w){re.escape(s)}(?!\w)" for s in secrets)
        self._protocol, self._timeout = _protocol(self._url.path.rstrip("/"), part), part.timeout or _SECONDS
        self._retries = _RETRIES if part.retries is None else part.retries
        headers = {"Content-Type": "application/json", protocols.ROWS_HEADER: "1"}
        if part.token_env:
            token = read_token(part.token_env, f"{key}.token_env")
            headers["Authorization"] = f"Bearer {token}"
            if part.protocol == "code":  # where ColossalChat's verifier looks for it
                headers["X-API-Key"] = token
        local = self._url.host in ("localhost", "127.0.0.1", "::1")  # a proxy could not reach it
        timeout = httpx.Timeout(self._timeout, connect=5)
        self._client = httpx.Client(headers=headers, timeout=timeout, trust_env=not local)
        self._sends_rows, self._timeouts = False, 0
        self._outage: str | None = None  # once set, the rest of the batch is not tried

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        lacks_tests = isinstance(self._protocol, protocols.CodeVerifier) and not columns.get("test_cases")
        return "there is no column 'test_cases'" if lacks_tests else None

    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        """A request that fails is repeated for each sample alone, which finds those that caused it."""
        self._outage, self._timeouts, size = None, 0, self._protocol.batch
        try:
            batches = [completions[start : start + size] for start in range(0, len(completions), size)]
            replies = self._try_all(batches)
            outcomes: list[Verdict | str] = []
            for batch, reply in zip(batches, replies, strict=True):
                outcomes += [reply] * len(batch) if isinstance(reply, str) else reply
            failed = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, str) and self._retries]
            for index, reply in zip(failed, self._try_all([[completions[i]] for i in failed]), strict=True):
                outcomes[index] = reply if isinstance(reply, str) else reply[0]
        finally:  # Ctrl-C must not wait for the retries
            self._outage = "scoring was stopped"
        return [Verdict(error=outcome) if isinstance(outcome, str) else outcome for outcome in outcomes]

    def _try_all(self, batches: Sequence[Sequence[Completion]]) -> list[list[Verdict] | str]:
        """On daemon threads: an executor's would keep a stopped process alive until their requests time out."""
        replies = [Future[list[Verdict] | str]() for _ in batches]
        queue = iter(list(zip(batches, replies, strict=True)))

        def work() -> None:
            for batch, reply in queue:
                try:
                    reply.set_result(self._try(batch))
                except Exception as error:
                    reply.set_exception(error)

        for _ in batches[:_CONNECTIONS]:
            threading.Thread(target=work, daemon=True).start()
        deadline = Deadline()
        for reply in replies:
            while not wait([reply], _POLL_SECONDS).done:
                if deadline.has_passed():
                    raise Stopping
            reply.result()  # a stop does not wait for the later ones
        return [reply.result() for reply in replies]

    def _try(self, completions: Sequence[Completion]) -> list[Verdict] | str:
        """The verdicts, or why the request failed."""
        tries = 0
        while not self._outage:
            try:
                verdicts, self._timeouts = self._post(completions), 0
                return verdicts
            except BadMessage as problem:
                return str(problem)
            except httpx.TimeoutException:
                error, self._timeouts = f"no reply within its timeout of {self._timeout:g} s", self._timeouts + 1
                self._outage = error if self._timeouts >= _MOST_TIMEOUTS else self._outage
                return error
            except _Away as problem:
                if (tries := tries + 1) > self._retries:
                    self._outage = f"gave up after {tries} tries: {problem}"
                    break
                if tries == 3:
                    logger.info(f"Waiting for the reward server {self._url.netloc.decode()}: {problem}")
                if stop_is_requested(within=min(_LONGEST_PAUSE, _FIRST_PAUSE * 2 ** min(tries - 1, 10))):
                    raise Stopping from None
        return self._outage

    def _without_secrets(self, reply: Any) -> Any:
        """A server's error may quote the request, and errors are stored."""
        if not self._secrets or not isinstance(reply, str | list | dict):
            return reply
        if isinstance(reply, dict):
            return {name: self._without_secrets(value) for name, value in reply.items()}
        if isinstance(reply, list):
            return list(map(self._without_secrets, reply))
        return re.sub(self._secrets, HIDDEN, reply)

    def _post(self, completions: Sequence[Completion]) -> list[Verdict]:
        with_rows = self._sends_rows
        rows = {"rows": protocols.rows_of(completions)} if with_rows else {}
        request = self._protocol.request(completions) | rows
        status, body = self._exchange(to_json(request).encode())
        if status == protocols.ROWS_WANTED and not with_rows:
            self._sends_rows = True
            return self._post(completions)
        reply = self._without_secrets(body.decode(errors="replace"))
        with suppress(ValueError, RecursionError):
            reply = self._without_secrets(json.loads(body))
        if status == 200:
            return (protocols.read_verdicts if with_rows else self._protocol.read_reply)(reply, len(completions))
        message = f"the server replied {status}: {protocols.message_in(reply)}"
        self._outage = message if status in _REFUSED else self._outage
        raise _Away(message) if status in _BUSY else BadMessage(message)

    def _exchange(self, request: bytes) -> tuple[int, bytes]:
        deadline, body = time.monotonic() + self._timeout, bytearray()
        try:
            with self._client.stream("POST", self._url, content=request) as response:
                for piece in response.iter_bytes():  # httpx's own limit is per read, which a trickle never meets
                    body += piece
                    if time.monotonic() > deadline:
                        raise httpx.ReadTimeout("")
                    if len(body) > _MOST_REPLY_BYTES:
                        raise BadMessage(f"the reply has over {_MOST_REPLY_BYTES} bytes")
                return response.status_code, bytes(body)
        except (httpx.ReadTimeout, httpx.WriteTimeout):
            raise
        except httpx.DecodingError as error:
            raise BadMessage(summarize(error)) from error
        except httpx.TransportError as error:
            raise _Away(self._without_secrets(summarize(error))) from error

    def close(self) -> None:
        self._client.close()


def read_token(variable: str, key: str) -> str:
    token = os.environ.get(variable, "").strip()
    if not token or not token.isascii() or not token.isprintable():
        raise InputError(f"{key} must name an environment variable that holds the token, in printable ASCII.")
    return token


def _protocol(path: str, part: RewardPart) -> protocols.Protocol:
    by_path = "classify" if path.endswith("/classify") else "openrlhf" if path.endswith("/get_reward") else "paddlenlp"
    name = part.protocol or by_path
    if name != "classify":
        if part.label or part.logit:
            raise InputError("reward.label and reward.logit are for vLLM's /classify. Remove them.")
        kinds = {"paddlenlp": protocols.PaddleNlp, "openrlhf": protocols.OpenRlhf, "code": protocols.CodeVerifier}
        return kinds[name]()
    if part.label is not None and not part.label.isdecimal():
        raise InputError("reward.label: a server's labels go by number, from 0.")
    return protocols.VllmClassify(None if part.label is None else int(part.label), part.logit)
