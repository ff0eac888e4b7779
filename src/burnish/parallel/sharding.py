"""FSDP2 over the data ranks: ZeRO's stages 2 and 3."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard

from burnish.errors import InputError
from burnish.model.hardware import Hardware
from burnish.parallel.mesh import Mesh

T = TypeVar("T")


class _Root(nn.Module):
    """The heads are used outside the network's own forward, so FSDP's root must span the whole computation."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, compute: Callable[[], T]) -> T:
        return compute()


def travels_narrow(network: Any, hardware: Hardware) -> bool:
    """Layers travel in 16 bits, except that a CPU's LayerNorm refuses such weights beside float32 states."""
    return hardware.device.type != "cpu" or not any(isinstance(module, nn.LayerNorm) for module in network.modules())


def check_separate_experts(network: Any) -> None:
    """Where each expert is a module, the ranks get gradients for different weights, and would sum unlike ones."""
    if hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        return
    for name, module in network.named_modules():
        are_experts = isinstance(module, nn.ModuleList | nn.ModuleDict) and "expert" in name.rpartition(".")[2]
        if are_experts and any(weight.requires_grad for weight in module.parameters()):
            raise InputError(
                f"parallel.shard: {name} has a module for each expert, whose gradients PyTorch {torch.__version__} "
                "cannot shard. Upgrade to PyTorch 2.13, or set parallel.shard=optimizer."
            )


class Sharding:
    """`add` each layer as it is loaded, and then `finish`."""

    def __init__(self, network: Any, mesh: Mesh, hardware: Hardware, *, full: bool, offload: bool) -> None:
        device = hardware.device.type
        self._options: dict[str, Any] = {
            "mesh": mesh.device_mesh(device, "data"),
            "offload_policy": CPUOffloadPolicy(pin_memory=device == "cuda") if offload else OffloadPolicy(),
            "ignored_params": {weight for weight in network.parameters() if not weight.numel()},  # other stages'
        }
        dtype = hardware.dtype if travels_narrow(network, hardware) else None
        self._precision = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        self._layers: list[Any] = []
        self._full = full
        self.root: Any = _Root(network)

    def add(self, module: Any, *, is_layer: bool) -> None:
        """Anything else, such as a vision tower, never runs and so is never gathered."""
        fully_shard(module, mp_policy=self._precision, **self._options)
        self._layers += [module] * is_layer

    def finish(self, *, has_unused_weights: bool) -> None:
        """Under the model's own forward, one rank's tokens may miss an expert that another's reach."""
        fully_shard(self.root, reshard_after_forward=False, **self._options)
        self._keep_gathered(not self._full)
        self.root.set_reshard_after_backward(self._full)
        for module in (*self._layers, self.root):  # the loop has already divided by the whole step's counts
            module.set_force_sum_reduction_for_comms(True)
            module.set_gradient_divide_factor(1.0)
        if has_unused_weights and hasattr(self.root, "set_reduce_scatter_unused_params"):  # PyTorch 2.11 lacks it
            self.root.set_reduce_scatter_unused_params(True)

    def _keep_gathered(self, keep: bool) -> None:
        for layer in self._layers:
            layer.set_reshard_after_forward(not keep)

    @torch.no_grad()
    def gathered(self, compute: Callable[[], T]) -> T:
        """Gathers the weights once. Inside `compute` the ranks need not keep step."""
        results: list[T] = []  # kept from FSDP, which would search them for tensors

        def run() -> None:
            for layer in self._layers:
                layer.unshard()
            results.append(compute())

        self._keep_gathered(True)
        self.root(run)
        self._keep_gathered(not self._full)
        self.release()
        return results[0]

    def release(self) -> None:
        for module in (*self._layers, self.root):
            module.reshard()
