"""Producers as Ray actors. Each takes a share of every order in turn, and one that fails is replaced."""

import os
import threading
import time
import uuid
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from burnish.config.layout import Parallel
from burnish.config.schema import Config
from burnish.errors import BurnishError, InputError, SamplingError
from burnish.model.hardware import tf32_products
from burnish.observe.terminal import muted, note
from burnish.parallel.cluster import Team, connected
from burnish.parallel.launcher import pack_job, usable_cores
from burnish.parallel.mesh import arranged
from burnish.parallel.ray_launcher import death_of
from burnish.rollout.worker import Delivery, Setup, Task, Worker
from burnish.sampling.weight_sync import Bucket, StaleWeights
from burnish.seeds import seed_everything
from burnish.signals import Stopping, request_stop, stop_is_requested

_MOST_FAILURES = 3  # of one producer, in a row
_POLL_SECONDS = 0.5  # between looks for a request to stop


@dataclass(eq=False)
class _Request:
    producer: "_Producer"
    task: Task
    calls: list[Any] = field(default_factory=list)
    delivery: Delivery | None = None


class _Producer:
    def __init__(self, name: str, setup: Setup, resources: dict[str, float], threads: int) -> None:
        self.name, self._setup, self._resources, self._threads = name, setup, resources, threads
        self._queue: list[_Request] = []
        self._stop_key = f"burnish-stop-{uuid.uuid4().hex}"
        self._failures, self._job = 0, pack_job(partial(_produce, setup, name, self._stop_key))
        self._start()

    def _start(self) -> None:
        rollout, device = self._setup.config.rollout, "cuda" if "GPU" in self._resources else "cpu"
        size = 1 if rollout.engine == "vllm" else rollout.tensor  # vLLM starts its own ranks
        self.team = Team(self.name, size, self._resources, self._threads, pack=True)
        if size > 1:
            self.team.join(device, rollout.timeout)
        for request in self._queue:
            self._send(request)

    def _send(self, request: _Request) -> None:
        request.calls = self.team.run(self._job, request.task)

    def submit(self, task: Task) -> _Request:
        self._queue.append(request := _Request(self, task))
        self._send(request)
        return request

    def collect(self, request: _Request) -> Delivery:
        while request.delivery is None:
            outcome = self._await(self._queue[0].calls)
            if isinstance(outcome, Delivery):
                self._queue.pop(0).delivery, self._failures = outcome, 0
                continue
            self._failures += 1
            if self._failures >= _MOST_FAILURES:
                raise SamplingError(f"The {self.name} failed {self._failures} times in a row. The last time: {outcome}")
            note(f"Warning: replacing the {self.name}, whose prompts are sampled again: {outcome}")
            self.team.end()
            self._start()
        return request.delivery

    def _await(self, calls: list[Any]) -> Delivery | str:
        """The result, or why there is none."""
        import ray
        from ray.experimental import internal_kv

        timeout, waiting = self._setup.config.rollout.timeout, calls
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


def _produce(setup: Setup, name: str, stop_key: str, state: dict[str, Any], task: Task) -> Delivery:
    """In the actor."""
    import ray

    if "worker" not in state:
        threading.Thread(target=_watch_for_stop, args=(stop_key,), daemon=True).start()
        if torch.distributed.is_initialized():
            state["mesh"] = arranged(Parallel(tensor=setup.config.rollout.tensor, timeout=setup.config.rollout.timeout))
            state["mesh"].__enter__()
        with muted():  # the trainer has said it all
            state["worker"] = Worker(setup, name, ray.get)
    seed_everything(setup.config.seed, f"{task.key}/{task.first_place}")
    with tf32_products(setup.config.tf32):
        return state["worker"].produce(task)


def _watch_for_stop(key: str) -> None:
    """In the actor. It still finishes its orders, but no longer waits for a reward that does not answer."""
    from ray.experimental import internal_kv

    while not internal_kv._internal_kv_exists(key):
        time.sleep(_POLL_SECONDS)
    request_stop()


class Pool:
    def __init__(self, setup: Setup, device_type: str) -> None:
        config, self._open = setup.config, ExitStack()
        rollout, threads = config.rollout, threads_of(config)[1]
        each = rollout.tensor if rollout.engine == "vllm" else 1
        resources = {"CPU": threads * each, **({"GPU": each} if device_type == "cuda" else {})}
        gpus = spare_gpus(config) if device_type == "cuda" and not config.cluster.address else None
        with ExitStack() as stack:
            stack.enter_context(connected(config.cluster, threads * rollout.tensor * rollout.workers, gpus))
            self._producers = []
            for index in range(rollout.workers):
                own = _Producer(
                    f"producer {index}", setup, resources | config.cluster.producer_resources, threads * each
                )
                self._producers.append(own)
                stack.callback(lambda own=own: own.team.end())  # type: ignore[misc]
            self._open, self._turn = stack.pop_all(), 0

    def put(self, bucket: Bucket) -> Any:
        import ray

        return ray.put(bucket)

    def submit(self, task: Task) -> list[_Request]:
        count, size = len(self._producers), len(task.prompts)
        parts = [range(size * index // count, size * (index + 1) // count) for index in range(count)]
        requests = []
        for part in filter(None, parts):  # with fewer prompts than producers, they take turns
            own = replace(task, prompts=task.prompts[part.start : part.stop], first_place=part.start)
            requests.append(self._producers[self._turn % count].submit(own))
            self._turn += 1
        return requests

    def collect(self, requests: list[_Request]) -> list[Delivery]:
        return [request.producer.collect(request) for request in requests]

    def close(self) -> None:
        self._open.close()


def threads_of(config: Config) -> tuple[int, int]:
    """For a trainer rank and for a producer's. Sides that take turns may each use every core."""
    if config.cluster.cpus or config.cluster.address:
        return config.cluster.cpus or 1, config.cluster.cpus or 1
    trainers, producers = _local_ranks(config), config.rollout.workers * config.rollout.tensor
    if config.rollout.max_staleness:
        trainers = producers = trainers + producers
    return max(1, usable_cores() // trainers), max(1, usable_cores() // producers)


def spare_gpus(config: Config) -> list[str]:
    """The trainer's ranks have the first ones."""
    count, wanted = torch.cuda.device_count(), config.rollout.workers * config.rollout.tensor
    if (taken := _local_ranks(config)) + wanted > count:
        raise InputError(
            f"rollout.workers: the trainer and the producers need {taken + wanted} GPUs, and there are "
            f"{count}. This samples on the trainer's: rollout.workers=0 rollout.max_staleness=0 rollout.tensor=1"
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(count)))
    return visible.split(",")[taken:][:wanted]


def _local_ranks(config: Config) -> int:
    """The trainer's ranks on this node. Under torchrun, other nodes may have the rest."""
    return min(config.parallel.ranks, int(os.environ.get("LOCAL_WORLD_SIZE", config.parallel.ranks)))
