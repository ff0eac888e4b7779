"""Episodes from samplers that are sent the trainer's weights: workers on Ray, or vLLM beside the trainer."""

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
from burnish.parallel.mesh import alone
from burnish.parallel.model import mesh_of
from burnish.rewards.mixture import Reward
from burnish.rollout.local import Request, RolloutBatch
from burnish.rollout.pool import Pool, spare_gpus, threads_of
from burnish.rollout.worker import Delivery, RolloutWorker, WorkerSetup
from burnish.sampling.vllm_engine import check_vllm
from burnish.sampling.weight_sync import Bucket, Version, publish


class _Colocated:
    """As `Pool`, for one worker that takes turns with the trainer on its machine."""

    def __init__(self, setup: WorkerSetup, reward: Reward | None) -> None:
        with alone(), muted():  # the trainer has said it all
            self._worker = RolloutWorker(setup, "sampler", lambda bucket: bucket, reward)

    def put(self, bucket: Bucket) -> Any:
        return bucket

    def submit(self, request: Request, weights: Version) -> Any:
        return request, weights

    def collect(self, task: Any) -> list[Delivery]:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        with alone():
            return [self._worker.run(*task)]

    def close(self) -> None:
        self._worker.close()


class RemoteRollouts:
    """The first rank talks to the workers. All ranks give it the weights, and get the episodes."""

    def __init__(self, model: Model, setup: WorkerSetup, reward: Reward, trace: Trace) -> None:
        self._model, self._trace, self._ranks = model, trace, mesh_of(model).patient
        self._weights: Version | None = None
        self._failure: BurnishError | None = None
        self._threads = torch.get_num_threads()
        self._pool: Any = None

        def start() -> None:
            if setup.rollout.workers:
                self._pool = Pool(setup, model.hardware.device.type)
            else:
                self._pool = _Colocated(setup, None if self._ranks.size > 1 else reward)

        if setup.rollout.workers:
            torch.set_num_threads(threads_of(setup)[0])
        self._ranks.once(start)

    def submit(self, request: Request) -> tuple[Request, Any]:
        if self._weights is None or self._weights.number != request.version:
            with self._trace.span("sync"):
                probe = request.prompts[0].ids
                self._weights = publish(self._model, request.version, probe, lambda bucket: self._pool.put(bucket))
        return request, self._pool and self._pool.submit(request, self._weights)

    def collect(self, ticket: tuple[Request, Any]) -> RolloutBatch:
        request, tasks = ticket
        if self._failure:
            raise self._failure
        try:
            with self._trace.span("wait"):
                deliveries: list[Delivery] = self._ranks.once(lambda: self._pool.collect(tasks))
        except BurnishError as error:
            self._failure = error
            raise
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
