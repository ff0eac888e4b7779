"""The device, its precision and its memory."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import psutil
import torch

from burnish.errors import InputError, summarize
from burnish.observe.terminal import note


@dataclass(frozen=True)
class Hardware:
    device: torch.device
    dtype: torch.dtype = torch.float32  # of the computation; trained weights are always float32

    @property
    def precision(self) -> Literal["fp32", "bf16"]:
        return "fp32" if self.dtype == torch.float32 else "bf16"

    @property
    def memory(self) -> int:
        """In all, not what is free now: automatic choices should not change from run to run."""
        if self.device.type == "cuda":
            return torch.cuda.get_device_properties(self.device).total_memory
        return psutil.virtual_memory().total

    def autocast(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.dtype == torch.float32 else torch.autocast(self.device.type, self.dtype)

    def replayed_randomness(self) -> AbstractContextManager[Any]:
        """What follows the block draws the same random numbers as the block did."""
        if self.device.type == "cpu":
            return torch.random.fork_rng([])
        return torch.random.fork_rng([self.device], device_type=self.device.type)


def choose_hardware(device_name: str, precision: str) -> Hardware:
    device = _device(device_name)
    dtype = torch.bfloat16 if precision != "fp32" and _has_bf16(device) else torch.float32
    hardware = Hardware(device, dtype)
    if precision == "fp16":
        note(f"fp16 needs loss scaling, which this version lacks; running in {hardware.precision}.")
    elif precision not in ("auto", hardware.precision):
        note(f"This {device.type} has no fast bf16; running in float32 (fp32).")
    return hardware


def _device(name: str) -> torch.device:
    if name == "auto":
        return torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(f"device: '{name}' cannot be used ({summarize(error)[:120]}). Try auto or cpu.") from error
    return torch.device(name)


def _has_bf16(device: torch.device) -> bool:
    if device.type == "cpu":
        return torch.cpu._is_avx512_bf16_supported()
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
