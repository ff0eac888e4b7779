"""Where each weight lives, and the way between a rank's part of it and the whole."""

from dataclasses import dataclass

import torch
from torch import Tensor

from burnish.parallel.mesh import Mesh


@dataclass(frozen=True)
class Placement:
    shape: torch.Size  # of the whole
    tensor_dim: int | None = None  # along which the tensor ranks split it
    partial: bool = False  # whole on every tensor rank, each of which finds a part of its gradient
    stages: tuple[int, ...] | None = None  # None is all of them
    sharded: bool = False  # its rows are also split over the data ranks

    def cut(self, whole: Tensor, mesh: Mesh) -> Tensor:
        part = whole if self.tensor_dim is None else mesh.tensor.cut(whole, self.tensor_dim)
        return mesh.data.cut(part, 0) if self.sharded else part

    def join(self, part: Tensor, mesh: Mesh) -> Tensor:
        """Every rank of the stage must call this."""
        if self.sharded:
            rows = mesh.tensor.span(self.shape[0]) if self.tensor_dim == 0 else slice(0, self.shape[0])
            part = mesh.data.join(part, 0, rows.stop - rows.start)
        return part if self.tensor_dim is None else mesh.tensor.join(part, self.tensor_dim, self.shape[self.tensor_dim])

    def is_first_stage(self, mesh: Mesh) -> bool:
        return mesh.pipeline.rank == (self.stages[0] if self.stages else 0)

    def is_first_copy(self, mesh: Mesh) -> bool:
        """Whether this rank's part is the one that counts, among equal ones."""
        distinct = (self.tensor_dim is not None or mesh.tensor.rank == 0) and (self.sharded or mesh.data.rank == 0)
        return distinct and self.is_first_stage(mesh)


def local(tensor: Tensor) -> Tensor:
    """The values that this rank stores, outside autograd."""
    with torch.no_grad():
        return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach()
