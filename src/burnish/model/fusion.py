"""Functions that `torch.compile` fuses into a few kernels on CUDA, and that run as written everywhere else."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from burnish.errors import summarize
from burnish.observe.terminal import note

T = TypeVar("T")

_DEVICES = ("cuda",)  # on a CPU the C kernels do this, and compiling would take longer than a short run
# Dropout draws what it would draw uncompiled, so a pass with gradients repeats one without.
_OPTIONS: dict[str, Any] = {"fallback_random": True}
# The backward pass compiles with the forward, where a failure can be caught, and may run twice.
_BACKWARD = {"force_non_lazy_backward_lowering": True, "donated_buffer": False}
_MOST_VARIANTS = 64  # models, with and without gradients, the sampler's weights, and a single token
_failed: set[Callable[..., Any]] = set()


def fused(function: Callable[..., T]) -> Callable[..., T]:
    """Each tensor argument has one row per token, and any number of tokens shares one compilation."""

    @wraps(function)
    def call(*arguments: Any) -> T:
        tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
        if tensors[0].device.type not in _DEVICES or function in _failed:
            return function(*arguments)
        for tensor in tensors:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            with torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS), torch._functorch.config.patch(_BACKWARD):
                return _compiled(function)(*arguments)
        except (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit) as error:
            _failed.add(function)
            note(f"Running {function.__name__} uncompiled, which is slower, because of {summarize(error)[:200]}.")
            return function(*arguments)

    return call


@cache
def _compiled(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(function, fullgraph=True, options=_OPTIONS)
