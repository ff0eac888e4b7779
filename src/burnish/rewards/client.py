"""A reward server as a scorer. Whatever is not a well-formed score is a failure, never a zero."""

from collections.abc import Mapping, Sequence
from typing import Any

from burnish.config.rewards import RewardPart
from burnish.connection import RETRIES, Connection, NoReply, Outage, RequestFailed, read_token
from burnish.errors import InputError
from burnish.rewards import protocols
from burnish.rewards.base import Completion, Scorer, Verdict
from burnish.rewards.protocols import BadMessage
from burnish.rewards.threads import map_on_threads

_SECONDS = 300.0
_CONNECTIONS = 8
_MOST_TIMEOUTS = 16  # in a row; then the rest of the batch fails untried


class ServerScorer(Scorer):
    """Sends a batch in requests of `request_size` samples."""

    request_size = 1

    def __init__(self, url: str, part: RewardPart, key: str, role: str) -> None:
        self._token = read_token(part.token_env, f"{key}.token_env") if part.token_env else None
        self._retries = RETRIES if part.retries is None else part.retries
        self._connection = Connection(url, key, role, part.timeout or _SECONDS, self._retries, self._token)
        self._timeouts = 0
        self._outage: str | None = None  # once set, the rest of the batch is not tried

    def _ask(self, completions: Sequence[Completion]) -> list[Verdict]:
        raise NotImplementedError

    def _post(self, request: Any, headers: Mapping[str, str] | None = None) -> Any:
        return self._connection.post(request, lambda: not self._outage, headers)

    def score(self, completions: Sequence[Completion]) -> list[Verdict]:
        """A request that fails is repeated for each sample alone, which finds those that caused it."""
        self._outage, self._timeouts, size = None, 0, self.request_size
        try:
            batches = [completions[start : start + size] for start in range(0, len(completions), size)]
            replies = map_on_threads(self._try, batches, _CONNECTIONS)
            outcomes: list[Verdict | str] = []
            for batch, reply in zip(batches, replies, strict=True):
                outcomes += [reply] * len(batch) if isinstance(reply, str) else reply
            failed = [index for index, outcome in enumerate(outcomes) if isinstance(outcome, str) and self._retries]
            replies = map_on_threads(self._try, [[completions[index]] for index in failed], _CONNECTIONS)
            for index, reply in zip(failed, replies, strict=True):
                outcomes[index] = reply if isinstance(reply, str) else reply[0]
        finally:  # Ctrl-C must not wait for the retries
            self._outage = "scoring was stopped"
        return [Verdict(error=outcome) if isinstance(outcome, str) else outcome for outcome in outcomes]

    def _try(self, completions: Sequence[Completion]) -> list[Verdict] | str:
        """The verdicts, or why the request failed."""
        if self._outage:
            return self._outage
        try:
            verdicts, self._timeouts = self._ask(completions), 0
            return verdicts
        except Outage as problem:
            self._outage = self._outage or str(problem)
            return self._outage
        except NoReply as problem:
            self._timeouts += 1
            if self._timeouts >= _MOST_TIMEOUTS:
                self._outage = str(problem)
            return str(problem)
        except (RequestFailed, BadMessage) as problem:
            return str(problem)

    def close(self) -> None:
        self._connection.close()


class RemoteScorer(ServerScorer):
    def __init__(self, part: RewardPart, key: str = "reward") -> None:
        super().__init__(str(part.source), part, key, "reward server")
        self._protocol = _protocol(self._connection.url.path.rstrip("/"), part)
        self.request_size, self._sends_rows = self._protocol.batch, False
        self._headers = {protocols.ROWS_HEADER: "1"}
        if self._token and part.protocol == "code":  # where ColossalChat's verifier looks for it
            self._headers["X-API-Key"] = self._token

    def objection(self, columns: Mapping[str, Any]) -> str | None:
        lacks_tests = isinstance(self._protocol, protocols.CodeVerifier) and not columns.get("test_cases")
        return "there is no column 'test_cases'" if lacks_tests else None

    def _ask(self, completions: Sequence[Completion]) -> list[Verdict]:
        with_rows = self._sends_rows
        rows = {"rows": protocols.rows_of(completions)} if with_rows else {}
        try:
            reply = self._post(self._protocol.request(completions) | rows, self._headers)
        except RequestFailed as problem:
            if problem.status != protocols.ROWS_WANTED or with_rows:
                raise
            self._sends_rows = True
            return self._ask(completions)
        read = protocols.read_verdicts if with_rows else self._protocol.read_reply
        return read(self._connection.without_secrets(reply), len(completions))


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
