"""The machine's own limits: `limits.py` prints its matrix throughput and its memory bandwidth."""

import json
import time
from collections.abc import Callable

import torch

SECONDS = 2


def rate(work: float, action: Callable[[], object]) -> float:
    """Sustained and not the best moment's, since a phase lasts seconds too."""
    action()
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < SECONDS:
        action()
        count += 1
    return work * count / (time.perf_counter() - start)


if __name__ == "__main__":
    left, right, product = torch.randn(3, 2048, 2048)
    far_beyond_the_cache = torch.ones(2**27)
    flops = rate(2 * 2048**3, lambda: torch.mm(left, right, out=product))
    print(json.dumps({"flops": flops, "bytes": rate(far_beyond_the_cache.nbytes, far_beyond_the_cache.sum)}))
