"""How colocated samplers divide a request. The built-in sampler stands in for vLLM, which `-m vllm` tests."""

import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

import burnish
from burnish.parallel.launcher import launch
from burnish.rollout import worker

from support import tiny
from support.layouts import PRELOAD


def train_colocated(keys):
    with patch.object(worker, "VllmEngine", worker.BuiltinEngine):
        return burnish.train(keys, rollout={"engine": "vllm", "python": sys.executable})


@pytest.mark.parametrize("ranks", [1, 2])
def test_every_rank_samples_its_share_of_what_one_process_would(grpo, ranks):
    keys = grpo | {"steps": 2, "batch_size": 3, "optim.eps": 1e-5}
    train = partial(train_colocated, keys | {"parallel.data": ranks})
    outcomes = train() if ranks == 1 else launch(train, ranks, "cpu", 120, PRELOAD), burnish.train(keys, output="own")
    ours, theirs = ([line["reward"] for line in tiny.read_jsonl(o.output / "samples.jsonl")] for o in outcomes)
    assert ours == theirs and len(set(ours)) > 1
    assert ('"sampler 1"' in Path("run/trace.json").read_text()) == (ranks == 2)
