"""Running a program on a server that speaks SandboxFusion's /run_code."""

import threading

from burnish.config.sandbox import Sandbox
from burnish.connection import Connection, Outage, RequestFailed, message_in, read_token
from burnish.sandbox.base import Outcome, Runner, SandboxError, SandboxOutage

_CONCURRENCY = 16
_QUEUE_SECONDS = 60.0  # that a reply may take beyond the program's own time


class RemoteRunner(Runner):
    is_local = False

    def __init__(self, settings: Sandbox, retries: int) -> None:
        super().__init__(settings, _CONCURRENCY)
        token = read_token(settings.token_env, "sandbox.token_env") if settings.token_env else None
        seconds = settings.timeout + _QUEUE_SECONDS
        self._connection = Connection(str(settings.url), "sandbox.url", "sandbox server", seconds, retries, token)
        self._connection.end_path_with("/run_code")

    def _run(self, program: str, stdin: str, cancelled: threading.Event) -> Outcome:
        limits = {"run_timeout": self.settings.timeout, "memory_limit_MB": self.settings.memory_mb}
        request = {"language": "python", "code": program, "stdin": stdin, **limits}
        try:
            reply = self._connection.post(request, lambda: not cancelled.is_set())
        except RequestFailed as error:
            kind = SandboxOutage if isinstance(error, Outage) else SandboxError
            raise kind(f"the sandbox server failed: {error}") from None
        match reply:
            case {
                "status": "Success" | "Failed",
                "run_result": {"status": "Finished", "return_code": int(code)} as run,
            }:
                outcome = Outcome(str(run.get("stdout") or ""), str(run.get("stderr") or ""), code)
            case {"status": "Failed", "run_result": {"status": "TimeLimitExceeded"} as run}:
                outcome = Outcome(str(run.get("stdout") or ""), str(run.get("stderr") or ""), None, "time")
            case _:
                raise SandboxError(f"the sandbox server failed: {message_in(self._connection.without_secrets(reply))}")
        most = self.settings.output_kb * 2**10
        if len((outcome.stdout + outcome.stderr).encode(errors="replace")) > most:
            return Outcome(outcome.stdout[:most], outcome.stderr[:most], None, "output")
        return outcome

    def close(self) -> None:
        self._connection.close()
