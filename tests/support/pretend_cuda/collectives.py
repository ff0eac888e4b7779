"""NCCL's stand-in: Gloo, on host aliases of the device's tensors."""

import warnings
from functools import partial

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from support import pretend_cuda as device

_NAMES = "allreduce_ allgather_ _allgather_base_ reduce_scatter_ _reduce_scatter_base_ broadcast_ send recv_"
_NAMES += " allreduce_coalesced_ allgather_into_tensor_coalesced_ reduce_scatter_tensor_coalesced_"


def _collective(op, *arguments):
    originals = {}

    def alias(tensor):
        if not tensor.is_cuda or tensor.device.index != torch.cuda.current_device():
            raise RuntimeError(f"NCCL got a tensor on {tensor.device}")
        originals[id(own := device.host(tensor))] = tensor
        return own

    with torch._C._AutoDispatchBelowADInplaceOrView():
        result = op(*(aliases := device._map(alias, arguments)))
        work = result[-1] if isinstance(result, tuple) else result
        if op._opname not in ("send", "recv_"):
            dist.Work.unbox(work).wait()
    del aliases
    return device._map(lambda tensor: originals.get(id(tensor), tensor), result)


def install():
    device._libraries.append(library := torch.library.Library("c10d", "IMPL"))
    for name in _NAMES.split():
        with warnings.catch_warnings(action="ignore"):  # that this overrides a kernel
            library.impl(name, partial(_collective, getattr(torch.ops.c10d, name).default), "CUDA", allow_override=True)
    start = dist.init_process_group
    dist.init_process_group = lambda backend, **options: start(backend.replace("nccl", "gloo"), **options)
    c10d.Backend.default_device_backend_map["cuda"] = "gloo"
