"""The global random generators."""

import random
import zlib

import numpy as np
import torch


def seed_everything(seed: int, step: int | str) -> None:
    """Anew for each step, so that a resumed run, users' functions included, draws what an unbroken one would."""
    value = zlib.crc32(f"{seed}/{step}".encode())
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
