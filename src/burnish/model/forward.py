"""A model's token results: on a prefix tree, or by the model's own forward, one sequence at a time."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from burnish.data.groups import Group, Ids, TokenSequence
from burnish.data.tree import Indices, Tree, pack, tree_size
from burnish.model.adapters import swapped
from burnish.model.attention import Attention
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.out_of_memory import MicroBatchTooLarge
from burnish.model.output_layer import OutputLayer
from burnish.model.recurrent.mixer import Mixing, mixing_by
from burnish.model.recurrent.recurrence import Recurrence
from burnish.model.rotary import Rotary, forget_lengths, rotated_by_tags
from burnish.model.routing import balancing_weight
from burnish.model.token_rows import WrappedLinear
from burnish.objectives.terms import Outputs, TokenResults
from burnish.objectives.transfer import sent

Backend = Callable[[Tree, torch.device], Attention]
T = TypeVar("T")


@dataclass(frozen=True)
class MicroBatch:
    """Sequences that run together, and what becomes of its results."""

    sequences: Sequence[TokenSequence]
    finish: Callable[[list[TokenResults]], Tensor | None]  # returns the loss, if there is one


@dataclass(eq=False)
class Model:
    network: Any  # a stock Transformers model
    info: ModelInfo
    hardware: Hardware
    backend: Backend | None = None  # None takes the eager fallback
    adapter: Any = None  # PEFT's wrapper of `network`, if an adapter is trained
    starting_adapter: dict[torch.nn.Parameter, Tensor] = field(default_factory=dict)
    base_changes: dict[str, Tensor] = field(default_factory=dict)  # frozen weights that are saved with the adapter
    stand_ins: dict[torch.nn.Parameter, Tensor] = field(default_factory=dict)  # values to run with instead
    value_head: torch.nn.Module | None = None  # outside the network, so that the saved policy stays a plain one
    rests_on_host: bool = False  # a frozen model that visits the device only to run
    has_dropout: bool = False
    recurrence: Recurrence | None = None  # the recurrent and convolutional layers of a model on the tree
    longest: int | None = None  # the most tokens that a sequence has, if fewer than the model takes

    @property
    def has_all_layers(self) -> bool:
        return True

    @property
    def output_layer(self) -> OutputLayer:
        layer = OutputLayer.of(self.network, self.hardware.dtype)
        wrapped: Any = WrappedLinear(layer.linear)
        return replace(layer, linear=wrapped) if hasattr(layer.linear, "original_module") else layer

    @property
    def has_balancing_loss(self) -> bool:
        return bool(balancing_weight(self.network, self.info))

    @property
    def rotary(self) -> Rotary | None:
        """If the rotary frequencies depend on a sequence's length. `hidden_states` then takes ids with its tags."""
        return Rotary.of(self.info.text_config, self.longest or self.info.max_length)

    def trainable(self) -> dict[str, torch.nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    def tensor(self, values: Any) -> Tensor:
        return sent(values, self.hardware.device)

    def mixing_over(self, tree: Tree) -> Mixing | None:
        return self.recurrence.over(tree) if self.recurrence else None

    def hidden_states(
        self,
        ids: Tensor,
        positions: Tensor,
        attention: Attention,
        read: Tensor | None = None,
        mixing: Mixing | None = None,
    ) -> Tensor:
        """One row of tokens through the backbone. `attention` decides who sees whom, and `mixing` in recurrent layers.

        With `read`, only the states at these distinct indices have a meaning.
        """
        assert mixing or not self.recurrence
        inputs = {"position_ids": positions[None], "burnish_attention": attention, "burnish_positions": positions}
        inputs |= {} if read is None else {"burnish_read": read}
        rotated = rotated_by_tags(self.network, ids) if self.rotary else nullcontext(ids)
        with self.hardware.autocast(), mixing_by(mixing), rotated as plain_ids:
            output = self.network.base_model(input_ids=plain_ids[None], **inputs, use_cache=False, return_dict=True)
        return output.last_hidden_state.squeeze(0)

    @contextmanager
    def adapter_dropout(self, on: bool) -> Iterator[None]:
        """The only dropout there is, and only in the training pass."""
        modules = self.network.named_modules() if on and self.adapter else ()
        layers = [module.train() for name, module in modules if name.endswith(".lora_dropout")]
        self.has_dropout = bool(layers)
        try:
            yield
        finally:
            self.has_dropout = False
            for layer in layers:
                layer.eval()

    @contextmanager
    def dropout_of(self, micro_batch: MicroBatch, stage: int = 0) -> Iterator[None]:
        """Within a step, a micro-batch that runs twice drops the same units."""
        with self.hardware.replayed_randomness() if self.has_dropout else nullcontext():
            if self.has_dropout:
                content = b"".join(sequence.ids.tobytes() for sequence in micro_batch.sequences)
                torch.manual_seed(zlib.crc32(content, (torch.initial_seed() + stage) % 2**32))
            yield

    def backbone_mode(self, outputs: Outputs) -> AbstractContextManager[Any]:
        return torch.no_grad() if outputs.head_only else nullcontext()

    def inputs_of(self, sequences: Sequence[TokenSequence], outputs: Outputs) -> list[Ids]:
        """One for each branch. Branches are whole, so that their joined paths line up with the sequence's ids."""
        rotary, inputs = self.rotary, list[Any]()
        for sequence in sequences:
            is_whole = outputs.scores or outputs.every_token or sequence.branch_starts
            for branch in sequence.branches:
                ids = branch.ids if is_whole else branch.context
                inputs.append(ids.astype(np.int64) + rotary.tag(len(branch.ids)) if rotary else ids)
        return inputs

    def tree_of(self, sequences: Sequence[TokenSequence], outputs: Outputs) -> Tree:
        """With one path for each sequence, which goes through its branches in turn."""
        tree = Tree.build(self.inputs_of(sequences, outputs))
        paths = iter(tree.paths)
        return replace(tree, paths=[np.concatenate([*islice(paths, 1 + len(s.branch_starts))]) for s in sequences])

    def run(self, sequences: Sequence[TokenSequence], outputs: Outputs) -> list[TokenResults]:
        if self.backend is None:
            return [self._run_eager(sequence, outputs) for sequence in sequences]
        tree = self.tree_of(sequences, outputs)
        attention = self.backend(tree, self.hardware.device)
        ids, positions, read = map(self.tensor, (tree.ids, tree.positions, tokens_read(tree, sequences, outputs)))
        with self.backbone_mode(outputs):
            forward = partial(self.hidden_states, ids, positions, attention, read, self.mixing_over(tree))
            hidden = outputs.routing.watch(forward, sequences, tree) if outputs.routing else forward()
        return self.read(hidden, tree, sequences, outputs)

    def read(
        self, hidden: Tensor, tree: Tree, sequences: Sequence[TokenSequence], outputs: Outputs
    ) -> list[TokenResults]:
        """From the tree's hidden states, through the heads."""
        logprobs = entropy = scores = [hidden.new_empty(0)] * len(sequences)
        parents, scored = _parents(tree, sequences, outputs), _scored(tree, outputs)
        divergence: list[Tensor] = []
        if outputs.predicts:
            logprobs, entropy, divergence = self._predict(hidden, parents, sequences, outputs)
        if outputs.scores:
            scores = self._spread(self._score(hidden), np.concatenate(scored), list(map(len, scored)))
        results = [TokenResults(*parts) for parts in zip(sequences, logprobs, entropy, scores, strict=True)]
        if outputs.values:
            values = self._spread(self._values(hidden), np.concatenate(parents), list(map(len, parents)))
            results = [replace(result, values=part) for result, part in zip(results, values, strict=True)]
        if outputs.states:
            states = self._spread(hidden.to(self.hardware.dtype), np.concatenate(parents), list(map(len, parents)))
            results = [replace(result, states=part) for result, part in zip(results, states, strict=True)]
        if outputs.teacher:
            results = [replace(result, divergence=part) for result, part in zip(results, divergence, strict=True)]
        return results

    def _predict(
        self, hidden: Tensor, parents: list[Indices], sequences: Sequence[TokenSequence], outputs: Outputs
    ) -> list[list[Tensor]]:
        """A target is predicted at its parent. Sequences that share both share the result."""
        targets = [sequence.ids[sequence.trained] for sequence in sequences]
        keys = np.concatenate(parents) << 32 | np.concatenate(targets)
        pairs, firsts, inverse = np.unique(keys, return_index=True, return_inverse=True)
        rows, ids = hidden.index_select(0, self.tensor(pairs >> 32)), self.tensor(pairs & 0xFFFFFFFF)
        layer, entropy = self.output_layer, hidden.new_empty(0)
        divergence = logprobs = entropy
        if teacher := outputs.teacher:
            states = teacher.of(sequences).index_select(0, self.tensor(firsts))
            divergence, logprobs = teacher.divergence(layer, rows, states, ids, outputs.temperature)
        if outputs.logprobs:
            logprobs, entropy = layer.logprobs(rows, ids, outputs.temperature, outputs.entropy)
        found, counts = (logprobs, entropy, divergence), list(map(len, targets))
        return [self._spread(values, inverse, counts) if len(values) else [values] * len(counts) for values in found]

    def _spread(self, values: Tensor, places: np.ndarray, counts: list[int]) -> list[Tensor]:
        return list(values.index_select(0, self.tensor(places)).split(counts))

    def _score(self, hidden: Tensor) -> Tensor:
        return self.network.score(hidden.float())[:, 0]

    def _values(self, hidden: Tensor) -> Tensor:
        return (self.value_head or self.network.score)(hidden.float())

    def _run_eager(self, sequence: TokenSequence, outputs: Outputs) -> TokenResults:
        branches, teacher = sequence.branches, outputs.teacher
        states = teacher.of([sequence]).split([b.num_trained for b in branches]) if teacher else [None] * len(branches)
        parts = [self._run_branch(b, sequence, outputs, part).named() for b, part in zip(branches, states, strict=True)]
        return TokenResults(sequence, **{name: torch.cat([part[name] for part in parts]) for name in parts[0]})

    def _run_branch(
        self, branch: TokenSequence, sequence: TokenSequence, outputs: Outputs, teacher_states: Tensor | None
    ) -> TokenResults:
        def run(module: Any, name: str, *, watched: bool) -> Tensor:
            def forward() -> Tensor:
                return getattr(module(input_ids=ids[None], use_cache=False, return_dict=True), name)[0]

            if self.rotary:
                forget_lengths(self.network, ids.device)
            with self.hardware.autocast():
                routing = outputs.routing if watched else None
                return routing.watch(forward, [sequence], Tree.build([branch.ids])) if routing else forward()

        ids, parents = self.tensor(branch.ids), self.tensor(np.flatnonzero(branch.trained) - 1)
        results = TokenResults(branch, *[torch.empty(0, device=self.hardware.device)] * 3)
        if outputs.scores or outputs.values or outputs.states or not outputs.predicts:
            with self.backbone_mode(outputs):
                hidden = run(self.network.base_model, "last_hidden_state", watched=not outputs.predicts)
            results.scores = self._score(hidden[outputs.scored]) if outputs.scores else results.scores
            results.values = self._values(hidden[parents]) if outputs.values else None
            results.states = hidden[parents].to(self.hardware.dtype) if outputs.states else None
        if outputs.predicts:
            logits = run(self.network, "logits", watched=True)[parents]
            logprobs = (logits.float() / outputs.temperature).log_softmax(-1)
            results.logprobs = logprobs.gather(1, self.tensor(branch.ids[branch.trained])[:, None])[:, 0]
            if outputs.teacher:
                results.divergence = outputs.teacher.plain_divergence(logits, teacher_states, outputs.temperature)
            if outputs.entropy:
                results.entropy = -(logprobs.exp() * logprobs).sum(-1)
        return results

    def cost(self, sequences: Sequence[TokenSequence], outputs: Outputs) -> int:
        """How many tokens `run` computes."""
        return tree_size(self.inputs_of(sequences, outputs)) if self.backend else sum(len(s.ids) for s in sequences)

    def split(self, units: Sequence[Sequence[TokenSequence]], budget: int, outputs: Outputs) -> list[list[int]]:
        """Indices of units, as micro-batches of at most `budget` tokens. A larger unit is alone."""
        if self.backend is None:
            return [[index] for index in range(len(units))]
        return pack([self.inputs_of(unit, outputs) for unit in units], budget)

    def execute(self, micro_batches: Sequence[MicroBatch], outputs: Outputs) -> None:
        """Runs each micro-batch, and accumulates its loss's gradient unless gradients are off."""
        for micro_batch in micro_batches:
            try:
                self._execute_one(micro_batch, outputs)
            except torch.OutOfMemoryError as error:
                sequences = micro_batch.sequences
                raise MicroBatchTooLarge(self.cost(sequences, outputs), len(sequences)) from error

    def _execute_one(self, micro_batch: MicroBatch, outputs: Outputs) -> None:
        """The graph dies here. Its nodes lie all over the heap, and would split the room for the next."""
        with self.dropout_of(micro_batch):
            results = self.run(micro_batch.sequences, outputs)
        if (loss := micro_batch.finish(results)) is not None and loss.requires_grad:
            loss.backward()

    @torch.no_grad()
    def results_of(
        self, parts: Sequence[Sequence[TokenSequence]], outputs: Outputs
    ) -> dict[TokenSequence, TokenResults]:
        """Of these micro-batches, without gradients."""
        results: list[TokenResults] = []
        self.execute([MicroBatch(part, results.extend) for part in parts], outputs)
        return {result.sequence: result for result in results}

    def standing_in(self) -> AbstractContextManager[None]:
        return swapped(self.stand_ins)

    def on_device(self) -> AbstractContextManager[None]:
        resting = self.network.parameters() if self.rests_on_host else ()
        is_cuda, copies = self.hardware.device.type == "cuda", {}
        for weight in resting:
            if is_cuda and weight.is_cpu and not weight.is_pinned():  # so that no copy waits for the device
                weight.data = weight.data.pin_memory()
            copies[weight] = weight.data.to(self.hardware.device, non_blocking=is_cuda)
        return swapped(copies)

    def gathered(self, compute: Callable[[], T]) -> T:
        """Calls `compute` with the weights at hand, for many small forward passes."""
        with self.on_device():
            return compute()

    def project(self, states: Tensor) -> Tensor:
        """Through the output layer's weights, for the whole vocabulary."""
        return self.output_layer.linear(states)

    def infer(self, sequences: Sequence[TokenSequence], outputs: Outputs, budget: int) -> list[TokenResults]:
        """`run` in micro-batches and without gradients, in the order given."""
        return self.infer_groups([[sequence] for sequence in sequences], outputs, budget)

    @torch.no_grad()
    def infer_groups(self, groups: Sequence[Group], outputs: Outputs, budget: int) -> list[TokenResults]:
        """Keeps each group that fits in one micro-batch, so that its prompt is computed once."""
        units: list[Group] = []
        for group in groups:
            units += [group] if self.cost(group, outputs) <= budget else [[sequence] for sequence in group]
        packed = self.split(units, budget, outputs)
        parts = [[sequence for index in indices for sequence in units[index]] for indices in packed]
        with self.standing_in(), self.on_device():
            results = self.results_of(parts, outputs)
        return [results[sequence] for group in groups for sequence in group]


def tokens_read(tree: Tree, sequences: Sequence[TokenSequence], outputs: Outputs) -> Indices:
    """Those whose final states the heads use."""
    return np.unique(np.concatenate([tree.ends[:0], *_parents(tree, sequences, outputs), *_scored(tree, outputs)]))


def _parents(tree: Tree, sequences: Sequence[TokenSequence], outputs: Outputs) -> list[Indices]:
    """Where in the tree each trained token is predicted and valued."""
    pairs = zip(tree.paths, sequences, strict=True) if outputs.predicts or outputs.values or outputs.states else ()
    return [path[np.flatnonzero(sequence.trained) - 1] for path, sequence in pairs]


def _scored(tree: Tree, outputs: Outputs) -> list[Indices]:
    return [path[outputs.scored] for path in tree.paths] if outputs.scores else []


def outputs_of(results: Sequence[TokenResults]) -> list[Tensor]:
    return [v for result in results for v in vars(result).values() if isinstance(v, Tensor) and v.numel()]
