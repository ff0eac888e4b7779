"""A producer with a model of its own: it takes a version of the weights, samples and scores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from torch import Tensor

from burnish.config.layout import Parallel
from burnish.config.schema import Config
from burnish.config.sections import Rollout
from burnish.data.prompts import Prompt
from burnish.data.template import Template
from burnish.engine.loading import load_model
from burnish.model.hardware import Hardware, choose_hardware
from burnish.model.info import ModelInfo, read_model_info
from burnish.model.memory import MemoryEstimate
from burnish.model.networks import stored_buffers
from burnish.observe.trace import Trace
from burnish.parallel.model import placement_of
from burnish.parallel.placements import local
from burnish.rewards.mixture import Reward
from burnish.rewards.trainer_state import TrainerState
from burnish.rollout.producer import Producer, Writer
from burnish.sampling.vllm_engine import VllmEngine
from burnish.sampling.weight_sync import Bucket, Version, bits_of, checksum, probe_logprobs, tensors_of


@dataclass(frozen=True)
class Setup:
    config: Config
    longest: int
    columns: list[str]  # of the whole dataset, for users' functions
    trainer_state: TrainerState = field(default_factory=TrainerState)


@dataclass(frozen=True)
class Task:
    prompts: list[Prompt]
    first_place: int  # in the round
    settings: Rollout
    key: tuple[int, ...]
    version: Version


@dataclass(frozen=True)
class Delivery:
    groups: list[list[dict[str, Any]]]  # each attempt's state
    gap: float  # between the trainer's and the sampler's log-probs, for this version
    events: list[dict[str, Any]]


class Engine(Protocol):
    writer: Writer

    def load(self, buckets: Iterable[dict[str, Tensor]]) -> None: ...

    def checksums(self, names: Iterable[str]) -> dict[str, int]:
        """Of those weights that can be read back from the model that samples."""

    def logprobs(self, ids: list[int]) -> list[float]: ...

    def rest(self) -> None:
        """Frees a device that it shares with the trainer, until the next call."""

    def close(self) -> None: ...


class BuiltinEngine:
    def __init__(self, config: Config, info: ModelInfo, template: Template, hardware: Hardware, longest: int) -> None:
        self._model = load_model(info, config, hardware, longest, frozen=not config.lora)
        self._weights = dict(self._model.network.named_parameters()) | stored_buffers(self._model.network)
        footprint = replace(MemoryEstimate.estimate(info, config, hardware, reference=False), optimizer=0)
        self.writer = Writer(
            self._model, template, config.rollout.cache_tokens or footprint.cache_tokens(), config.rollout.engine
        )
        self._types: dict[str, Any] = {}

    def load(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        for name, whole in (item for bucket in buckets for item in bucket.items()):
            weight, self._types[name] = self._weights[name], whole.dtype
            local(weight).copy_(placement_of(self._model, name, weight).cut(whole, self.writer.mesh))

    def checksums(self, names: Iterable[str]) -> dict[str, int]:
        def read_back(name: str) -> Tensor:
            weight = self._weights[name]
            return (
                placement_of(self._model, name, weight).join(local(weight), self.writer.mesh).to(self._types.get(name))
            )

        return {name: checksum(bits_of(read_back(name))) for name in names}

    def logprobs(self, ids: list[int]) -> list[float]:
        return probe_logprobs(self._model, ids)

    def rest(self) -> None:
        pass

    def close(self) -> None:
        pass


class Worker:
    def __init__(self, setup: Setup, name: str, fetch: Callable[[Any], Bucket], reward: Reward | None = None) -> None:
        """`fetch` turns a handle into its bucket. `reward` is given where the trainer's own is at hand."""
        rollout, self._trace, self._fetch = setup.config.rollout, Trace(name), fetch
        layout = Parallel(tensor=1 if rollout.engine == "vllm" else rollout.tensor)
        config = setup.config.model_copy(update={"parallel": layout, "recompute": False})
        info, hardware = read_model_info(config), choose_hardware(config.device, config.precision)
        template = Template(info.tokenizer, config, info.eos_ids)
        if reward is None:
            reward = Reward.of(config)
            reward.expect_columns(setup.columns)
            reward.load()
        engine: Callable[..., Engine] = VllmEngine if rollout.engine == "vllm" else BuiltinEngine
        self._engine = engine(config, info, template, hardware, setup.longest)
        self._producer = Producer(self._engine.writer, reward, self._trace, setup.trainer_state)
        tf32 = config.tf32 and hardware.device.type == "cuda"
        self._exact, self._held, self._gap = hardware.precision == "fp32" and not tf32, -1, 0.0

    def produce(self, task: Task) -> Delivery:
        version, engine, trace = task.version, self._engine, self._trace
        trace.close_gap("wait")
        if version.number != self._held:
            with trace.span("sync"):
                engine.load(tensors_of(self._fetch(handle)) for handle in version.buckets)
                found = engine.checksums(version.checksums), engine.logprobs(version.probe)
                self._held, self._gap = version.number, version.verify(*found, exact=self._exact)
        groups = self._producer.produce(task.prompts, task.settings, task.key, task.first_place, version.number)
        engine.rest()
        with trace.span("send"):
            states = [[attempt.state() for attempt in group] for group in groups]
        return Delivery(states, self._gap, trace.take())

    def close(self) -> None:
        self._engine.close()
