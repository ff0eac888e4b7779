"""The ranks of a run, and what they do together. In one process every operation here does nothing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.config.layout import Parallel
from burnish.errors import BurnishError
from burnish.observe.terminal import muted

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Axis:
    """The ranks that differ from this one in one coordinate."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def span(self, length: int) -> slice:
        """This rank's part of a dimension, as PyTorch shards it: the last parts may be short or empty."""
        step = -(-length // self.size)
        return slice(min(length, self.rank * step), min(length, (self.rank + 1) * step))

    def cut(self, whole: Tensor, dim: int) -> Tensor:
        return whole[(*[slice(None)] * dim, self.span(whole.shape[dim]))]

    def join(self, part: Tensor, dim: int, length: int) -> Tensor:
        """Undoes `cut`."""
        if self.size == 1:
            return part
        part = part.movedim(dim, 0)
        padded = part.new_zeros(-(-length // self.size), *part.shape[1:])
        padded[: len(part)] = part
        return self.stack(padded).flatten(0, 1)[:length].movedim(0, dim)

    def stack(self, tensor: Tensor) -> Tensor:
        stacked = tensor.new_empty(self.size, *tensor.shape)
        dist.all_gather(list(stacked), tensor.contiguous(), self.group)
        return stacked

    def sum(self, tensor: Tensor) -> Tensor:
        """In place."""
        if self.size > 1 and tensor.numel():
            dist.all_reduce(tensor, group=self.group)
        return tensor

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The first rank's. For large values, since `gather` makes room for one from every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group, group_src=0)
        return values[0]

    def wait(self) -> None:
        self.gather(None)

    def each(self, function: Callable[[], T]) -> list[T]:
        """Every rank's result. An expected failure on one is raised on all, so that they save and stop together."""
        if self.size == 1:
            return [function()]
        try:
            outcome: tuple[Any, Exception | None] = function(), None
        except (BurnishError, OSError) as error:
            outcome = None, error
        outcomes = self.gather(outcome)
        for _, failure in outcomes:
            if failure:
                raise failure
        return [value for value, _ in outcomes]

    def once(self, function: Callable[[], T], rank: int = 0) -> T:
        """Runs on one rank, and all get the result."""
        results: list[Any] = self.each(lambda: function() if self.rank == rank % self.size else None)
        return results[rank]

    def spread(self, items: Sequence[T], function: Callable[[Sequence[T]], list[U]]) -> list[U]:
        """Each rank takes a run of the items, perhaps an empty one, and all get the results in order."""
        start, stop = (len(items) * rank // self.size for rank in (self.rank, self.rank + 1))
        return [result for results in self.each(lambda: function(items[start:stop])) for result in results]


@dataclass(frozen=True)
class Mesh:
    """Tensor ranks are neighbours, since they talk most. Ranks that differ only in `data` see different rows."""

    world: Axis = Axis()
    pipeline: Axis = Axis()
    data: Axis = Axis()
    tensor: Axis = Axis()
    ends: Axis = Axis()  # the first and the last stage, which both hold a tied embedding
    patient: Axis = Axis()  # the world, for waiting while one rank copies a checkpoint or waits for rollout workers

    @property
    def running(self) -> bool:
        return self.world.group is not None

    @property
    def leads(self) -> bool:
        return self.world.rank == 0

    @property
    def is_last_stage(self) -> bool:
        return self.pipeline.rank == self.pipeline.size - 1

    def device_mesh(self, device_type: str, *names: str) -> Any:
        """For FSDP and DTensor: this rank's slice along `tensor`, `data`, or both in that order."""
        from torch.distributed.device_mesh import DeviceMesh

        if len(names) == 1:
            return DeviceMesh.from_group(getattr(self, names[0]).group, device_type, mesh_dim_names=names)
        stage = _grid(self.pipeline.size, self.data.size, self.tensor.size)[self.pipeline.rank]
        return DeviceMesh.from_group([self.tensor.group, self.data.group], device_type, stage.T, mesh_dim_names=names)


_meshes = [Mesh()]


def current_mesh() -> Mesh:
    """Global, as PyTorch's own process group is."""
    return _meshes[-1]


@contextmanager
def process_group(device_type: str, local_rank: int, timeout: float, **rendezvous: Any) -> Iterator[None]:
    if device_type == "cuda":
        torch.cuda.set_device(local_rank)
    backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
    dist.init_process_group(backend, timeout=timedelta(seconds=timeout), **rendezvous)
    with muted(dist.get_rank() > 0):
        yield
    dist.destroy_process_group()  # not after a failure, when it could wait for ranks that are gone


@contextmanager
def arranged(settings: Parallel) -> Iterator[Mesh]:
    """Lays the process group's ranks out."""
    grid, timeout = _grid(settings.pipeline, settings.data, settings.tensor), timedelta(seconds=settings.timeout)

    # A caller's own group may be for CUDA alone.
    backend = None if "gloo" in dist.get_backend() else "cpu:gloo,cuda:nccl"

    def axis(ranks: Tensor, timeout: timedelta = timeout) -> Axis:
        group, _ = dist.new_subgroups_by_enumeration(ranks.reshape(-1, ranks.shape[-1]).tolist(), timeout, backend)
        member = isinstance(group, dist.ProcessGroup)
        return Axis(dist.get_rank(group), ranks.shape[-1], group) if member else Axis()

    axes = [axis(grid.movedim(dim, -1)) for dim in range(3)]
    ends = axis(grid[[0, -1]].movedim(0, -1)) if settings.pipeline > 1 else Axis()
    with using(Mesh(axis(grid.flatten()), axes[0], axes[1], axes[2], ends, axis(grid.flatten(), timedelta(days=1)))):
        yield current_mesh()


@contextmanager
def using(mesh: Mesh) -> Iterator[None]:
    _meshes.append(mesh)
    try:
        yield
    finally:
        _meshes.pop()


def alone() -> AbstractContextManager[None]:
    """For what one rank does by itself."""
    return using(Mesh())


def _grid(*sizes: int) -> Tensor:
    return torch.arange(sizes[0] * sizes[1] * sizes[2]).view(sizes)
