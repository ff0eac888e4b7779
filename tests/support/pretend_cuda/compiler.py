"""PyTorch's compiler without Inductor's kernels, which would take minutes. Its guards and what it saves are real."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from functools import cache
from unittest.mock import patch

import torch
from torch.nn.attention.flex_attention import flex_attention as attend

from burnish.model import flex_attention, fusion
from burnish.model.patches import probe


@contextmanager
def tracing(*, attention=True):
    """Yields how often each function has been compiled. Without `attention`, models load with the portable kernel."""
    compilations, partitioned = Counter(), torch._dynamo.lookup_backend("aot_eager_decomp_partition")

    @cache
    def compiled(function):
        def backend(graph, inputs):
            compilations[function.__name__] += 1
            return partitioned(graph, inputs)

        return torch.compile(function, fullgraph=True, backend=backend)

    with ExitStack() as patches:
        patches.enter_context(patch.dict("os.environ", TORCH_COMPILE_DISABLE="0"))
        patches.enter_context(patch.object(torch._dynamo.config._config["disable"], "default", False))  # all threads
        patches.enter_context(patch.object(fusion, "_compiled", compiled))
        patches.enter_context(patch.object(flex_attention, "_kernel", lambda: compiled(attend)))
        if not attention:
            real = probe._candidates
            patches.enter_context(patch.object(probe, "_candidates", lambda hardware: real(hardware)[1:]))
        torch._dynamo.reset()
        yield compilations
    torch._dynamo.reset()
