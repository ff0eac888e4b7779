"""What is known of a mixer, and the hook through which it runs on a tree."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Self

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten, tree_unflatten
from transformers import Cache

StateName = tuple[str, int]  # a field of Transformers' cache layer, and the index within it
States = dict[StateName, Tensor]
Tier = Literal["kernels", "segments", "general"]

CONVOLUTION, RECURRENT = "conv_states", "recurrent_states"


@dataclass(frozen=True)
class Call:
    """A mixer's arguments. The first tensor is [rows, tokens, ...]."""

    arguments: tuple[Any, ...]
    keywords: dict[str, Any]

    def to(self, function: Callable[..., Any]) -> Any:
        return function(*self.arguments, **self.keywords)

    def with_argument(self, where: int | str, value: Any) -> Self:
        if isinstance(where, str):
            return type(self)(self.arguments, self.keywords | {where: value})
        return type(self)((*self.arguments[:where], value, *self.arguments[where + 1 :]), self.keywords)

    def split(self, spread: Callable[[Tensor], Sequence[Tensor]]) -> list[Self]:
        """Several calls, each with its part of every argument that has a value for each token."""
        leaves, structure = tree_flatten((self.arguments, self.keywords))
        tensors = {index: leaf for index, leaf in enumerate(leaves) if isinstance(leaf, Tensor)}
        shape = next(iter(tensors.values())).shape[:2]
        parts = {index: spread(tensor) for index, tensor in tensors.items() if tensor.shape[:2] == shape}
        changes = (dict(zip(parts, some, strict=True)) for some in zip(*parts.values(), strict=True))
        filled = ([change.get(index, leaf) for index, leaf in enumerate(leaves)] for change in changes)
        return [type(self)(*tree_unflatten(values, structure)) for values in filled]


def joined(outputs: Sequence[Any], join: Callable[[Sequence[Tensor]], Tensor]) -> Any:
    """One output from those of several calls. A mixer may return several tensors."""
    flat = [tree_flatten(output) for output in outputs]
    columns = zip(*(leaves for leaves, _ in flat), strict=True)
    return tree_unflatten([join(some) if isinstance(some[0], Tensor) else some[0] for some in columns], flat[0][1])


@dataclass(frozen=True)
class MixerKind:
    """What mixers of one class and name have in common. It holds no module, so a small twin's serves a large model."""

    cache_argument: int | str
    cache_layer: Any  # Transformers' own, as such a mixer left it
    blank: States  # zeros, for one sequence and with no dimension for it
    tier: Tier = "general"
    resumes: bool = True  # whether it can take several tokens at once from a given state


@dataclass(frozen=True, eq=False)
class Mixer:
    module: nn.Module
    kind: MixerKind

    def own_forward(self, *arguments: Any, **keywords: Any) -> Any:
        return type(self.module).forward(self.module, *arguments, **keywords)

    def through_cache(self, call: Call, states: States) -> tuple[Any, States]:
        """Its own forward on rows that start from `states`, which it may overwrite, and the states after them."""
        layer = copy.copy(self.kind.cache_layer)
        for field in (CONVOLUTION, RECURRENT):
            setattr(layer, field, {index: states.get((field, index)) for index in getattr(layer, field)})
        cache = Cache(layers=_EveryLayer([layer]))
        output = call.with_argument(self.kind.cache_argument, cache).to(self.own_forward)
        return output, {(field, index): getattr(layer, field)[index] for field, index in states}


class _EveryLayer(list[Any]):
    """Gives its one item at any index, since only the mixer knows which layer it is in."""

    def __getitem__(self, index: Any) -> Any:
        return super().__getitem__(0)

    def __len__(self) -> int:
        return 2**16


Mixing = Callable[[Mixer, Call], Any]  # how the mixers run in one forward pass: on a tree, or a step of the sampler

# Not a keyword argument, like attention: some models pass none on to their mixers.
_mixing: ContextVar[Mixing | None] = ContextVar("mixing", default=None)


@contextmanager
def mixing_by(mixing: Mixing | None) -> Iterator[None]:
    token = _mixing.set(mixing)
    try:
        yield
    finally:
        _mixing.reset(token)


def hooked_forward(mixer: Mixer, *arguments: Any, **keywords: Any) -> Any:
    mixing, call = _mixing.get(), Call(arguments, keywords)
    return mixing(mixer, call) if mixing else call.to(mixer.own_forward)
