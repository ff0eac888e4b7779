"""Where a run's processes are."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from burnish.config.fields import Section, Text, as_list, without_nulls

Resources = Annotated[dict[str, PositiveFloat], BeforeValidator(without_nulls)]


class Parallel(Section):
    data: PositiveInt = 1
    """Copies of the model, which share a step's tokens evenly."""
    tensor: PositiveInt = 1
    """Ranks that split each layer. It must divide the key heads."""
    pipeline: PositiveInt = 1
    """Stages, each with a run of layers."""
    shard: Literal["none", "optimizer", "gradients", "full"] = "none"
    """What the copies divide among them: ZeRO 0 to 3. Unset: as much as a GPU needs."""
    sequence: bool = False
    """The tensor ranks also split the tokens between blocks, while training."""
    offload: Annotated[list[Literal["optimizer", "parameters", "idle"]], BeforeValidator(as_list)] = []
    """What stays on the host. `idle` is the reference and reward models, between their passes."""
    timeout: PositiveFloat = 1800
    """Seconds that a rank waits for another."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.sequence and self.tensor == 1:
            raise ValueError("sequence splits tokens among the tensor ranks, so it needs tensor above 1")
        if "parameters" in self.offload and self.shard != "full":
            raise ValueError("offloading parameters needs shard full")
        return self

    @property
    def ranks(self) -> int:
        return self.data * self.tensor * self.pipeline

    @property
    def needs_group(self) -> bool:
        """FSDP does the offloading of parameters, and needs a process group even for one rank."""
        return self.ranks > 1 or "parameters" in self.offload

    @property
    def divides_weights(self) -> bool:
        return self.needs_group and (self.ranks > self.data or self.shard in ("gradients", "full"))


class Cluster(Section):
    address: Text | None = None
    """As for `ray.init`: `HOST:PORT` or `auto`. Unset: a private Ray on loopback."""
    cpus: PositiveInt | None = None
    """For each trainer rank and rollout worker device. Unset: 1 on a cluster, else a share of the cores."""
    trainer_resources: Resources = {}
    """Ray's custom resources, to choose the trainer's nodes: `{a100: 1}`."""
    producer_resources: Resources = {}
    """Ray's custom resources, to choose the rollout workers' nodes."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.trainer_resources or self.producer_resources) and not self.address:
            raise ValueError("resources choose among a cluster's nodes, so they need address")
        return self
