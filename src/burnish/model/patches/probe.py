"""Decides at load whether the tree forward gives this model's own results."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from burnish.data.groups import TokenSequence
from burnish.data.tree import Tree
from burnish.errors import InputError, summarize
from burnish.model.attention import IMPLEMENTATION, Attention, Scoring, Unsupported
from burnish.model.flex_attention import FlexAttention
from burnish.model.forward import Backend, Model
from burnish.model.fusion import unfused
from burnish.model.hardware import Hardware
from burnish.model.kernels.attention import KernelAttention
from burnish.model.kernels.library import has_kernels
from burnish.model.recurrent.probe import RECURRENT_LAYERS, attention_layers, find_recurrence
from burnish.model.recurrent.recurrence import Kinds, Recurrence
from burnish.model.segment_attention import SegmentAttention
from burnish.model.token_rows import is_linear
from burnish.objectives.terms import Outputs
from burnish.observe.terminal import logger

_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "mlp", "moe", *RECURRENT_LAYERS}


@unfused()
def find_backend(model: Model, longest: int) -> str | None:
    """Gives the model the fastest back end that agrees with its own forward, or returns why none does."""
    try:
        recurrence = find_recurrence(model.network, model.hardware, model.info.vocabulary)
    except Unsupported as error:
        return str(error)
    model.longest, sequences = longest, _sequences(model.info.vocabulary, longest)
    with torch.no_grad(), _own_forward(model):
        expected = _outputs(model, sequences)
    model.recurrence = recurrence
    original = model.network.config._attn_implementation
    model.network.config._attn_implementation = IMPLEMENTATION
    failures: list[str] = []
    for backend in _candidates(model.hardware):
        if (reason := _disagreement(model, backend, sequences, expected)) is None:
            model.backend = backend
            if failures:
                logger.info(f"Using slower attention, because the fastest kernel failed: {failures[0]}.")
            return None
        failures.append(reason)
    model.network.config._attn_implementation, model.recurrence = original, None
    return failures[-1]


def check_eager_fallback(model: Model, longest: int) -> None:
    """Refuses a model that cannot run even there, as one that needs more than token ids."""
    with _own_forward(model), torch.enable_grad():
        total = _outputs(model, _sequences(model.info.vocabulary, longest)[:1]).sum()
        if total.requires_grad:  # the first weight is behind all the layers
            torch.autograd.grad(total, next(iter(model.trainable().values())), allow_unused=True)


@contextmanager
def _own_forward(model: Model) -> Iterator[None]:
    try:
        yield
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # model code raises anything
        raise InputError(
            f"The model '{model.info.path}' does not run on token ids alone with dropout off, as Burnish needs: "
            f"its own code raised {summarize(error)}"
        ) from error


def install(model: Model, backend: Backend, mixers: Kinds) -> None:
    """Puts a model on the tree as `find_backend` did its twin. It reads no weights."""
    model.network.config._attn_implementation, model.backend = IMPLEMENTATION, backend
    model.recurrence = Recurrence(mixers, model.network, model.hardware.device) if mixers else None


def _candidates(hardware: Hardware) -> list[Backend]:
    faster: dict[str, list[Backend]] = {"cuda": [FlexAttention], "cpu": [SegmentAttention]}
    if has_kernels(hardware):
        faster["cpu"].insert(0, KernelAttention)
    return [*faster.get(hardware.device.type, []), partial(SegmentAttention, flash=False)]


def reason_in_config(model: Model, longest: int) -> str | None:
    """What a short probe cannot see."""
    config = model.info.text_config
    if not model.network._can_set_attn_implementation():
        return "it has attention code of its own"
    if model.info.spec.heads != "score" and not is_linear(model.network.get_output_embeddings()):
        return "its output layer is not a plain linear one"
    if others := set(getattr(config, "layer_types", None) or ()) - _LAYERS:
        return f"it has {', '.join(sorted(others))} layers"
    if getattr(config, "index_topk", None):
        return "its attention is sparse"
    return None


def _sequences(vocabulary: int, longest: int) -> list[TokenSequence]:
    """Two branches and a second root: a layer that mixes neighbours in the row would show."""
    ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, 22)
    rows = (ids[:10], np.concatenate([ids[:4], ids[10:16]]), ids[16:])
    return [TokenSequence.from_parts(row[:1], row[1 : max(2, longest)]) for row in rows]


def _outputs(model: Model, sequences: list[TokenSequence]) -> Tensor:
    if model.info.spec.heads != "score":
        return torch.cat([result.logprobs for result in model.run(sequences, Outputs())])
    scores = torch.cat([result.scores for result in model.run(sequences, Outputs(logprobs=False, scores=True))])
    return scores / model.network.score.weight.norm()  # a new head is small, and would hide a difference


def _disagreement(model: Model, backend: Backend, sequences: list[TokenSequence], expected: Tensor) -> str | None:
    calls: list[Scoring] = []
    shapes: set[tuple[int, int, bool]] = set()

    def watched(tree: Tree, device: torch.device) -> Attention:
        attention = backend(tree, device)

        def call(query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
            if (shape := (query.shape[-1], value.shape[-1], scoring.sinks is None)) not in shapes:
                shapes.add(shape)
                _try_backward(attention, (query, key, value), scoring)
            calls.append(scoring)
            return attention(query, key, value, scoring)

        return call

    try:
        with torch.no_grad():
            actual = _outputs(replace(model, backend=watched), sequences)
    except Exception as error:  # model code and compilers raise anything
        return str(error) if isinstance(error, Unsupported) else f"the tree forward raised {summarize(error)}"

    config = model.info.text_config
    if len(calls) < attention_layers(config):
        return "some of its layers are not attention"
    if _declares_window(config) and not any(scoring.window for scoring in calls):
        return "it applies its sliding window through a mask"
    exact = model.hardware.dtype == torch.float32
    gap = float((actual - expected).abs().max() if exact else (actual - expected).abs().mean())
    return None if gap < (5e-4 if exact else 0.15) else f"the tree's results differ from its own by {gap:.2g}"


def _try_backward(attention: Attention, tensors: tuple[Tensor, ...], scoring: Scoring) -> None:
    """A kernel may compile forwards and not backwards. Better to learn that now than in the first step."""
    with torch.enable_grad():
        query, key, value = (tensor.detach().requires_grad_() for tensor in tensors)
        sinks = None if scoring.sinks is None else scoring.sinks.detach().requires_grad_()
        attention(query, key, value, replace(scoring, sinks=sinks)).square().sum().backward()


def _declares_window(config: Any) -> bool:
    layer_types = getattr(config, "layer_types", None)
    return "sliding_attention" in layer_types if layer_types else bool(getattr(config, "sliding_window", None))
