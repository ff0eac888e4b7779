"""Episodes from samplers that are sent the trainer's weights: workers on Ray, or vLLM beside the trainer."""

from dataclasses import replace
from typing import Any

import torch

from burnish.config.layout import Cluster, Parallel
from burnish.config.sections import Rollout
from burnish.errors import BurnishError, InputError
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.loading import skeleton_of
from burnish.model.partition import check_layout
from burnish.observe.terminal import muted
from burnish.observe.trace import Trace
from burnish.parallel.cluster import check_ray
from burnish.parallel.mesh import Axis, alone
from burnish.parallel.model import mesh_of
from burnish.rewards.mixture import Reward
from burnish.rollout.local import Request, RolloutBatch
from burnish.rollout.pool import Pool, spare_gpus, threads_of
from burnish.rollout.worker import Delivery, RolloutWorker, WorkerSetup
from burnish.sampling.vllm_engine import check_vllm
from burnish.sampling.weight_sync import Bucket, Version, publish


class _Colocated:
    """vLLM beside each rank, or beside the first of every `rollout.tensor`. They take turns with the trainer."""

    def __init__(self, setup: WorkerSetup, reward: Reward, ranks: Axis) -> None:
        self._ranks, self._worker = ranks, None
        place, is_follower = divmod(ranks.rank, setup.rollout.tensor)
        self._samplers = Axis(place, max(1, ranks.size // setup.rollout.tensor))
        if not is_follower and place < self._samplers.size:
            name = f"sampler {place}" if self._samplers.size > 1 else "sampler"
            with alone(), muted():  # the trainer has said it all
                self._worker = RolloutWorker(setup, name, lambda bucket: bucket, None if ranks.size > 1 else reward)

    def put(self, bucket: Bucket) -> Any:
        return bucket

    def shared(self, weights: Version) -> Version:
        """Only the first rank's is complete. It goes to the others a bucket at a time."""
        version, buckets = self._ranks.broadcast(replace(weights, buckets=[None] * len(weights.buckets))), []
        for bucket in version.buckets if self._ranks.rank else weights.buckets:
            arrived = self._ranks.broadcast(bucket)
            buckets += [arrived] if self._worker else []
        return replace(version, buckets=buckets)

    def submit(self, request: Request, weights: Version) -> Any:
        size, samplers = len(request.prompts), self._samplers
        start, stop = (size * place // samplers.size for place in (samplers.rank, samplers.rank + 1))
        return replace(request, prompts=request.prompts[start:stop], first_place=start), weights

    def collect(self, task: Any) -> list[Delivery]:
        """This rank's share."""
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        self._ranks.wait()  # a vLLM of several devices needs the others' memory too
        with alone():
            return [self._worker.run(*task)] if self._worker and task[0].prompts else []

    def close(self) -> None:
        if self._worker:
            self._worker.close()


class RemoteRollouts:
    """The first rank talks to the workers, and each rank to its own vLLM. All get the episodes."""

    def __init__(self, model: Model, setup: WorkerSetup, reward: Reward, trace: Trace) -> None:
        self._model, self._trace, self._ranks = model, trace, mesh_of(model).patient
        self._weights: Version | None = None
        self._failure: BurnishError | None = None
        self._threads = torch.get_num_threads()
        self._pool: Any = None

        def start() -> None:
            if not setup.rollout.workers:
                self._pool = _Colocated(setup, reward, self._ranks)
            elif not self._ranks.rank:
                self._pool = Pool(setup, model.hardware.device.type)

        if setup.rollout.workers:
            torch.set_num_threads(threads_of(setup)[0])
        try:
            self._ranks.each(start)
        except BurnishError:  # perhaps another rank's
            self.close()
            raise

    def submit(self, request: Request) -> tuple[Request, Any]:
        if self._weights is None or self._weights.number != request.version:
            with self._trace.span("sync"):
                probe = request.prompts[0].ids
                self._weights = publish(self._model, request.version, probe, lambda bucket: self._pool.put(bucket))
                if isinstance(self._pool, _Colocated):
                    self._weights = self._pool.shared(self._weights)
        return request, self._pool and self._pool.submit(request, self._weights)

    def collect(self, ticket: tuple[Request, Any]) -> RolloutBatch:
        request, tasks = ticket
        if self._failure:
            raise self._failure
        try:
            with self._trace.span("wait"):
                shares: list[list[Delivery]] = self._ranks.each(lambda: self._pool.collect(tasks) if self._pool else [])
        except BurnishError as error:
            self._failure = error
            raise
        deliveries: list[Delivery] = [delivery for share in shares for delivery in share]
        self._trace.add([event for delivery in deliveries for event in delivery.events if not self._ranks.rank])
        states = [group for delivery in deliveries for group in delivery.groups]
        return RolloutBatch.from_states(request.prompts, states, max(delivery.gap for delivery in deliveries))

    def close(self) -> None:
        torch.set_num_threads(self._threads)
        if self._pool:
            self._pool.close()


def check_samplers(
    rollout: Rollout, info: ModelInfo, hardware: Hardware, longest: int, layout: Parallel, cluster: Cluster
) -> None:
    """Before any model loads."""
    if rollout.has_own_model and hardware.device.index is not None:
        raise InputError(
            f"device: rollout workers and vLLM need cuda, not {hardware.device}. CUDA_VISIBLE_DEVICES chooses GPUs."
        )
    if rollout.engine == "vllm":
        check_vllm(rollout, info, longest, runs_here=not cluster.address)
    if rollout.tensor > 1 and rollout.engine != "vllm":
        try:
            check_layout(skeleton_of(info), info.path, Parallel(tensor=rollout.tensor))
        except InputError as error:
            raise InputError(str(error).replace("parallel.tensor", "rollout.tensor")) from error
    if rollout.workers:
        check_ray()
    if rollout.workers and hardware.device.type == "cuda" and not cluster.address:
        spare_gpus(rollout, layout)
