"""PyTorch's global switches, which a user's code may set for itself but not for the trainer."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

_AUTOCAST_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class TorchModes:
    """The defaults are those of a new process. Where PyTorch is not imported there is no trainer to protect."""

    gradients: bool = True
    inference: bool = False
    dtype: str = "float32"
    device: str = "cpu"
    autocast: tuple[str, ...] = ()

    @classmethod
    def current(cls) -> Self:
        if (torch := sys.modules.get("torch")) is None:
            return cls()
        return cls(
            torch.is_grad_enabled(),
            torch.is_inference_mode_enabled(),
            str(torch.get_default_dtype()).removeprefix("torch."),
            str(torch.get_default_device()),
            tuple(filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)),
        )

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Afterwards the earlier modes are back, whatever the block has set."""
        if (torch := sys.modules.get("torch")) is None:
            yield
            return
        before, backends = self.current(), (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)
        precisions = [backend.fp32_precision for backend in backends]
        try:
            with torch.inference_mode(self.inference):  # it has no setter; leaving it also ends any left open inside
                self._set()
                yield
        finally:
            before._set()
            if precisions != [backend.fp32_precision for backend in backends]:
                torch.set_float32_matmul_precision("highest")  # the older switch, which PyTorch keeps apart
                for backend, precision in zip(backends, precisions, strict=True):
                    backend.fp32_precision = precision

    def _set(self) -> None:
        torch = sys.modules["torch"]
        torch.set_grad_enabled(self.gradients)
        torch.set_default_dtype(getattr(torch, self.dtype))
        if str(torch.get_default_device()) != self.device:
            torch.set_default_device(None if self.device == "cpu" else self.device)  # naming one slows every call
        for device in _AUTOCAST_DEVICES:
            torch.set_autocast_enabled(device, device in self.autocast)
