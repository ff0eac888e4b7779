"""The global random generators."""

import random
import zlib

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
