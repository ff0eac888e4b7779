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
from burnish.model.forward import MicroBatch, Model, outputs_of, tokens_read
from burnish.model.out_of_memory import MicroBatchTooLarge
from burnish.model.output_layer import OutputLayer
from burnish.model.recurrent.mixer import Mixing
from burnish.model.token_rows import unwrapped
from burnish.objectives.terms import Outputs, TokenResults
from burnish.objectives.transfer import moved
from burnish.parallel.gradients import Gradients
from burnish.parallel.mesh import Mesh
from burnish.parallel.pipeline import Stage, train_in_turns
from burnish.parallel.placements import Placement, local

T = TypeVar("T")

_FILLER = MicroBatch([TokenSequence.from_parts([0], [0])], lambda _: None)  # keeps a rank in step; its loss is zero


@dataclass(eq=False)
class MeshModel(Model):
    mesh: Mesh = field(default_factory=Mesh)
    places: dict[str, Placement] = field(default_factory=dict)  # by parameter name; empty if every rank has it all
    stage: Stage | None = None
    sharding: Any = None
    gradients: Gradients | None = None  # of the network's weights, once they have an optimizer
    token_multiple: int = 1  # sequence parallelism splits rows evenly

    @property
    def has_all_layers(self) -> bool:
        return self.mesh.tensor.size == self.mesh.pipeline.size == 1

    @property
    def output_layer(self) -> OutputLayer:
        axis, layer = self.mesh.tensor, super().output_layer
        if axis.size == 1 or not isinstance(layer.linear, torch.nn.Linear):  # one that PEFT has wrapped stays whole
            return layer
        return replace(layer, ranks=axis, first_token=axis.span(self.info.vocabulary).start)

    def split(self, units: Sequence[Sequence[TokenSequence]], budget: int, outputs: Outputs) -> list[list[int]]:
        if self.backend is None:
            return super().split(units, budget, outputs)
        shares = self.mesh.data.size * self.mesh.pipeline.size
        return pack_evenly([self.inputs_of(unit, outputs) for unit in units], budget, shares)

    def execute(self, micro_batches: Sequence[MicroBatch], outputs: Outputs) -> None:
        share, mesh = self._own_share(micro_batches, outputs), self.mesh
        if self.has_all_layers and not self.sharding:
            return self._execute_apart(share, outputs)
        if self.backend is None:
            return self._execute_eagerly(share, outputs)
        if self.stage and torch.is_grad_enabled() and share:
            share += [_FILLER] * (mesh.pipeline.size - len(share))
            lengths = [self._length(micro_batch, outputs) for micro_batch in share]
            like = self._state_like()
            train_in_turns(mesh.pipeline, lengths, like, lambda i, states: self._forward(share[i], outputs, states))
        else:
            with self._summing_gradients() as before_last:
                for index, micro_batch in enumerate(share, 1):
                    forward = partial(self._forward, micro_batch, outputs)
                    output = self._relay(forward, self._length(micro_batch, outputs))
                    if index == len(share):
                        before_last()
                    if output.requires_grad:
                        output.backward()
        if self.sharding:
            self.sharding.release()

    def _execute_apart(self, share: list[MicroBatch], outputs: Outputs) -> None:
        """No rank waits for another's layers, so one that runs out of memory can still meet the rest and tell them."""
        failure = None
        with self._summing_gradients() as before_last:
            try:
                super().execute(share[:-1], outputs)
                before_last()
                super().execute(share[-1:], outputs)
            except MicroBatchTooLarge as error:
                failure = error.sequences > 1, error.tokens, error.sequences
        if failures := [found for found in self.mesh.data.gather(failure) if found]:
            raise MicroBatchTooLarge(*min(failures)[1:])

    @contextmanager
    def _summing_gradients(self) -> Iterator[Callable[[], None]]:
        """Yields what to call before the last backward pass, during which the sums then begin."""
        gradients = self.gradients if torch.is_grad_enabled() and not self.stage else None
        yield gradients.sum_as_they_finish if gradients else lambda: None
        if gradients:
            gradients.sum()

    def _execute_eagerly(self, share: list[MicroBatch], outputs: Outputs) -> None:
        """Each branch of each sequence is a pass that gathers the layers, so the ranks fill up to the same number."""
        passes = [sum(len(sequence.branches) for sequence in micro_batch.sequences) for micro_batch in share]
        most = [max(counts) for counts in zip(*self.mesh.data.gather(passes), strict=True)]

        def compute(micro_batch: MicroBatch, fillers: int) -> Tensor:
            with self.dropout_of(micro_batch):
                results = self.run([*micro_batch.sequences, *[*_FILLER.sequences] * fillers], outputs)
            return self._loss(micro_batch, results)

        for micro_batch, own, agreed in zip(share, passes, most, strict=True):
            if (loss := self.sharding.root(partial(compute, micro_batch, agreed - own))).requires_grad:
                loss.backward()
        self.sharding.release()

    def _loss(self, micro_batch: MicroBatch, results: list[TokenResults]) -> Tensor:
        # Zero, but it gives the same weights a gradient on every rank, whatever the objective uses.
        zero = torch.zeros((), device=self.hardware.device)
        touched = sum((output.flatten()[:0].sum() for output in outputs_of(results)), zero)
        loss = micro_batch.finish(results[: len(micro_batch.sequences)])
        return touched if loss is None else touched + loss

    def _own_share(self, micro_batches: Sequence[MicroBatch], outputs: Outputs) -> list[MicroBatch]:
        """The largest first, each to the data rank with the fewest tokens so far."""
        shares: list[list[MicroBatch]] = [[] for _ in range(self.mesh.data.size)]
        loads = [0] * len(shares)
        costs = [(self.cost(micro_batch.sequences, outputs), i) for i, micro_batch in enumerate(micro_batches)]
        for cost, index in sorted(costs, reverse=True):
            lightest = loads.index(min(loads))
            shares[lightest].append(micro_batches[index])
            loads[lightest] += cost
        share = shares[self.mesh.data.rank]
        return share + [_FILLER] * (max(map(len, shares)) - len(share)) if self.sharding else share

    def _length(self, micro_batch: MicroBatch, outputs: Outputs) -> int:
        return -(-self.cost(micro_batch.sequences, outputs) // self.token_multiple) * self.token_multiple

    def _forward(self, micro_batch: MicroBatch, outputs: Outputs, incoming: Tensor | None) -> Tensor:
        """This stage's hidden states, or on the last stage the loss."""

        def compute() -> Tensor:
            assert self.backend
            tree = self.tree_of(micro_batch.sequences, outputs).padded(self._length(micro_batch, outputs))
            inputs = self.tensor(tree.ids), self.tensor(tree.positions), self.backend(tree, self.hardware.device)
            with self.backbone_mode(outputs), self.dropout_of(micro_batch, self.mesh.pipeline.rank):
                read = self.tensor(tokens_read(tree, micro_batch.sequences, outputs))
                forward = partial(self._own_layers, *inputs, read, self.mixing_over(tree), incoming)
                hidden = outputs.routing.watch(forward, micro_batch.sequences, tree) if outputs.routing else forward()
            if not self.mesh.is_last_stage:
                return hidden
            return self._loss(micro_batch, self.read(hidden, tree, micro_batch.sequences, outputs))

        return self.sharding.root(compute) if self.sharding else compute()

    def _own_layers(
        self,
        ids: Tensor,
        positions: Tensor,
        attention: Attention,
        read: Tensor | None,
        mixing: Mixing | None,
        incoming: Tensor | None,
    ) -> Tensor:
        forward = partial(super().hidden_states, ids, positions, attention, read, mixing)
        return self.stage.run(forward, incoming) if self.stage else forward()

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor,
        attention: Attention,
        read: Tensor | None = None,
        mixing: Mixing | None = None,
    ) -> Tensor:
        """They are final only on the last stage."""
        return self._relay(partial(self._own_layers, ids, positions, attention, read, mixing), len(ids))

    def _state_like(self) -> Tensor:
        dtype = unwrapped(self.network.get_input_embeddings()).weight.dtype
        return torch.empty(self.info.text_config.hidden_size, dtype=dtype, device=self.hardware.device)

    def _relay(self, forward: Callable[[Tensor | None], Tensor], length: int) -> Tensor:
        axis, incoming = self.mesh.pipeline, None
        if axis.rank:
            incoming = self._state_like().repeat(length, 1)
            dist.recv(incoming, group=axis.group, group_src=axis.rank - 1)
        output = forward(incoming)
        if not self.mesh.is_last_stage:
            dist.send(output.to(self._state_like().dtype).contiguous(), group=axis.group, group_dst=axis.rank + 1)
        return output

    def results_of(
        self, parts: Sequence[Sequence[TokenSequence]], outputs: Outputs
    ) -> dict[TokenSequence, TokenResults]:
        sequences, found = [sequence for part in parts for sequence in part], super().results_of(parts, outputs)
        indices = [index for index, sequence in enumerate(sequences) if sequence in found and not self.mesh.tensor.rank]
        on_host = moved([found[sequences[index]].named() for index in indices], torch.device("cpu"))
        # Compact copies, because a view is pickled with all of its storage.
        pairs = zip(indices, on_host, strict=True)
        mine = [(index, TokenResults(sequences[index], **tensors).tensors("cpu")) for index, tensors in pairs]
        shared = {sequences[index]: tensors for items in self.mesh.world.gather(mine) for index, tensors in items}
        arrived = moved(list(shared.values()), self.hardware.device)
        return {sequence: TokenResults(sequence, **tensors) for sequence, tensors in zip(shared, arrived, strict=True)}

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
        return self.mesh.tensor.join(logits, 1, self.info.vocabulary) if self.output_layer.ranks else logits


def mesh_of(model: Model) -> Mesh:
    return model.mesh if isinstance(model, MeshModel) else Mesh()


def shards_eagerly(model: Model) -> bool:
    """Then a group runs in pieces: FSDP would hold every layer's whole gradient until its last sequence was done."""
    return isinstance(model, MeshModel) and model.backend is None and bool(model.sharding)


def placement_of(model: Model, name: str, weight: Tensor) -> Placement:
    return (model.places if isinstance(model, MeshModel) else {}).get(name, Placement(weight.shape))
