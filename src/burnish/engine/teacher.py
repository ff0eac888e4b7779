"""A frozen model whose distribution is learnt. Its backbone runs first, and its output layer with the student's."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.data.groups import Group, TokenSequence
from burnish.engine.model_engine import ModelEngine
from burnish.errors import InputError
from burnish.model.divergence import TeacherStates
from burnish.model.forward import Model
from burnish.model.output_layer import OutputLayer, raw_logits
from burnish.objectives.terms import Outputs
from burnish.parallel.model import mesh_of, placement_of
from burnish.parallel.placements import local

_STATES = Outputs(logprobs=False, states=True)


class _Rows(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Teacher:
    def __init__(self, engine: ModelEngine, student: Model, vocabulary: int, beta: float) -> None:
        """The divergence is over the first `vocabulary` tokens."""
        self._engine, self._beta, model = engine, beta, engine.model
        self._layer = OutputLayer.of(model.network, model.hardware.dtype)
        if model.backend is None:  # otherwise the probe has seen to this
            _check_logits(engine, self._layer)
        ranks = student.output_layer.ranks
        span = ranks.span(student.info.vocabulary) if ranks else slice(0, vocabulary)
        tokens, linear = slice(span.start, min(span.stop, vocabulary)), self._layer.linear
        bias = None if linear.bias is None else _rows(model, linear.bias, tokens)
        self._rows = _Rows(_rows(model, linear.weight, tokens), bias)

    def read(self, groups: Sequence[Group]) -> dict[TokenSequence, Tensor]:
        """The states wait on the host, and each micro-batch of the student fetches its own."""
        results = self._engine.forward([list(map(self._readable, group)) for group in groups], _STATES)
        pairs = zip((sequence for group in groups for sequence in group), results, strict=True)
        return {sequence: result.states.cpu() for sequence, result in pairs if result.states is not None}

    def target(self, states: dict[TokenSequence, Tensor]) -> TeacherStates:
        """With the output layer on the device, where an offloaded one stays only as long as the result lives."""
        device = self._engine.hardware.device
        rows: Any = _Rows._make(None if part is None else part.to(device) for part in self._rows)
        return TeacherStates(replace(self._layer, linear=rows), states, self._beta)

    def _readable(self, sequence: TokenSequence) -> TokenSequence:
        """A student with more spare rows can sample an id that is no token, and that the teacher has no row for."""
        info, ids = self._engine.info, sequence.ids.copy()
        ids[ids >= info.vocabulary] = info.tokenizer.pad_token_id or 0
        return replace(sequence, ids=ids)


def _rows(model: Model, weight: Tensor, tokens: slice) -> Tensor:
    """Of one of the output layer's parameters, however the ranks divide it. Only the last stage uses them."""
    name = next(name for name, candidate in model.network.named_parameters() if candidate is weight)
    mesh, part, placement = mesh_of(model), local(weight), placement_of(model, name, weight)
    if not mesh.is_last_stage:
        return part.new_empty(0)
    if not placement.sharded and placement.tensor_dim is None:
        return part[tokens]
    return placement.join(part.to(model.hardware.device), mesh)[tokens].to(part.device, copy=True)


def _check_logits(engine: ModelEngine, layer: OutputLayer) -> None:
    """That the model's own logits follow from its final states as we compute them."""
    sequence = TokenSequence.from_parts([0], range(1, 9))
    [result] = engine.forward([[sequence]], Outputs(states=True))
    assert result.states is not None
    with torch.no_grad(), engine.model.on_device():
        logprobs = layer.finish(raw_logits(layer, result.states, slice(None))).log_softmax(-1)
    ours = logprobs.diagonal(1)[: sequence.num_trained]  # the targets are the ids from 1 on
    if not torch.allclose(ours, result.logprobs, rtol=0, atol=1e-3 if layer.dtype == torch.float32 else 0.25):
        raise InputError(
            f"teacher: {engine.info.path} changes its logits after the last layer in a way that Burnish does not know. "
            "Choose another teacher, or train with method=sft on its replies."
        )
