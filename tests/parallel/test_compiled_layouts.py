"""The layers are compiled where ranks divide the weights, once for all layers, and give one process's results."""

from functools import cache, partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import burnish
from burnish.model import fusion
from burnish.model.kernels import library
from burnish.parallel.launcher import launch
from burnish.sampling import weights

from support import tiny
from support.layouts import LAYOUTS, PRELOAD, assert_same_curve


def train_as_on_cuda(runs):
    """Each run's outcome, and how often each function was compiled for it."""
    library._library, weights.can_pack, fusion._DEVICES, found = lambda: None, lambda _: False, ("cpu",), {}
    for name, keys in runs.items():
        torch._dynamo.reset()
        counters = {}

        def compiled(function, counters=counters):
            counters[function.__name__] = counter = CompileCounterWithBackend("aot_eager")
            return torch.compile(function, fullgraph=True, backend=counter)

        fusion._compiled = cache(compiled)
        outcome = burnish.train(keys, output=name, parallel=LAYOUTS[name])
        assert not fusion._failed
        found[name] = outcome, {function: counter.frame_count for function, counter in counters.items()}
    return found


@pytest.mark.matrix
def test_sharded_and_split_layers_are_compiled_with_and_without_gradients(offline, tmp_path):
    model = tiny.make_model(tmp_path / "model", num_hidden_layers=4, attention_bias=True, mlp_bias=True)
    keys = offline | {"method": "dpo", "model": model, "optim.eps": 1e-5, "steps": 2}
    runs = {"shard-full": keys, "tensor2-sequence": keys | {"recompute": True}}
    found, alone = launch(partial(train_as_on_cuda, runs), 2, "cpu", 300, PRELOAD), burnish.train(keys)
    halves, quarters = ("_before_attention", "_after_attention"), ("_fused_norm", "_heads", "_feed_forward")
    for (outcome, counts), functions in zip(found.values(), (halves, quarters), strict=True):
        assert [counts[function] for function in functions] == [2] * len(functions), counts
        assert_same_curve(outcome, alone)
