"""Where a round's samples come from: the trainer's own model, or samplers that are sent its weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from burnish.config.layout import Parallel
from burnish.config.schema import Config
from burnish.config.sections import Rollout
from burnish.data.prompts import Prompt
from burnish.errors import BurnishError, InputError
from burnish.model.forward import Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.networks import random_network
from burnish.model.partition import check_layout
from burnish.observe.terminal import muted
from burnish.observe.trace import Trace
from burnish.parallel.cluster import check_ray
from burnish.parallel.mesh import alone
from burnish.parallel.model import mesh_of
from burnish.rewards.mixture import Reward
from burnish.rollout.pool import Pool, spare_gpus, threads_of
from burnish.rollout.producer import Episode, Producer
from burnish.rollout.worker import Delivery, Setup, Task, Worker
from burnish.sampling.vllm_engine import check_vllm
from burnish.sampling.weight_sync import Bucket, Version, publish


@dataclass(frozen=True)
class Sampled:
    groups: list[list[Episode]]
    gap: float = 0.0  # what the check after the weight update found


class Source(Protocol):
    def order(
        self, prompts: list[Prompt], settings: Rollout, key: tuple[int, ...], version: int
    ) -> Callable[[], Sampled]:
        """Asks for samples from the weights as they are now, after `version` steps. The result waits for them."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class OwnModel:
    producer: Producer

    def order(
        self, prompts: list[Prompt], settings: Rollout, key: tuple[int, ...], version: int
    ) -> Callable[[], Sampled]:
        sampled = Sampled(self.producer.produce(prompts, settings, key, version=version))
        return lambda: sampled

    def close(self) -> None:
        pass


class _Beside:
    """As `Pool`, for one engine that takes turns with the trainer on its machine."""

    def __init__(self, setup: Setup, reward: Reward | None) -> None:
        with alone(), muted():  # the trainer has said it all
            self._worker = Worker(setup, "sampler", lambda bucket: bucket, reward)

    def put(self, bucket: Bucket) -> Any:
        return bucket

    def submit(self, task: Task) -> Any:
        return task

    def collect(self, task: Any) -> list[Delivery]:
        if torch.cuda.is_initialized():
            torch.cuda.empty_cache()
        with alone():
            return [self._worker.produce(task)]

    def close(self) -> None:
        self._worker.close()


class OtherModels:
    """The first rank talks to the samplers. All ranks give it the weights, and get the samples."""

    def __init__(self, model: Model, setup: Setup, reward: Reward, trace: Trace) -> None:
        self._model, self._trace, self._ranks = model, trace, mesh_of(model).patient
        self._version: Version | None = None
        self._failure: BurnishError | None = None
        self._threads = torch.get_num_threads()
        self._pool: Any = None

        def start() -> None:
            if setup.config.rollout.workers:
                self._pool = Pool(setup, model.hardware.device.type)
            else:
                self._pool = _Beside(setup, None if self._ranks.size > 1 else reward)

        if setup.config.rollout.workers:
            torch.set_num_threads(threads_of(setup.config)[0])
        self._ranks.once(start)

    def order(
        self, prompts: list[Prompt], settings: Rollout, key: tuple[int, ...], version: int
    ) -> Callable[[], Sampled]:
        if self._version is None or self._version.number != version:
            with self._trace.span("sync"):
                self._version = publish(self._model, version, prompts[0].ids, lambda bucket: self._pool.put(bucket))
        ticket = self._pool and self._pool.submit(Task(prompts, 0, settings, key, self._version))
        return partial(self._collect, prompts, ticket)

    def _collect(self, prompts: list[Prompt], ticket: Any) -> Sampled:
        if self._failure:
            raise self._failure
        try:
            with self._trace.span("wait"):
                deliveries: list[Delivery] = self._ranks.once(lambda: self._pool.collect(ticket))
        except BurnishError as error:
            self._failure = error
            raise
        self._trace.add([event for delivery in deliveries for event in delivery.events if not self._ranks.rank])
        states = (group for delivery in deliveries for group in delivery.groups)
        groups = [
            [Episode.from_state(prompt, own) for own in group] for prompt, group in zip(prompts, states, strict=True)
        ]
        return Sampled(groups, max(delivery.gap for delivery in deliveries))

    def close(self) -> None:
        torch.set_num_threads(self._threads)
        if self._pool:
            self._pool.close()


def check_samplers(config: Config, info: ModelInfo, hardware: Hardware, longest: int) -> None:
    """Before any model loads."""
    rollout = config.rollout
    if rollout.has_own_model and hardware.device.index is not None:
        raise InputError(
            f"device: producers and vLLM need cuda, not {hardware.device}. CUDA_VISIBLE_DEVICES chooses GPUs."
        )
    if rollout.engine == "vllm":
        check_vllm(config, info, longest)
    if rollout.tensor > 1 and rollout.engine != "vllm":
        try:
            with torch.device("meta"):
                check_layout(random_network(info), info.path, Parallel(tensor=rollout.tensor))
        except InputError as error:
            raise InputError(str(error).replace("parallel.tensor", "rollout.tensor")) from error
    if rollout.workers:
        check_ray()
    if rollout.workers and hardware.device.type == "cuda" and not config.cluster.address:
        spare_gpus(config)
