"""A twin of a model, with random weights in a little memory. It is probed instead, since no rank has the model itself.

It has all the layers, so that their pattern is the model's, and all its matrices are views of one block of numbers.
"""

import copy
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from burnish.config.layout import Parallel
from burnish.data.tree import Tree
from burnish.errors import InputError, summarize
from burnish.model.attention import Scoring
from burnish.model.forward import Backend, Model
from burnish.model.fusion import unfused
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo, loading
from burnish.model.networks import random_network
from burnish.model.partition import layers_of, refuse_eager_fallback, split_dims, stage_layers
from burnish.model.patches.fused_layers import fuse_layers
from burnish.model.patches.probe import find_backend, reason_in_config
from burnish.model.recurrent.recurrence import Kinds
from burnish.parallel.mesh import Axis, Mesh
from burnish.parallel.pipeline import Stage, outer_modules

_SMALL = {"vocab_size": 512, "vocab_size_per_layer_input": 512, "intermediate_size": 64, "moe_intermediate_size": 64}
_OFFSETS, _ALIGNMENT = 97, 64  # neighbouring matrices start at different places in the block


@dataclass(frozen=True)
class Findings:
    backend: Backend | None
    eager_because: str | None
    mixers: Kinds
    before: set[str]  # the modules with weights that run before the layers
    buffers: dict[str, Tensor]  # as float32 weights would have them
    fused: list[Scoring]  # for each layer, if the layers can be fused

    @classmethod
    @torch.no_grad()
    @unfused()
    def of(cls, info: ModelInfo, hardware: Hardware, longest: int, layout: Parallel, mesh: Mesh) -> Self:
        """Every rank takes part."""
        with hardware.replayed_randomness():
            torch.manual_seed(0)
            small = _shrink(info)
            twin = Model(_twin_network(small, hardware.device), small, hardware)
        persistent = twin.network.state_dict()
        buffers = {name: value.clone() for name, value in twin.network.named_buffers() if name not in persistent}
        reason = "forward is plain" if info.spec.eager else reason_in_config(replace(twin, info=info), longest)
        reason = reason or find_backend(twin, longest)
        if layout.ranks > layout.data:
            refuse_eager_fallback(info.path, reason)
        fused = fuse_layers(twin)
        before = _try_stages(twin, layout.pipeline) if layout.pipeline > 1 else set()
        if layout.tensor > 1:
            _try_splitting(twin, mesh, sequence=layout.sequence)
        return cls(twin.backend, reason, twin.recurrence.kinds if twin.recurrence else {}, before, buffers, fused)


def _shrink(info: ModelInfo) -> ModelInfo:
    config = copy.deepcopy(info.config)
    text = config.get_text_config()
    for name, most in _SMALL.items():
        if isinstance(size := vars(text).get(name), int):
            setattr(text, name, min(size, most))
    if (getattr(text, "pad_token_id", None) or 0) >= text.vocab_size:
        text.pad_token_id = 0
    return replace(info, config=config)


def _twin_network(info: ModelInfo, device: torch.device) -> Any:
    with torch.device("meta"):
        network = random_network(info)
    matrices = [weight for weight in network.parameters() if weight.dim() > 1]
    block = torch.empty(max(map(Tensor.numel, matrices)) + _OFFSETS * _ALIGNMENT, device=device)
    block.normal_(std=getattr(info.text_config, "initializer_range", None) or 0.02)
    made: dict[Tensor, Any] = {}
    for index, weight in enumerate(matrices):
        made[weight] = nn.Parameter(block[index % _OFFSETS * _ALIGNMENT :][: weight.numel()].view(weight.shape))
        made[weight]._is_hf_initialized = True
    for module in network.modules():
        for name, weight in module.named_parameters(recurse=False):
            setattr(module, name, made.get(weight, nn.Parameter(torch.zeros(weight.shape, device=device))))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.zeros_like(buffer, device=device))
    with loading(info.path):
        network.initialize_weights()  # gains, biases and buffers, as for weights that a checkpoint lacks
    return network.eval().requires_grad_(False)


def _forward_of(twin: Model, length: int) -> Callable[[], Tensor]:
    assert twin.backend
    tree = Tree.build([np.arange(length, dtype=np.int32)])
    inputs = twin.tensor(tree.ids), twin.tensor(tree.positions), twin.backend(tree, twin.hardware.device)
    return partial(twin.hidden_states, *inputs, mixing=twin.mixing_over(tree))


def _problem(twin: Model, run: Callable[[], Tensor], expected: Tensor, otherwise: str) -> str | None:
    try:
        gap = float((run().float() - expected).norm() / expected.float().norm())
    except Exception as error:  # model code raises anything
        return summarize(error)
    return None if gap < (2e-3 if twin.hardware.dtype == torch.float32 else 0.05) else otherwise


def _try_stages(twin: Model, stages: int) -> set[str]:
    """Finds what runs before the layers, and checks that the hidden states are all that later stages need."""
    forward, layers, calls, states = _forward_of(twin, 8), layers_of(twin.network), list[str](), list[Any]()
    outer = outer_modules(twin.network)
    hooks = [part.register_forward_hook(lambda *_, name=name: calls.append(name)) for name, part in outer.items()]
    hooks += [layer.register_forward_hook(lambda _, __, out: states.append((set(calls), out))) for layer in layers]
    final, before = forward(), states[0][0]
    for hook in hooks:
        hook.remove()
    for rank in range(1, stages):
        held, own_forwards = stage_layers(len(layers), stages, rank), {m: m.forward for m in (*layers, *outer.values())}
        run = partial(Stage(twin.network, Axis(rank, stages), before).run, forward, states[held.start - 1][1][0])
        expected = final if rank == stages - 1 else states[held.stop - 1][1][0]
        if problem := _problem(twin, run, expected, "its results change"):
            raise InputError(
                f"parallel.pipeline: {twin.info.path} cannot be cut into stages, as later layers need more than "
                f"the hidden states of earlier ones ({problem}). Use shard instead."
            )
        for module, own in own_forwards.items():
            module.forward = own
    return before


def _try_splitting(twin: Model, mesh: Mesh, *, sequence: bool) -> None:
    """A plan may name layers that the model's code needs whole. The twin is split afterwards."""
    from burnish.parallel.tensor import Splitter

    forward, layers = _forward_of(twin, 8 * mesh.tensor.size), layers_of(twin.network)
    expected, inner = forward(), {weight for layer in layers for weight in layer.parameters()}
    for weight, dim in split_dims(twin.network).items():
        if weight in inner:
            weight.data = mesh.tensor.cut(weight.data, dim)
    Splitter(mesh.tensor, mesh.device_mesh(twin.hardware.device.type, "tensor"), sequence).attach(twin.network, layers)
    problem = _problem(twin, torch.enable_grad()(forward), expected, "its results change")
    if problem := next(filter(None, mesh.world.gather(problem)), None):
        key, advice = ("sequence", "Remove that key, or use") if sequence else ("tensor", "Use")
        raise InputError(f"parallel.{key}: {twin.info.path} cannot be split so ({problem}). {advice} shard instead.")
