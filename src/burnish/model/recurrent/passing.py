"""Passes the state from segment to segment, so that a mixer too computes each token once.

The mixer's own forward runs on the tree's row. Only the functions through which Transformers' mixers reach other tokens
are replaced: the convolution and the scan. Each calls the original, and so whichever kernel Transformers has picked.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model.kernels import recurrent as kernels
from burnish.model.patches.gradient_checkpointing import checkpointed
from burnish.model.recurrent.mixer import CONVOLUTION, RECURRENT, Call, Mixer, StateName, States
from burnish.model.recurrent.segments import Segments
from burnish.objectives.transfer import sent

Scan = Callable[..., tuple[Tensor, Tensor]]  # from a state and [rows, tokens, ...] inputs to the output and the state

_SCANNED: StateName = (RECURRENT, 0)
_REPLACED = {
    "causal_conv1d_forward": "convolve",
    "torch_chunk_gated_delta_rule": "delta_rule",
    "chunk_kimi_delta_attention": "delta_rule",
    "mamba2_scan_forward": "mamba2",
}


@cache
def replaceable(forward: Any) -> tuple[Any, list[str]]:
    """A class's forward without its decorators, and the functions in it that we know."""
    forward = inspect.unwrap(forward)
    return forward, [name for name in forward.__code__.co_names if name in _REPLACED and name in forward.__globals__]


def convolves_inline(forward: Any) -> bool:
    """As the mixers of Transformers 5.17 do, which leaves no function to replace."""
    return "causal_conv1d_fn" in inspect.unwrap(forward).__code__.co_names


def run_with(operations: Any, mixer: Mixer, call: Call) -> Any:
    """Runs a copy of the forward that has other globals. Transformers' module, which others may use, is untouched."""
    own, names = replaceable(type(mixer.module).forward)
    changes = {name: partial(getattr(operations, _REPLACED[name]), own.__globals__[name]) for name in names}
    forward = FunctionType(own.__code__, own.__globals__ | changes, own.__name__, own.__defaults__, own.__closure__)
    forward.__kwdefaults__ = own.__kwdefaults__
    return call.to(partial(forward, mixer.module))


@dataclass
class TreeOperations:
    """For one call of one mixer. Each method takes the function that it replaces, and then that one's arguments."""

    mixer: Mixer
    segments: Segments
    starts: States  # before each root
    kept: list[int]  # the tokens after which `finals` gets the state
    finals: States = field(default_factory=dict)

    def convolve(
        self,
        original: Any,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: None,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **options: Any,
    ) -> Tensor:
        segments, history = self.segments, self.starts[CONVOLUTION, state_idx]  # [roots, channels, width]
        width = history.shape[2]
        inputs = torch.cat([hidden_states.mT.squeeze(0), history.mT.flatten(0, 1).to(hidden_states.dtype)])
        if self.kept:
            windows = segments.table(("kept", width), lambda: sent(segments.windows(width)[self.kept], inputs.device))
            self.finals[CONVOLUTION, state_idx] = inputs[windows].mT
        if self.mixer.kind.tier == "kernels":
            return kernels.convolve(inputs, conv1d, activation, segments.windows(width))[None].mT
        row, places = segments.with_ancestors(width)
        extended = inputs.index_select(0, row)[None].mT
        output = original(conv1d, extended, None, layer_idx, activation=activation, state_idx=state_idx, **options)
        return output.mT.index_select(1, places).mT

    def delta_rule(
        self, original: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        if self.mixer.kind.tier == "kernels":
            inputs = tuple(tensor.squeeze(0) for tensor in (query, key, value, g, beta))
            output, states = kernels.delta_rule(inputs, self.starts[_SCANNED], self.segments)
            if self.kept:
                self.finals[_SCANNED] = states[self.segments.state_after(self.kept)]
            return output[None], None

        def scan(state: Tensor, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor) -> Any:
            states = {"initial_state": state, "output_final_state": True}
            return original(query, key, value, g=g, beta=beta, **options | states)

        return self._scan(scan, query, key, value, g, beta), None

    def mamba2(
        self, _: Any, module: Any, hidden_states: Tensor, b: Tensor, c: Tensor, dt: Tensor, cache: None, **options: Any
    ) -> Tensor:
        chunk_scan = replaceable(type(module).forward)[0].__globals__["mamba2_chunk_scan"]

        def scan(state: Tensor, inputs: Tensor, steps: Tensor, b: Tensor, c: Tensor) -> Any:
            rates, chunk_size = -module.A_log.float().exp(), min(module.chunk_size, 64 if steps.is_cpu else 256)
            states = {"initial_states": state, "return_final_states": True}
            return chunk_scan(inputs, steps, rates, b, c, chunk_size=chunk_size, D=module.D, **states)

        # The steps' sizes are worked out here, so that padding has none.
        steps = nn.functional.softplus(dt.float() + module.dt_bias).clamp(*module.time_step_limit)
        b, c = (tensor.unflatten(2, (module.n_groups, -1)) for tensor in (b, c))
        return self._scan(scan, hidden_states.unflatten(2, (module.num_heads, -1)), steps, b, c).flatten(2)

    def _scan(self, scan: Scan, *inputs: Tensor) -> Tensor:
        """Inputs of zero must leave the state as it is. A state's gradient is the sum of its children's."""
        segments, rows = self.segments, self.segments.padded_levels

        def run(*inputs: Tensor) -> tuple[Tensor, dict[int, Tensor]]:
            states, outputs = dict(enumerate(self.starts[_SCANNED])), []
            for members, *parts in zip(rows.members, *map(rows.spread, inputs), strict=True):
                before = torch.stack([states[source].float() for source in segments.sources[members].tolist()])
                output, after = scan(before, *parts)
                outputs.append(output)
                states.update(zip((segments.roots + member for member in members), after.unbind(), strict=True))
            return rows.collect(outputs), states

        # Computed again in the backward pass, or many short segments would each keep a state in every layer.
        output, states = checkpointed(run, *inputs)
        if self.kept:
            self.finals[_SCANNED] = torch.stack([states[number] for number in segments.state_after(self.kept)])
        return output


@dataclass(frozen=True)
class StepOperations:
    """One token for each slot, with the CPU's kernels, which advance the pool's states where they lie."""

    pool: States
    slots: Tensor

    def convolve(
        self,
        original: Any,
        conv1d: nn.Conv1d,
        hidden_states: Tensor,
        cache: None,
        layer_idx: int,
        activation: str | None = None,
        state_idx: int = 0,
        **options: Any,
    ) -> Tensor:
        history = self.pool[CONVOLUTION, state_idx]
        return kernels.convolve_step(hidden_states.mT[0], conv1d, activation, history, self.slots)[None].mT

    def delta_rule(
        self, original: Any, query: Tensor, key: Tensor, value: Tensor, g: Tensor, beta: Tensor, **options: Any
    ) -> tuple[Tensor, None]:
        inputs = tuple(tensor[0] for tensor in (query, key, value, g, beta))
        return kernels.delta_rule_step(inputs, self.pool[_SCANNED], self.slots)[None], None
