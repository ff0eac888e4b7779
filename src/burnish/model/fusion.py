"""Functions that `torch.compile` fuses into a few kernels on CUDA, and that run as written everywhere else."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, wraps
from typing import Any, TypeVar

import torch
from torch import Tensor

from burnish.errors import summarize
from burnish.observe.terminal import logger

T = TypeVar("T")

_DEVICES = ("cuda",)  # on a CPU the C kernels do this, and compiling would take longer than a short run
_OPTIONS: dict[str, Any] = {
    "fallback_random": True,  # dropout draws as it would uncompiled, so a pass with gradients repeats one without
    "emulate_precision_casts": True,  # bf16 rounds where it would uncompiled, which keeps the variants close
    "triton.mix_order_reduction": False,  # it compiles again when the number of tokens crosses its thresholds
}
_MOST_VARIANTS = 64  # models, with and without gradients, the sampler's weights, and a single token
_failed: set[Callable[..., Any]] = set()
_fusing = ContextVar("fusing", default=True)


def fused(function: Callable[..., T]) -> Callable[..., T]:
    """Each tensor argument has one row per token, and any number of tokens shares one compilation."""

    @wraps(function)
    def call(*arguments: Any) -> T:
        device = next(argument for argument in arguments if isinstance(argument, Tensor)).device
        if device.type not in _DEVICES or torch._dynamo.config.disable or is_probing():
            return function(*arguments)
        arguments = tuple(_as_its_own(item) if isinstance(item, Tensor) else item for item in arguments)
        if function in _failed:
            return _built_so_far(function)(*arguments)
        for tensor in (argument for argument in arguments if isinstance(argument, Tensor)):
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        try:
            with room_for_variants(), backward_settings():
                return _compiled(function)(*arguments)
        except compiler_errors() as error:
            _failed.add(function)
            logger.info(
                f"Running {function.__name__} uncompiled, which is slower, because of {summarize(error)[:200]}."
            )
            return function(*arguments)

    return call


def _as_its_own(tensor: Tensor) -> Tensor:
    """The same memory, but not as a view: the compiler would build a variant for each kind of base."""
    return tensor if tensor._base is None else torch.ops.aten._unsafe_view.default(tensor, tensor.shape)


def compiler_errors() -> tuple[type[Exception], ...]:
    return torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit


def is_probing() -> bool:
    return not _fusing.get()


@contextmanager
def unfused() -> Iterator[None]:
    """For probes: compiling for them would take seconds, and tune the kernels for a dozen tokens."""
    token = _fusing.set(False)
    try:
        yield
    finally:
        _fusing.reset(token)


@cache
def room_for_variants() -> Any:
    """A context, not to be nested. PyTorch never frees one that was entered, so each is made once."""
    return torch._dynamo.config.patch(recompile_limit=_MOST_VARIANTS, skip_fsdp_guards=False)


@cache
def backward_settings() -> Any:
    """The backward pass compiles with the forward, where a failure can be caught, and may run twice."""
    return torch._functorch.config.patch(force_non_lazy_backward_lowering=True, donated_buffer=False)


@cache
def _compiled(function: Callable[..., T]) -> Callable[..., T]:
    return torch.compile(function, fullgraph=True, options=_OPTIONS)


@cache
def _built_so_far(function: Callable[..., T]) -> Callable[..., T]:
    """Compiles no more. Earlier variants stay in use, since recomputation must save what the first pass saved."""
    return torch._dynamo.run(function)
