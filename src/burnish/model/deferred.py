"""Weights that are read or drawn a layer at a time, so that a process never holds the whole model.

Until then a weight has its shape and no memory. Whoever takes a layer quantises it or cuts out a rank's part, and
then asks for the next.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
import transformers
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from transformers.modeling_utils import load_state_dict

from burnish.model.info import quiet

Step = Callable[[], Any]

_BLOCK = re.compile(r".*?\.\d+\.")  # the start of a stored name, up to its layer's number
_DRAWS = (torch.ops.aten.normal_.default, torch.ops.aten.uniform_.default)


@dataclass
class Deferred:
    _loaders: dict[Tensor, Step] = field(default_factory=dict)
    _changes: dict[Tensor, list[Step]] = field(default_factory=lambda: defaultdict(list))

    def then(self, weight: Tensor, change: Step) -> None:
        """Changes a weight as soon as it has its values."""
        if weight in self._loaders:
            self._changes[weight].append(change)
        else:
            change()

    def forget(self, weight: Tensor) -> None:
        """This process does without it."""
        self._loaders.pop(weight, None)
        self._changes.pop(weight, None)

    @torch.no_grad()
    def fill(self, module: nn.Module) -> None:
        for weight in list(module.parameters()):
            if load := self._loaders.get(weight):
                load()
                self._loaders.pop(weight, None)
        for weight in list(module.parameters()):
            for change in self._changes.pop(weight, ()):
                change()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Around `from_pretrained`, which then checks all tensors, and leaves the layers' matrices in their files."""
        load = transformers.PreTrainedModel._load_pretrained_model
        with patch.object(transformers.PreTrainedModel, "_load_pretrained_model", partial(self._read_lazily, load)):
            yield

    def _read_lazily(self, load: Any, network: Any, _: Any, files: list[str], settings: Any) -> Any:
        blocks: dict[str, dict[str, str]] = defaultdict(dict)  # each tensor's file, by its block and its name
        stored: dict[str, Tensor] = {}
        for file in files:
            for name, tensor in load_state_dict(file).items():
                match, stored[name] = _BLOCK.match(name), tensor
                blocks[match[0] if match and tensor.dim() > 1 else ""][name] = file
        spare, on_meta = copy.deepcopy(network), replace(settings, device_map={"": "meta"})
        names, buffers = set(network.state_dict()), dict(network.named_buffers())

        def read(block: dict[str, str], weights: dict[str, Tensor]) -> None:
            # The files are mapped anew, so that the pages that were read are let go with the tensors.
            opened = {file: load_state_dict(file) for file in set(block.values())}
            with quiet():
                load(spare, {name: opened[file][name] for name, file in block.items()}, None, settings)
            for name, weight in weights.items():
                if self._loaders.pop(weight, None):
                    weight.data = spare.get_parameter_or_buffer(name).data
            spare.to("meta")

        report, offloaded = load(network, {name: stored[name] for name in blocks.pop("", ())}, None, settings)
        for block in blocks.values():
            found, _ = load(spare, {name: stored[name] for name in block}, None, on_meta)
            weights = {
                name: _placeholder(network, name, spare.get_parameter_or_buffer(name))
                for name in names - found.missing_keys - {name for name, *_ in found.mismatched_keys}
            }
            report.missing_keys &= found.missing_keys
            report.unexpected_keys |= found.unexpected_keys
            report.mismatched_keys |= found.mismatched_keys
            report.conversion_errors |= found.conversion_errors
            self._loaders |= dict.fromkeys(weights.values(), partial(read, block, weights))
            if buffers.keys() & weights.keys():
                read(block, weights)
        network._weight_conversions = getattr(spare, "_weight_conversions", network._weight_conversions)  # for saving
        return report, offloaded

    def drawing(self, build: Callable[[], Any]) -> Any:
        """Builds a network with random weights. They are the very ones that `build` alone would draw."""
        with _Draws() as draws:
            network = build()
        for weight in network.parameters():
            if history := draws.histories.get(weight.untyped_storage()._cdata):
                self._loaders[weight] = history.replay
        for buffer in network.buffers():
            if history := draws.histories.get(buffer.untyped_storage()._cdata):
                history.replay()
        return network


def _placeholder(network: Any, name: str, like: Tensor) -> Tensor:
    owner, _, leaf = name.rpartition(".")
    value: Any = torch.zeros((), dtype=like.dtype).expand(like.shape)
    value = nn.Parameter(value, like.requires_grad) if isinstance(like, nn.Parameter) else value
    value._is_hf_initialized = True
    setattr(network.get_submodule(owner), leaf, value)
    return value


@dataclass
class _History:
    """What was written to a matrix since it was last drawn, each with the state of the generator."""

    matrix: Tensor
    writes: list[tuple[Tensor, Step]]

    def allocate(self) -> None:
        self.matrix.untyped_storage().resize_(self.matrix.nbytes)

    def replay(self) -> None:
        self.allocate()
        with torch.no_grad(), torch.random.fork_rng([]), _disable_current_modes():
            for state, write in self.writes:
                torch.set_rng_state(state)
                write()


class _Draws(TorchDispatchMode):
    """Frees each weight matrix as soon as it is drawn, and notes how to draw it again."""

    def __init__(self) -> None:
        super().__init__()
        self.histories: dict[int, _History] = {}  # by storage

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(operator, *args, **(kwargs or {}))
        tensors = [leaf for leaf in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        places = [tensor.untyped_storage()._cdata for tensor in tensors]
        if operator in _DRAWS and _is_whole_matrix(args[0]):
            self.histories[places[0]] = _History(args[0], [])
        touched = [self.histories[place] for place in set(places) if place in self.histories]
        for history in touched:
            history.allocate()
            if not operator.is_view:  # which needs no values
                history.replay()
        if len(touched) > 1:  # one could no longer be drawn again without the other, so they stay
            self.histories = {place: history for place, history in self.histories.items() if place not in places}
            return call()
        if touched and operator._schema.is_mutable and places[0] in self.histories:
            self.histories[places[0]].writes.append((torch.get_rng_state(), call))
        result = call()
        for history in touched:
            history.matrix.untyped_storage().resize_(0)
        return result


def _is_whole_matrix(tensor: Tensor) -> bool:
    owns_its_memory = tensor.is_contiguous() and tensor.untyped_storage().nbytes() in (0, tensor.nbytes)
    return isinstance(tensor, nn.Parameter) and tensor.dim() > 1 and tensor.is_cpu and owns_its_memory
