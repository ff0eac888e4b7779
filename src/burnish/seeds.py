"""The global random generators."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_of(seed: int, step: int | str) -> int:
    return zlib.crc32(f"{seed}/{step}".encode())


def seed_everything(seed: int, step: int | str) -> None:
    """Anew for each step, so that a resumed run, users' functions included, draws what an unbroken one would."""
    value = seed_of(seed, step)
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)


@contextmanager
def kept_generators() -> Iterator[None]:
    """Around code that draws from Python's and NumPy's in an order that depends on timing."""
    states = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
