"""Finds a model's mixers by watching who stores a state in Transformers' cache, and the fastest tier for each."""

from collections.abc import Iterator
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import Cache, DynamicCache
from transformers.cache_utils import DYNAMIC_LAYER_TYPE_MAPPING, CacheLayerMixin, LinearAttentionCacheLayerMixin

from burnish.data.tree import Tree
from burnish.errors import summarize
from burnish.model.attention import Unsupported
from burnish.model.hardware import Hardware
from burnish.model.info import quiet
from burnish.model.kernels.library import has_kernels
from burnish.model.recurrent.mixer import CONVOLUTION, RECURRENT, Call, Mixer, MixerKind, Tier, joined
from burnish.model.recurrent.passing import convolves_inline, replaceable
from burnish.model.recurrent.recurrence import Recurrence, kind_name
from burnish.objectives.transfer import sent
from burnish.observe.terminal import logger

# Two roots. The first has branches at two depths, and segments shorter than a convolution.
_TREE = Tree.build([np.array(list(text), np.int32) for text in (b"abcdefghij", b"abcdek", b"abcdeflmn", b"opqrs")])

RECURRENT_LAYERS = {
    name for name, layer in DYNAMIC_LAYER_TYPE_MAPPING.items() if issubclass(layer, LinearAttentionCacheLayerMixin)
}


def is_recurrent(text_config: Any) -> bool:
    return not RECURRENT_LAYERS.isdisjoint(getattr(text_config, "layer_types", None) or ())


def attention_layers(text_config: Any) -> int:
    """How many layers must call attention."""
    if not is_recurrent(text_config):
        return text_config.num_hidden_layers
    return sum(isinstance(layer, CacheLayerMixin) for layer in DynamicCache(config=text_config).layers)


def find_recurrence(network: Any, hardware: Hardware, vocabulary: int) -> Recurrence | None:
    """Raises `Unsupported` if a mixer gives its own results in no tier."""
    if not is_recurrent(network.config.get_text_config()):
        return None
    ids = np.random.default_rng(0).integers(vocabulary // 8, vocabulary // 2, len(_TREE))
    # Transformers says once which packages would be faster, and they are all for GPUs.
    with hardware.autocast(), quiet() if hardware.device.type == "cpu" else nullcontext():
        try:
            found = _watch(network, sent(ids, hardware.device))
        except Exception as error:  # model code raises anything
            raise Unsupported(f"its forward with a cache raised {summarize(error)}") from error
        if not found:
            raise Unsupported("its recurrent layers keep no state in Transformers' cache")
        kinds = {name: _fastest(name[1], mixer, call, hardware) for name, (mixer, call) in found.items()}
    return Recurrence(kinds, network, hardware.device)


@torch.no_grad()
def _watch(network: Any, ids: Tensor) -> dict[tuple[type, str], tuple[Mixer, Call]]:
    """One mixer of each kind, with a call of it. A state belongs to the innermost module during which it appeared."""
    found: dict[tuple[type, str], tuple[Mixer, Call]] = {}
    claimed: set[tuple[int, str, int]] = set()

    def returned(name: str, module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any], _: Any) -> None:
        given: dict[Any, Any] = dict(enumerate(arguments)) | keywords
        where = next((where for where, value in given.items() if isinstance(value, Cache)), None)
        new = {} if where is None else {key: state for key, state in _states(given[where]) if key not in claimed}
        claimed.update(new)
        if where is not None and new:
            blank = {(field, index): torch.zeros_like(state[0]) for (_, field, index), state in new.items()}
            kind = MixerKind(where, given[where].layers[min(new)[0]], blank)
            call = Call(arguments, keywords).with_argument(where, None)
            found.setdefault(kind_name(name, module), (Mixer(module, kind), call))

    modules = network.named_modules()
    hooks = [module.register_forward_hook(partial(returned, name), with_kwargs=True) for name, module in modules]
    try:
        network.base_model(input_ids=ids[None], use_cache=True)
    finally:
        for hook in hooks:
            hook.remove()
    return found


def _states(cache: Cache) -> Iterator[tuple[tuple[int, str, int], Tensor]]:
    for number, layer in enumerate(cache.layers):
        for field in (CONVOLUTION, RECURRENT) if isinstance(layer, LinearAttentionCacheLayerMixin) else ():
            states = getattr(layer, field).items()
            yield from (((number, field, index), state) for index, state in states if state is not None)


def _fastest(name: str, mixer: Mixer, call: Call, hardware: Hardware) -> MixerKind:
    replaced = replaceable(type(mixer.module).forward)[1]
    scans = [function for function in replaced if "conv" not in function]
    tiers: list[Tier] = []
    if convolves_inline(type(mixer.module).forward):
        logger.info(
            f"Running the {name} layers in the general tier, which is slower, because their code is written for "
            "an older Transformers. The faster tiers read that of 5.27."
        )
    elif replaced and len(scans) >= sum(field == RECURRENT for field, _ in mixer.kind.blank):
        in_c = has_kernels(hardware) and set(scans) <= {"torch_chunk_gated_delta_rule"}
        tiers = ["kernels", "segments"] if in_c else ["segments"]
    candidates = [replace(mixer.kind, tier=tier) for tier in tiers]
    failures: list[str] = []
    for kind in [*candidates, mixer.kind, replace(mixer.kind, resumes=False)]:
        try:
            gap = _gap(replace(mixer, kind=kind), call, hardware.device)
        except Exception as error:  # model code and compilers raise anything
            failures.append(f"raised {summarize(error)}")
            continue
        if gap < _allowed(hardware):
            if tiers and failures:
                logger.info(
                    f"Running the {name} layers in the {kind.tier} tier, which is slower, "
                    f"because in the {tiers[0]} tier they {failures[0]}."
                )
            return kind
        failures.append(f"differ from its own by {gap:.2g}")
    raise Unsupported(f"on a tree its {name} layers {failures[-1]}")


def _allowed(hardware: Hardware) -> float:
    return 0.05 if hardware.dtype != torch.float32 else 1e-4 if hardware.device.type == "cpu" else 5e-3  # for TF32


def _gap(mixer: Mixer, call: Call, device: torch.device) -> float:
    """The largest relative error of the mixer alone, where other layers cannot drown it."""
    recurrence = Recurrence({}, mixer.module, device)
    recurrence.mixers = [mixer]
    inputs: list[Tensor] = []

    def differentiable(values: Tensor) -> list[Tensor]:
        inputs.append(values.detach().requires_grad_(values.is_floating_point()))
        return inputs[-1:]

    def part(tokens: Any) -> Call:
        return call.split(lambda values: [values[:, sent(tokens, device)]])[0]

    def results(output: Any) -> list[Tensor]:
        tensors = _tensors(output)
        total = torch.stack([tensor.float().square().sum() for tensor in tensors]).sum()
        return [*tensors, *torch.autograd.grad(total, inputs[0])]

    with torch.enable_grad():
        (call,) = call.split(differentiable)
        places = sent(np.unique(np.concatenate(_TREE.paths), return_index=True)[1], device)
        own = joined(
            [part(path).to(mixer.own_forward) for path in _TREE.paths], lambda p: torch.cat([*p], 1)[:, places]
        )
        pairs = list(zip(results(recurrence.over(_TREE)(mixer, call)), results(own), strict=True))

    # As in the sampler: a prefill that keeps states, a step from them, and a prefill from where the step led.
    with torch.no_grad():
        first, second = _TREE.paths[0], _TREE.paths[3]
        ids = _TREE.ids.astype(np.int32)
        pool, rest = recurrence.states(3), Tree.build([ids[first[7:]], ids[second[3:]]])
        for mixing, tokens in [
            (pool.prefill(_TREE, [None, None], {int(first[5]): 2, int(second[1]): 0}), np.arange(len(_TREE))),
            (pool.step(sent([2, 0], device)), np.array([first[6], second[2]])),
            (pool.prefill(rest, [2, 0], {}), np.concatenate([first[7:], second[3:]])),
        ]:
            expected = [tensor[:, sent(tokens, device)] for tensor in _tensors(own)]
            pairs += zip(_tensors(mixing(mixer, part(tokens))), expected, strict=True)
        gaps = [(actual.float() - other).norm() / other.float().norm().clamp(min=1e-30) for actual, other in pairs]
        return float(torch.stack(gaps).max())


def _tensors(output: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(output) if isinstance(leaf, Tensor)]
