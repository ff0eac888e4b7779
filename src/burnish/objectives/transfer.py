"""Moving small tensors. A plain copy to or from a GPU waits until every kernel before it has run."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def sent(values: Any, device: torch.device, dtype: torch.dtype = torch.int64) -> Tensor:
    """Numbers from the host as a tensor, with no wait on CUDA."""
    return torch.as_tensor(values, dtype=dtype).to(device, non_blocking=device.type == "cuda")


def moved(records: Sequence[Mapping[str, Tensor]], device: torch.device) -> list[dict[str, Tensor]]:
    """The records on `device`, in one copy per name. What is there already stays as it is."""
    arrived = [dict(record) for record in records]
    alike: dict[tuple[str, torch.dtype, torch.device], list[dict[str, Tensor]]] = defaultdict(list)
    for record in arrived:
        for name, value in record.items():
            if value.device.type != device.type or device.index not in (None, value.device.index):
                alike[name, value.dtype, value.device].append(record)
    for (name, _, _), owners in alike.items():
        values = [record[name] for record in owners]
        parts = torch.cat([value.flatten() for value in values]).to(device).split([value.numel() for value in values])
        for record, value, part in zip(owners, values, parts, strict=True):
            record[name] = part.view(value.shape)
    return arrived


def on_host(tensors: list[Tensor]) -> list[Tensor]:
    """In one copy, since each copy waits for the device."""
    return list(torch.cat(tensors).cpu().split([len(tensor) for tensor in tensors])) if tensors else []
