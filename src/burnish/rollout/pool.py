"""Rollout workers as Ray actors. Each takes a share of every task in turn, and one that fails is replaced."""

import os
import threading
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from burnish.config.layout import Parallel
from burnish.config.sections import Rollout
from burnish.data.workers import usable_cores
from burnish.errors import BurnishError, InputError, SamplingError
from burnish.model.hardware import tf32_products
from burnish.observe.terminal import logger, muted
from burnish.parallel.cluster import Team, connected
from burnish.parallel.launcher import pack_job
from burnish.parallel.mesh import arranged
from burnish.parallel.ray_launcher import death_of
from burnish.rollout.local import Request
from burnish.rollout.worker import Delivery, RolloutWorker, WorkerSetup
from burnish.sampling.weight_sync import Bucket, StaleWeights, Version
from burnish.seeds import seed_everything
from burnish.signals import Stopping, request_stop, stop_is_requested

_MOST_FAILURES = 3  # of one worker, in a row
_POLL_SECONDS = 0.5  # between looks for a request to stop


@dataclass(eq=False)
class _Task:
    actor: "_Actor"
    request: Request
    weights: Version
    calls: list[Any]
    delivery: Delivery | None = None


class _Actor:
    def __init__(self, name: str, setup: WorkerSetup, resources: dict[str, float], threads: int) -> None:
        self.name, self._setup, self._resources, self._threads = name, setup, resources, threads
        self._queue: list[_Task] = []
        self._stop_key = f"burnish-stop-{uuid.uuid4().hex}"
        self._failures, self._job = 0, pack_job(partial(_run_in_actor, setup, name, self._stop_key))
        self._start()

    def _start(self) -> None:
        rollout, device = self._setup.rollout, "cuda" if "GPU" in self._resources else "cpu"
        size = 1 if rollout.engine == "vllm" else rollout.tensor  # vLLM starts its own ranks
        self.team = Team(self.name, size, self._resources, self._threads, pack=True)
        if size > 1:
            self.team.join(device, rollout.timeout)
        for task in self._queue:
            task.calls = self.team.run(self._job, task.request, task.weights)

    def submit(self, request: Request, weights: Version) -> _Task:
        task = _Task(self, request, weights, self.team.run(self._job, request, weights))
        self._queue.append(task)
        return task

    def collect(self, task: _Task) -> Delivery:
        while task.delivery is None:
            outcome = self._await(self._queue[0].calls)
            if isinstance(outcome, Delivery):
                self._queue.pop(0).delivery, self._failures = outcome, 0
                continue
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                raise SamplingError(f"The {self.name} failed {self._failures} times in a row. The last time: {outcome}")
            logger.warning(f"replacing the {self.name}, whose prompts are sampled again: {outcome}")
            self.team.end()
            self._start()
        return task.delivery

    def _await(self, calls: list[Any]) -> Delivery | str:
        """The result, or why there is none."""
        import ray
        from ray.experimental import internal_kv

        timeout, waiting = self._setup.rollout.timeout, calls
        deadline = time.monotonic() + timeout
        while waiting:
            ready, waiting = ray.wait(waiting, timeout=_POLL_SECONDS)
            if not ready and stop_is_requested():  # no signal reaches an actor, and a busy one takes no call
                internal_kv._internal_kv_put(self._stop_key, b"")
            if not ready and time.monotonic() < deadline:
                continue
            if not ready:
                return f"it was silent for over {timeout:g} s. If it was only slow, raise rollout.timeout."
            try:
                error: BurnishError | None = ray.get(ready[0]).error
            except ray.exceptions.RayError as death:
                return f"its process died. {death_of(death)}"
            if isinstance(error, Stopping):
                raise error
            if isinstance(error, InputError | StaleWeights):
                raise type(error)(f"The {self.name}: {error}")
            if error:
                return str(error)
        return ray.get(calls[0]).result


def _run_in_actor(
    setup: WorkerSetup, name: str, stop_key: str, state: dict[str, Any], request: Request, weights: Version
) -> Delivery:
    """In the actor."""
    import ray

    if "worker" not in state:
        threading.Thread(target=_watch_for_stop, args=(stop_key,), daemon=True).start()
        if torch.distributed.is_initialized():
            state["mesh"] = arranged(Parallel(tensor=setup.rollout.tensor, timeout=setup.rollout.timeout))
            state["mesh"].__enter__()
        with muted():  # the trainer has said it all
            state["worker"] = RolloutWorker(setup, name, ray.get, None)
    seed_everything(setup.seed, f"{request.seed}/{request.first_place}")
    with tf32_products(setup.runtime.tf32):
        return state["worker"].run(request, weights)


def _watch_for_stop(key: str) -> None:
    """In the actor. It still finishes its tasks, but no longer waits for a reward that does not answer."""
    from ray.experimental import internal_kv

    while not internal_kv._internal_kv_exists(key):
        time.sleep(_POLL_SECONDS)
    request_stop()


class Pool:
    def __init__(self, setup: WorkerSetup, device_type: str) -> None:
        rollout, cluster, threads = setup.rollout, setup.cluster, threads_of(setup)[1]
        each = rollout.tensor if rollout.engine == "vllm" else 1
        resources = {"CPU": threads * each, **({"GPU": each} if device_type == "cuda" else {})}
        gpus = spare_gpus(rollout, setup.runtime.layout) if device_type == "cuda" and not cluster.address else None
        with ExitStack() as stack:
            stack.enter_context(connected(cluster, threads * rollout.tensor * rollout.workers, gpus))
            self._actors = []
            for index in range(rollout.workers):
                actor = _Actor(f"rollout worker {index}", setup, resources | cluster.producer_resources, threads * each)
                self._actors.append(actor)
                stack.callback(lambda actor=actor: actor.team.end())  # type: ignore[misc]
            self._open, self._turn = stack.pop_all(), 0

    def put(self, bucket: Bucket) -> Any:
        import ray

        return ray.put(bucket)

    def submit(self, request: Request, weights: Version) -> list[_Task]:
        count, size = len(self._actors), len(request.prompts)
        parts = [range(size * index // count, size * (index + 1) // count) for index in range(count)]
        tasks = []
        for part in filter(None, parts):  # with fewer prompts than workers, they take turns
            share = replace(request, prompts=request.prompts[part.start : part.stop], first_place=part.start)
            tasks.append(self._actors[self._turn % count].submit(share, weights))
            self._turn += 1
        return tasks

    def collect(self, tasks: list[_Task]) -> list[Delivery]:
        return [task.actor.collect(task) for task in tasks]

    def close(self) -> None:
        self._open.close()


def threads_of(setup: WorkerSetup) -> tuple[int, int]:
    """For a trainer rank and for a worker's. Sides that take turns may each use every core."""
    if setup.cluster.cpus or setup.cluster.address:
        return setup.cluster.cpus or 1, setup.cluster.cpus or 1
    trainers, workers = _local_ranks(setup.runtime.layout), setup.rollout.workers * setup.rollout.tensor
    if setup.rollout.max_staleness:
        trainers = workers = trainers + workers
    return max(1, usable_cores() // trainers), max(1, usable_cores() // workers)


def spare_gpus(rollout: Rollout, layout: Parallel) -> list[str]:
    """The trainer's ranks have the first ones."""
    count, wanted = torch.cuda.device_count(), rollout.workers * rollout.tensor
    if (taken := _local_ranks(layout)) + wanted > count:
        raise InputError(
            f"rollout.workers: the trainer and the rollout workers need {taken + wanted} GPUs, and there are "
            f"{count}. This samples on the trainer's: rollout.workers=0 rollout.max_staleness=0 rollout.tensor=1"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return visible.split(",")[taken:][:wanted]


def _local_ranks(layout: Parallel) -> int:
    """The trainer's ranks on this node. Under torchrun, other nodes may have the rest."""
    return min(layout.ranks, int(os.environ.get("LOCAL_WORLD_SIZE", layout.ranks)))
