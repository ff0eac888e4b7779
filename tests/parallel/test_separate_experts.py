"""Sharding a module for each expert needs a call that the oldest PyTorch lacks."""

import pytest
from torch import nn
from torch.distributed.fsdp import FSDPModule

from burnish.errors import InputError
from burnish.parallel.sharding import check_separate_experts


def test_they_are_refused_where_they_train_and_pytorch_cannot_shard_them(monkeypatch):
    network = nn.ModuleDict({name: nn.ModuleList([nn.Linear(2, 2)]) for name in ("layers", "experts")})
    monkeypatch.setattr(FSDPModule, "set_reduce_scatter_unused_params", None, raising=False)
    check_separate_experts(network)
    monkeypatch.delattr(FSDPModule, "set_reduce_scatter_unused_params")
    with pytest.raises(InputError, match="experts has a module for each expert"):
        check_separate_experts(network)
    network.experts.requires_grad_(False)
    check_separate_experts(network)
