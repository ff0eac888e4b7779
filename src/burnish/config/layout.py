"""Where a run's processes are."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, PositiveFloat, PositiveInt, model_validator

from burnish.config.fields import Section, Text, as_list, without_nulls

Resources = Annotated[dict[str, PositiveFloat], BeforeValidator(without_nulls)]


class Parallel(Section):
    data: PositiveInt = 1
    tensor: PositiveInt = 1
    pipeline: PositiveInt = 1
    shard: Literal["none", "optimizer", "gradients", "full"] = "none"
    sequence: bool = False
    offload: Annotated[list[Literal["optimizer", "parameters", "idle"]], BeforeValidator(as_list)] = []
    timeout: PositiveFloat = 1800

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
    cpus: PositiveInt | None = None
    trainer_resources: Resources = {}
    producer_resources: Resources = {}

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.trainer_resources or self.producer_resources) and not self.address:
            raise ValueError("resources choose among a cluster's nodes, so they need address")
        return self
