"""A two-layer twin of a model, with random weights. It is probed instead, since no rank has the model itself."""

import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch

from burnish.data.tree import Tree
from burnish.errors import InputError, summarize
from burnish.model.forward import Backend, Model
from burnish.model.hardware import Hardware
from burnish.model.info import ModelInfo
from burnish.model.networks import random_network
from burnish.model.partition import layers_of, refuse_eager_fallback
from burnish.model.patches.probe import find_backend, reason_in_config
from burnish.parallel.mesh import Axis
from burnish.parallel.pipeline import Stage, outer_modules

_SMALL = {"num_hidden_layers": 2, "vocab_size": 512, "intermediate_size": 64, "moe_intermediate_size": 64}


@dataclass(frozen=True)
class Findings:
    backend: Backend
    before: set[str]  # the modules with weights that run before the layers
    buffers: dict[str, torch.Tensor]  # as float32 weights would have them

    @classmethod
    @torch.no_grad()
    def of(cls, info: ModelInfo, hardware: Hardware, longest: int, stages: int) -> Self:
        with hardware.replayed_randomness():
            small = _shrink(info)
            twin = Model(random_network(small).to(hardware.device).eval(), small, hardware)
        reason = "forward is plain" if info.spec.eager else reason_in_config(replace(twin, info=info), longest)
        refuse_eager_fallback(info.path, reason or find_backend(twin, longest))
        assert twin.backend
        persistent = twin.network.state_dict()
        buffers = {name: value for name, value in twin.network.named_buffers() if name not in persistent}
        return cls(twin.backend, _try_stages(twin, info.path) if stages > 1 else set(), buffers)


def _shrink(info: ModelInfo) -> ModelInfo:
    config = copy.deepcopy(info.config)
    text = config.get_text_config()
    for name, most in _SMALL.items():
        if isinstance(size := getattr(text, name, None), int):
            setattr(text, name, min(size, most))
    if getattr(text, "layer_types", None):
        text.layer_types = (sorted(set(text.layer_types)) * 2)[: text.num_hidden_layers]
    text.pad_token_id = None
    return replace(info, config=config)


def _try_stages(twin: Model, path: str) -> set[str]:
    """Finds what runs before the layers, and checks that the hidden states are all that later layers need."""
    assert twin.backend
    tree, calls = Tree.build([np.arange(8, dtype=np.int32)]), list[Any]()
    inputs = twin.tensor(tree.ids), twin.tensor(tree.positions), twin.backend(tree, twin.hardware.device)
    forward, states = partial(twin.hidden_states, *inputs), list[Any]()
    for name, module in outer_modules(twin.network).items():
        module.register_forward_hook(lambda *_, name=name: calls.append(name))
    layers_of(twin.network)[0].register_forward_hook(lambda _, __, output: states.append((set(calls), output)))
    expected = forward()
    before, between = states[0]
    try:
        actual = Stage(twin.network, Axis(1, 2), before).run(forward, between[0])
        problem = None if torch.allclose(actual, expected, atol=1e-4) else "later layers need more than hidden states"
    except Exception as error:  # model code raises anything
        problem = summarize(error)
    if problem:
        raise InputError(f"parallel.pipeline: {path} cannot be cut into stages ({problem}). Use shard instead.")
    return before
