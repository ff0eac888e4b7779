"""A rollout worker has a model of its own: it takes a version of the weights, samples and scores."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from burnish.config.layout import Cluster, Parallel
from burnish.config.parts import Interaction, Prompting, Runtime
from burnish.config.rewards import RewardPart
from burnish.config.sections import Rollout
from burnish.data.template import Template
from burnish.engine.loading import load_model
from burnish.model.hardware import Hardware, choose_hardware, settle_heap
from burnish.model.info import ModelInfo, read_model_info
from burnish.model.memory import MemoryEstimate
from burnish.model.networks import stored_buffers
from burnish.model.spec import ModelSpec
from burnish.observe.trace import Trace
from burnish.parallel.model import placement_of
from burnish.parallel.placements import local
from burnish.rewards.mixture import Reward
from burnish.rewards.trainer_state import TrainerState
from burnish.rollout.local import Request
from burnish.rollout.multi_turn import rollouts_of
from burnish.rollout.player import Player
from burnish.sampling.sampler import Sampler
from burnish.sampling.vllm_engine import VllmEngine
from burnish.sampling.weight_sync import Bucket, Version, bits_of, checksum, probe_logprobs, tensors_of


@dataclass(frozen=True)
class WorkerSetup:
    policy: ModelSpec
    prompting: Prompting
    runtime: Runtime  # the trainer's
    rollout: Rollout
    cluster: Cluster
    seed: int
    longest: int
    reward: list[RewardPart]
    cost: list[RewardPart]
    columns: list[str]  # of the whole dataset, for users' functions
    trainer_state: TrainerState
    interaction: Interaction | None = None


@dataclass(frozen=True)
class Delivery:
    groups: list[list[dict[str, Any]]]  # each episode's state
    gap: float  # between the trainer's and the sampler's log-probs, for this version
    events: list[dict[str, Any]]


class BuiltinEngine:
    """Burnish's own sampler, behind the same calls as `VllmEngine`."""

    def __init__(self, rollout: Rollout, info: ModelInfo, template: Template, hardware: Hardware, longest: int) -> None:
        layout = Parallel(tensor=rollout.tensor)
        self._model = load_model(info, hardware, longest, layout)
        self._weights = dict(self._model.network.named_parameters()) | stored_buffers(self._model.network)
        memory = replace(MemoryEstimate.of(info, hardware, layout, samples=True), optimizer=0)
        self.sampler = Sampler(self._model, template, rollout.cache_tokens or memory.cache_tokens(), rollout.engine)
        self._types: dict[str, Any] = {}

    def load(self, buckets: Iterable[dict[str, Tensor]]) -> None:
        for name, whole in (item for bucket in buckets for item in bucket.items()):
            weight, self._types[name] = self._weights[name], whole.dtype
            local(weight).copy_(placement_of(self._model, name, weight).cut(whole, self.sampler.mesh))

    def checksums(self, names: Iterable[str]) -> dict[str, int]:
        """Of the weights as they are read back from the model that samples."""
        checksums = {}
        for name in names:
            weight = self._weights[name]
            whole = placement_of(self._model, name, weight).join(local(weight), self.sampler.mesh)
            checksums[name] = checksum(bits_of(whole.to(self._types.get(name))))
        return checksums

    def logprobs(self, ids: list[int]) -> list[float]:
        return probe_logprobs(self._model, ids)

    def rest(self) -> None:
        """It shares no device with the trainer, so it has none to free."""

    def close(self) -> None:
        """It starts no process."""


class RolloutWorker:
    def __init__(self, setup: WorkerSetup, name: str, fetch: Callable[[Any], Bucket], reward: Reward | None) -> None:
        """`fetch` turns a handle into its bucket. `reward` is given where the trainer's own is at hand."""
        rollout, runtime, self._trace, self._fetch = setup.rollout, setup.runtime, Trace(name), fetch
        # The weights of an adapter arrive in float32, as those of a trained one are.
        spec = replace(setup.policy, trainable=bool(setup.policy.lora), gradient_checkpointing=False)
        spec = spec if setup.policy.is_quantized else replace(spec, quantize=None)  # a policy that is trained whole
        info, hardware = read_model_info(spec), choose_hardware(runtime.device, runtime.precision)
        template = Template(info.tokenizer, setup.prompting, info.eos_ids)
        if reward is None:
            layout = Parallel(tensor=1 if rollout.engine == "vllm" else rollout.tensor)
            reward = Reward.for_training(setup.reward, replace(runtime, layout=layout), setup.cost)
            reward.expect_columns(setup.columns)
            reward.load()
        engine: type[VllmEngine | BuiltinEngine] = VllmEngine if rollout.engine == "vllm" else BuiltinEngine
        self._engine = engine(rollout, info, template, hardware, setup.longest)
        self._player = Player(setup.interaction, rollout) if setup.interaction else None
        self._rollouts = rollouts_of(self._engine.sampler, reward, self._trace, setup.trainer_state, self._player)
        settle_heap(hardware)
        tf32 = runtime.tf32 and hardware.device.type == "cuda"
        self._exact, self._held, self._gap = hardware.precision == "fp32" and not tf32, -1, 0.0

    def run(self, request: Request, weights: Version) -> Delivery:
        engine, trace = self._engine, self._trace
        trace.close_gap("wait")
        if weights.number != self._held:
            with trace.span("sync"):
                engine.load(tensors_of(self._fetch(handle)) for handle in weights.buckets)
                found = engine.checksums(weights.checksums), engine.logprobs(weights.probe)
                self._held, self._gap = weights.number, weights.verify(*found, exact=self._exact)
        groups = self._rollouts.submit(request).groups
        engine.rest()
        with trace.span("send"):
            states = [[episode.state() for episode in group] for group in groups]
        return Delivery(states, self._gap, trace.take())

    def close(self) -> None:
        if self._player:
            self._player.close()
        self._engine.close()
