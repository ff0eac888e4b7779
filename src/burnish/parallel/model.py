"""A model across ranks. Every rank makes the same calls with the same sequences, and gets the same results."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from burnish.data.groups import TokenSequence
from burnish.data.tree import pack_evenly
from burnish.model.attention import Attention
from burnish.model.forward import Job, Model, inputs_of, outputs_of, tokens_read
from burnish.model.output_layer import OutputLayer
from burnish.model.token_rows import unwrapped
from burnish.objectives.terms import TokenResults, Wants
from burnish.objectives.transfer import moved
from burnish.parallel.mesh import Mesh
from burnish.parallel.pipeline import Stage, train_in_turns
from burnish.parallel.places import Place, local

T = TypeVar("T")

_FILLER = Job([TokenSequence.from_parts([0], [0])], lambda _: None)  # keeps a rank in step; its loss is zero


@dataclass(eq=False)
class MeshModel(Model):
    mesh: Mesh = field(default_factory=Mesh)
    places: dict[str, Place] = field(default_factory=dict)  # by parameter name; empty if every rank has it all
    stage: Stage | None = None
    sharding: Any = None
    token_multiple: int = 1  # sequence parallelism splits rows evenly

    @property
    def has_all_layers(self) -> bool:
        return self.mesh.tensor.size == self.mesh.pipeline.size == 1

    @property
    def output_layer(self) -> OutputLayer:
        axis, layer = self.mesh.tensor, super().output_layer
        if axis.size == 1 or not isinstance(layer.linear, torch.nn.Linear):  # one that PEFT has wrapped stays whole
            return layer
        return replace(layer, ranks=axis, first_token=axis.span(self.blueprint.vocabulary).start)

    def split(self, units: Sequence[Sequence[TokenSequence]], budget: int, wants: Wants) -> list[list[int]]:
        if self.backend is None:
            return super().split(units, budget, wants)
        shares = self.mesh.data.size * self.mesh.pipeline.size
        return pack_evenly([inputs_of(unit, wants) for unit in units], budget, shares)

    def execute(self, jobs: Sequence[Job], wants: Wants) -> None:
        own, mesh = self._own_share(jobs, wants), self.mesh
        if self.backend is None:
            return super().execute(own, wants)
        if self.stage and torch.is_grad_enabled() and own:
            own += [_FILLER] * (mesh.pipeline.size - len(own))
            lengths = [self._length(job, wants) for job in own]
            train_in_turns(mesh.pipeline, lengths, self._state_like(), lambda i, x: self._forward(own[i], wants, x))
        else:
            for job in own:
                output = self._relay(partial(self._forward, job, wants), self._length(job, wants))
                if output.requires_grad:
                    output.backward()
        if self.sharding:
            self.sharding.release()

    def _own_share(self, jobs: Sequence[Job], wants: Wants) -> list[Job]:
        """The largest first, each to the data rank with the fewest tokens so far."""
        shares: list[list[Job]] = [[] for _ in range(self.mesh.data.size)]
        loads = [0] * len(shares)
        for cost, index in sorted(((self.cost(job.sequences, wants), i) for i, job in enumerate(jobs)), reverse=True):
            lightest = loads.index(min(loads))
            shares[lightest].append(jobs[index])
            loads[lightest] += cost
        own = shares[self.mesh.data.rank]
        return own + [_FILLER] * (max(map(len, shares)) - len(own)) if self.sharding else own

    def _length(self, job: Job, wants: Wants) -> int:
        return -(-self.cost(job.sequences, wants) // self.token_multiple) * self.token_multiple

    def _forward(self, job: Job, wants: Wants, incoming: Tensor | None) -> Tensor:
        """This stage's hidden states, or on the last stage the loss."""

        def compute() -> Tensor:
            assert self.backend
            tree = self.tree_of(job.sequences, wants).padded(self._length(job, wants))
            inputs = self.tensor(tree.ids), self.tensor(tree.positions), self.backend(tree, self.hardware.device)
            with self.backbone_mode(wants), self.dropout_of(job, self.mesh.pipeline.rank):
                hidden = self._own_layers(*inputs, self.tensor(tokens_read(tree, job.sequences, wants)), incoming)
            if not self.mesh.is_last_stage:
                return hidden
            results = self.read(hidden, tree, job.sequences, wants)
            # Zero, but it gives the same weights a gradient on every rank, whatever the objective uses.
            touched = sum((output[:0].sum() for output in outputs_of(results)), hidden.new_zeros(()))
            return touched if (loss := job.finish(results)) is None else touched + loss

        return self.sharding.root(compute) if self.sharding else compute()

    def _own_layers(
        self, ids: Tensor, positions: Tensor, attention: Attention, read: Tensor | None, incoming: Tensor | None
    ) -> Tensor:
        forward = partial(super().hidden_states, ids, positions, attention, read)
        return self.stage.run(forward, incoming) if self.stage else forward()

    def hidden_states(self, ids: Tensor, positions: Tensor, attention: Attention, read: Tensor | None = None) -> Tensor:
        """They are final only on the last stage."""
        return self._relay(partial(self._own_layers, ids, positions, attention, read), len(ids))

    def _state_like(self) -> Tensor:
        dtype = unwrapped(self.network.get_input_embeddings()).weight.dtype
        return torch.empty(self.blueprint.text_config.hidden_size, dtype=dtype, device=self.hardware.device)

    def _relay(self, forward: Callable[[Tensor | None], Tensor], length: int) -> Tensor:
        axis, incoming = self.mesh.pipeline, None
        if axis.rank:
            incoming = self._state_like().repeat(length, 1)
            dist.recv(incoming, group=axis.group, group_src=axis.rank - 1)
        output = forward(incoming)
        if not self.mesh.is_last_stage:
            dist.send(output.to(self._state_like().dtype).contiguous(), group=axis.group, group_dst=axis.rank + 1)
        return output

    def results_of(self, parts: Sequence[Sequence[TokenSequence]], wants: Wants) -> dict[TokenSequence, TokenResults]:
        sequences, found = [sequence for part in parts for sequence in part], super().results_of(parts, wants)
        indices = [index for index, sequence in enumerate(sequences) if sequence in found and not self.mesh.tensor.rank]
        on_host = moved([found[sequences[index]].named() for index in indices], torch.device("cpu"))
        # Compact copies, because a view is pickled with all of its storage.
        mine = [(i, TokenResults(sequences[i], **own).tensors("cpu")) for i, own in zip(indices, on_host, strict=True)]
        shared = {sequences[index]: own for items in self.mesh.world.gather(mine) for index, own in items}
        arrived = moved(list(shared.values()), self.hardware.device)
        return {sequence: TokenResults(sequence, **own) for sequence, own in zip(shared, arrived, strict=True)}

    @contextmanager
    def standing_in(self) -> Iterator[None]:
        """FSDP keeps its own view of each shard, so the values are swapped in place."""
        current = {weight: local(weight).clone() for weight in self.stand_ins}
        try:
            for weight, value in self.stand_ins.items():
                local(weight).copy_(value)
            yield
        finally:
            for weight, value in current.items():
                local(weight).copy_(value)

    def gathered(self, compute: Callable[[], T]) -> T:
        return self.sharding.gathered(compute) if self.sharding else super().gathered(compute)

    def project(self, states: Tensor) -> Tensor:
        logits = super().project(states)
        return self.mesh.tensor.join(logits, 1, self.blueprint.vocabulary) if self.output_layer.ranks else logits


def mesh_of(model: Model) -> Mesh:
    return model.mesh if isinstance(model, MeshModel) else Mesh()


def place_of(model: Model, name: str, weight: Tensor) -> Place:
    return (model.places if isinstance(model, MeshModel) else {}).get(name, Place(weight.shape))
