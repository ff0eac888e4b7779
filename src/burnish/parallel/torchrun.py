"""The process group of a job that torchrun started. A script may run several jobs, one after another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from itertools import count

import torch.distributed as dist

from burnish.parallel.mesh import process_group

_jobs = count()
_groups: list[object] = []  # that were made here


def needs_torchrun_group() -> bool:
    """Not if the caller has made a group. One that a failed job left is no such group."""
    return "TORCHELASTIC_RUN_ID" in os.environ and (not dist.is_initialized() or dist.group.WORLD in _groups)


@contextmanager
def torchrun_group(device_type: str, timeout: float) -> Iterator[None]:
    if dist.is_initialized():
        dist.destroy_process_group()
    store, rank, world_size = _rendezvous()
    store.set_timeout(timedelta(seconds=timeout))
    # The store outlives a job and a restart. Under the same keys, ranks would find addresses that are gone.
    keys = dist.PrefixStore(f"burnish/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_jobs)}", store)
    local_rank = int(os.environ["LOCAL_RANK"])
    with process_group(device_type, local_rank, timeout, store=keys, rank=rank, world_size=world_size):
        _groups[:] = [dist.group.WORLD]
        yield
        _groups.clear()


@cache
def _rendezvous() -> tuple[dist.Store, int, int]:
    return next(dist.rendezvous("env://"))
