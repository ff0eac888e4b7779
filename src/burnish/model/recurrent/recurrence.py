"""A model's mixers, and their states in the sampler."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.data.tree import Tree
from burnish.model.recurrent import general
from burnish.model.recurrent.mixer import Call, Mixer, MixerKind, Mixing, States, hooked_forward
from burnish.model.recurrent.passing import StepOperations, TreeOperations, run_with
from burnish.model.recurrent.segments import Segments
from burnish.objectives.transfer import sent

Kinds = Mapping[tuple[type, str], MixerKind]  # by a module's class and the last part of its name


def kind_name(name: str, module: nn.Module) -> tuple[type, str]:
    return type(module), name.rpartition(".")[2]


class Recurrence:
    def __init__(self, kinds: Kinds, network: nn.Module, device: torch.device) -> None:
        """Hooks the network's mixers. Outside `mixing_by` they stay as they were."""
        self.kinds, self.device = kinds, device
        named = ((module, kind_name(name, module)) for name, module in network.named_modules())
        self.mixers = [Mixer(module, kinds[name]) for module, name in named if name in kinds]
        for mixer in self.mixers:
            mixer.module.forward = partial(hooked_forward, mixer)

    @property
    def state_bytes(self) -> int:
        """Of one sequence."""
        return sum(blank.nbytes for mixer in self.mixers for blank in mixer.kind.blank.values())

    def states(self, slots: int) -> "StatePool":
        return StatePool(self, slots)

    def over(self, tree: Tree) -> Mixing:
        """Each root starts a text."""
        return partial(mix_tree, segments=Segments(tree.ends, self.device))


def mix_tree(mixer: Mixer, call: Call, segments: Segments) -> Any:
    if mixer.kind.tier == "general":
        return general.unfolded(mixer, call, segments)
    starts = {name: blank.expand(segments.roots, *blank.shape) for name, blank in mixer.kind.blank.items()}
    return run_with(TreeOperations(mixer, segments, starts, []), mixer, call)


class StatePool:
    """The states of sequences, in numbered slots. Whoever uses it decides which slot holds what."""

    def __init__(self, recurrence: Recurrence, slots: int) -> None:
        self._device = recurrence.device
        self.tensors: dict[Mixer, States] = {
            mixer: {name: blank.new_zeros(slots, *blank.shape) for name, blank in mixer.kind.blank.items()}
            for mixer in recurrence.mixers
        }

    def grow(self, slots: int) -> None:
        """To at least this many. The states move to other addresses."""
        for states in self.tensors.values():
            for name, values in states.items():
                if slots > len(values):
                    states[name] = torch.cat([values, values.new_zeros(slots - len(values), *values.shape[1:])])

    def copy(self, sources: Sequence[int], targets: Sequence[int]) -> None:
        source_slots, target_slots = sent([list(sources), list(targets)], self._device)
        for states in self.tensors.values():
            for values in states.values():
                values.index_copy_(0, target_slots, values.index_select(0, source_slots))

    def prefill(self, tree: Tree, starts: Sequence[int | None], keep: Mapping[int, int]) -> Mixing:
        """Each root of `tree` continues the state in a slot of `starts`, or with None starts a text.

        `keep` maps tokens to the slots that get the state after them. Such a slot may also be one of `starts`.
        """
        segments, kept = Segments(tree.ends, self._device, keep), list(keep)
        assert len(starts) == segments.roots
        continued = {root: slot for root, slot in enumerate(starts) if slot is not None}
        blank = set(range(len(starts))) - set(continued)
        roots, sources = sent([list(continued), list(continued.values())], self._device)
        targets = sent(list(keep.values()), self._device)

        def mixing(mixer: Mixer, call: Call) -> Any:
            pool = self.tensors[mixer]
            before = {
                name: values.new_zeros(len(starts), *values.shape[1:]).index_copy_(0, roots, values[sources])
                for name, values in pool.items()
            }
            if mixer.kind.tier == "general":
                output, finals = general.from_states(mixer, call, segments, before, blank, kept)
            else:
                operations = TreeOperations(mixer, segments, before, kept)
                output, finals = run_with(operations, mixer, call), operations.finals
            for name, values in finals.items():
                pool[name].index_copy_(0, targets, values.to(pool[name].dtype))
            return output

        return mixing

    def step(self, slots: Tensor) -> Mixing:
        """The row's tokens each advance the state in their slot. It waits for nothing, so a CUDA graph can hold it."""

        def mixing(mixer: Mixer, call: Call) -> Any:
            if mixer.kind.tier == "kernels":
                return run_with(StepOperations(self.tensors[mixer], slots), mixer, call)
            return general.stepped(mixer, call, self.tensors[mixer], slots)

        return mixing
