"""How a rank ended, and which of several failures caused the others."""

import re
import signal
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

from burnish.errors import BurnishError, Interrupted, summarize

GRACE_SECONDS = 3.0  # after one rank fails, for the others to say what they saw
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Timed out|Dist\w+Error", re.IGNORECASE)


@dataclass(frozen=True)
class Report:
    result: Any = None
    error: BurnishError | None = None
    lost_peer: bool = False  # it failed only because another rank did not answer

    @classmethod
    def of(cls, job: Callable[[], Any]) -> Self:
        try:
            return cls(job())
        except BurnishError as error:
            return cls(error=error)
        except KeyboardInterrupt:
            return cls(error=Interrupted("Stopped without saving. The same command resumes."))
        except BaseException as error:
            frame, text = traceback.extract_tb(error.__traceback__)[-1], summarize(error)
            lost = isinstance(error, RuntimeError) and bool(_LOST_PEER.search(text))
            if not lost:
                traceback.print_exc()
            return cls(error=BurnishError(f"{text} ({frame.filename}, line {frame.lineno})"), lost_peer=lost)


def verdict(exits: dict[int, int | None], reports: dict[int, Report], timeout: float) -> Any:
    """`exits` has each rank's exit code in the order of ending, and None for one that had to be killed."""
    if all(code == 0 and rank in reports for rank, code in exits.items()):
        return reports[0].result
    errors = {rank: report.error for rank, report in reports.items() if report.error and not report.lost_peer}
    if len(errors) == len(exits) and len(set(map(str, errors.values()))) == 1:  # they stopped together
        raise errors[0]
    for rank, code in exits.items():
        if rank in errors:
            raise type(errors[rank])(f"Rank {rank}: {errors[rank]}")
        # NCCL aborts the rank that waited in vain, which is not the one at fault.
        if code is not None and rank not in reports and not (code == -signal.SIGABRT and None in exits.values()):
            how = f"was ended by {signal.Signals(-code).name}" if code < 0 else f"exited with code {code}"
            hint = " If memory ran out, burnish check says what to change." * (code == -signal.SIGKILL)
            raise BurnishError(f"Rank {rank} {how}.{hint} The same command resumes.")
    seen = next((f"Rank {rank}: {report.error}" for rank, report in reports.items() if report.error), None)
    silent = ", ".join(str(rank) for rank, code in exits.items() if code is None)
    if silent and (seen is None or re.search("timed? ?out", seen, re.IGNORECASE)):
        advice = "If it was only slow, raise parallel.timeout."
        raise BurnishError(f"Rank {silent} was silent for over {timeout:g} s. {advice} {seen or ''}".strip())
    raise BurnishError(seen or "The ranks ended without a result.")
