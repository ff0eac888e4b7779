"""Pipeline stages of a stock model. Its own forward runs on every stage, and other stages' parts do nothing."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from burnish.model.partition import WAVE_PER_STAGE, layers_of, stage_layers
from burnish.model.token_rows import unwrapped
from burnish.parallel.mesh import Axis


class Stage:
    def __init__(self, network: Any, axis: Axis, before: set[str]) -> None:
        """`before` names the modules with weights that run before the layers. Any other runs after them."""
        layers, last = layers_of(network), axis.size - 1
        self._incoming: Tensor | None = None
        self._outgoing: Tensor | None = None
        self.holders: dict[nn.Parameter, set[int]] = {}  # the stages that hold each weight
        held = stage_layers(len(layers), axis.size, axis.rank)
        self.layers = layers[held.start : held.stop]
        for stage in range(axis.size):
            for index in stage_layers(len(layers), axis.size, stage):
                self.holders |= {weight: {stage} for weight in layers[index].parameters()}
                if stage != axis.rank:
                    layers[index].forward = {held.start - 1: self._inject, held.stop: self._capture}.get(index, _skip)
        for name, module in outer_modules(network).items():
            stage = 0 if name in before else last
            for weight in module.parameters():
                self.holders.setdefault(weight, set()).add(stage)
            if stage != axis.rank:
                width = getattr(unwrapped(module), "embedding_dim", None)
                module.forward = partial(_no_embedding, unwrapped(module), width) if width else _skip

    def run(self, forward: Callable[[], Tensor], incoming: Tensor | None) -> Tensor:
        """`forward` runs the whole backbone. Returns this stage's hidden states, one row per token."""
        self._incoming, self._outgoing = incoming, None
        final = forward()
        outgoing, self._incoming, self._outgoing = self._outgoing, None, None
        return final if outgoing is None else outgoing

    def _inject(self, *_: Any, **__: Any) -> Tensor:
        assert self._incoming is not None
        return self._incoming[None]

    def _capture(self, states: Tensor, *_: Any, **__: Any) -> Tensor:
        self._outgoing = states[0]
        return states


def outer_modules(network: Any) -> dict[str, Any]:
    """Embeddings, the final norm and heads, each with whatever PEFT wrapped around it."""
    layers, found = set(layers_of(network)), {}

    def visit(name: str, module: nn.Module) -> None:
        if layers.isdisjoint(module.modules()):
            if list(module.parameters()):
                found[name] = module
        elif module not in layers:
            for leaf, child in module.named_children():
                visit(f"{name}.{leaf}".lstrip("."), child)

    visit("", network)
    return found


def _skip(states: Tensor, *_: Any, **__: Any) -> Tensor:
    return states


def _no_embedding(module: Any, width: int, ids: Tensor, *_: Any, **__: Any) -> Tensor:
    return torch.zeros(*ids.shape[:2], width, dtype=module.weight.dtype, device=ids.device)


def train_in_turns(
    axis: Axis, lengths: list[int], like: Tensor, forward: Callable[[int, Tensor | None], Tensor]
) -> None:
    """Forward and backward for micro-batches of these lengths, at least one per stage, on PyTorch's 1F1B schedule.

    `forward` takes an index and the earlier stage's states. It returns its own, or on the last stage the loss.
    `like` is one token's state.
    """
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    waves = -(-len(lengths) // (WAVE_PER_STAGE * axis.size))
    for wave in range(waves):
        indices = range(len(lengths) * wave // waves, len(lengths) * (wave + 1) // waves)
        module = _Turn(axis, {index: lengths[index] for index in indices}, like, forward)
        numbers = torch.tensor(indices, device=like.device)
        states = like.new_empty(module.longest, len(like)).requires_grad_()
        inputs = numbers[:1] if module.is_first else states
        outputs = torch.zeros(1, device=like.device, requires_grad=True) if module.is_last else states
        stage = PipelineStage(module, axis.rank, axis.size, like.device, inputs, outputs, group=axis.group)
        schedule = Schedule1F1B(stage, len(indices), lambda loss, _: loss.sum(), scale_grads=False)
        arguments = [numbers] if module.is_first else []
        try:
            schedule.step(*arguments, target=numbers if module.is_last else None, return_outputs=False)
        except RuntimeError as error:  # the schedule wraps whatever a stage raises
            raise error.__cause__ or error from None


class _Turn(nn.Module):
    """The schedule needs one shape, so what is sent is padded. What is computed is not."""

    def __init__(self, axis: Axis, lengths: dict[int, int], like: Tensor, forward: Callable[..., Tensor]) -> None:
        super().__init__()
        self.is_first, self.is_last, self.longest = axis.rank == 0, axis.rank == axis.size - 1, max(lengths.values())
        self._turns, self._dtype, self._forward = iter(lengths.items()), like.dtype, forward

    def forward(self, received: Tensor) -> Tensor:
        index, length = next(self._turns)
        output = self._forward(index, None if self.is_first else received[:length])
        output = output[None].float() if self.is_last else pad(output, (0, 0, 0, self.longest - length)).to(self._dtype)
        # Every stage must answer with a gradient, even one that has nothing to train.
        anchor = output.new_zeros(0, requires_grad=True) if self.is_first else received[:0]
        return output + anchor.sum()
