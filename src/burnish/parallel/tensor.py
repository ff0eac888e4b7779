"""Tensor and sequence parallelism: the layers hold plain slices, and DTensor carries activations between them."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from burnish.model.partition import blocks_of
from burnish.parallel.mesh import Axis

_TOKENS = Shard(1)


@dataclass(frozen=True)
class Splitter:
    axis: Axis
    device_mesh: Any
    sequence: bool

    def attach(self, network: Any, layers: list[Any]) -> set[nn.Parameter]:
        """Makes this stage's `layers` work on slices. Returns the weights that see only part of the computation."""
        modules, inside = {module for layer in layers for module in layer.modules()}, set[nn.Parameter]()
        for block in (block for block in blocks_of(network) if block.module in modules):
            block.module.register_forward_pre_hook(partial(_change_input, self._enter), with_kwargs=True)
            block.module.register_forward_hook(partial(_change_output, self._leave))
            # Fused layers go around those hooks, and call these themselves.
            vars(block.module)["exchanges"] = {"enter": self._enter, "leave": self._leave}
            inside.update(block.module.parameters())
            for linear, dim in block.linears.items():
                if dim and linear.bias is not None:
                    getattr(linear, "base_layer", linear).register_forward_hook(self._share_bias)
        if self.sequence:
            layers[0].register_forward_pre_hook(partial(_change_input, self._scatter), with_kwargs=True)
            layers[-1].register_forward_hook(partial(_change_output, self._gather))
            inside.update(weight for layer in layers for weight in layer.parameters())
        return inside

    def split_embedding(self, embedding: nn.Embedding, vocabulary: int) -> None:
        """Each rank looks up the tokens of its own rows, and gives zeros for the rest."""
        rows, look_up = self.axis.span(vocabulary), embedding.forward
        pad = embedding.padding_idx
        embedding.padding_idx = pad - rows.start if pad is not None and rows.start <= pad < rows.stop else None

        def forward(ids: Tensor) -> Tensor:
            mine = (ids >= rows.start) & (ids < rows.stop)
            return self._sum(look_up((ids - rows.start) * mine) * mine[..., None], Replicate())

        embedding.forward = forward  # type: ignore[method-assign, assignment]

    @property
    def _between_blocks(self) -> Placement:
        """Only training keeps activations, so only training splits the tokens."""
        return _TOKENS if self.sequence and torch.is_grad_enabled() else Replicate()

    def _move(self, states: Tensor, source: Placement, target: Placement, gradient: Placement | None = None) -> Tensor:
        distributed = DTensor.from_local(states, self.device_mesh, [source], run_check=False)
        return distributed.redistribute(placements=[target]).to_local(grad_placements=[gradient or target])

    def _sum(self, states: Tensor, target: Placement) -> Tensor:
        return self._move(states, Partial(), target) if torch.is_grad_enabled() else self.axis.sum(states.contiguous())

    def _enter(self, states: Tensor) -> Tensor:
        return self._move(states, self._between_blocks, Replicate(), Partial()) if torch.is_grad_enabled() else states

    def _leave(self, states: Tensor) -> Tensor:
        return self._sum(states, self._between_blocks)

    def _scatter(self, states: Tensor) -> Tensor:
        return self._move(states, Replicate(), _TOKENS) if torch.is_grad_enabled() else states

    def _gather(self, states: Tensor) -> Tensor:
        return self._move(states, _TOKENS, Replicate()) if torch.is_grad_enabled() else states

    def _share_bias(self, linear: Any, _: Any, output: Tensor) -> Tensor:
        """The ranks' outputs are added up, and the bias must count once."""
        return output - (linear.bias * (1 - 1 / self.axis.size)).to(output.dtype)


def _change_input(change: Any, _: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    if arguments:
        return (change(arguments[0]), *arguments[1:]), keywords
    return arguments, {**keywords, "hidden_states": change(keywords["hidden_states"])}


def _change_output(change: Any, _: nn.Module, __: Any, output: Any) -> Any:
    return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)
