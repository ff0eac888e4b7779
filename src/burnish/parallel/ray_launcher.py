"""Trainer ranks as actors on the user's Ray cluster."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

from burnish.config.layout import Cluster, Parallel
from burnish.errors import BurnishError, InputError, summarize
from burnish.parallel.cluster import Team, connected
from burnish.parallel.launcher import pack_job
from burnish.parallel.reports import GRACE_SECONDS, Report, verdict
from burnish.signals import request_stop, stop_requests

T = TypeVar("T")


def launch_on_cluster(job: Callable[[], T], settings: Cluster, layout: Parallel, device: str) -> T:
    """As `launch`, wherever the cluster has room."""
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device: on a cluster it is auto, cpu or cuda, not {device}.")
    with connected(settings):
        import ray

        has_gpus = device == "auto" and ray.cluster_resources().get("GPU")
        device_type = "cuda" if has_gpus or device == "cuda" else "cpu"
        gpu = {"GPU": 1} if device_type == "cuda" else {}
        resources = {"CPU": settings.cpus or 1, **gpu, **settings.trainer_resources}
        # A second thread takes the request to stop.
        team = Team("trainer", layout.ranks, resources, settings.cpus or 1, pack=False, max_concurrency=2)
        try:
            ray.get(team.join(device_type, layout.timeout))
            return verdict(*_watch(team, team.run(pack_job(lambda _: job()))), layout.timeout)
        except ray.exceptions.RayError as error:
            raise BurnishError(f"The trainer's ranks did not start. {summarize(error)}") from error
        finally:
            team.end()


def _watch(team: Team, calls: list[Any]) -> tuple[dict[int, int | None], dict[int, Report]]:
    import ray

    running, exits, reports = {call: rank for rank, call in enumerate(calls)}, dict[int, int | None](), {}
    deadline, asked = float("inf"), False
    with stop_requests() as stop:
        while running and time.monotonic() < deadline:
            if stop.is_set() and not asked:
                asked = bool(team.run(pack_job(lambda _: request_stop())))
            for call in ray.wait(list(running), timeout=0.2)[0]:
                rank = running.pop(call)
                try:
                    reports[rank] = ray.get(call)
                except ray.exceptions.RayError as error:
                    reports[rank] = Report(error=BurnishError(f"its process died. {death_of(error)}"))
                exits[rank] = int(bool(reports[rank].error))
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS) if exits[rank] else deadline
    return exits | dict.fromkeys(running.values()), reports


def death_of(error: Exception) -> str:
    """Ray's message starts with identifiers, and ends with the cause."""
    return " ".join(str(error).strip().splitlines()[-1].split())[:300]
