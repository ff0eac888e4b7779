"""Real vLLM: `VLLM_PYTHON=its/bin/python scripts/test -m vllm`. SmolLM2-135M-Instruct must have been downloaded."""

import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import hf_hub_download

import burnish
from burnish import BurnishError
from burnish.config.loading import load_config
from burnish.model.networks import stored_buffers
from burnish.rollout.worker import BuiltinEngine
from burnish.sampling.vllm_engine import VllmEngine, _Process
from burnish.sampling.weight_sync import StaleWeights, Version, publish, tensors_of

from support import tiny
from support.jobs import column
from support.model_folders import with_new_tokens, with_router_bias

WIDE = {"hidden_size": 128, "head_dim": 64}  # vLLM's kernels take no smaller heads


@pytest.fixture
def smol():
    model = str(Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")).parent)
    rollout = {
        "engine": "vllm",
        "python": os.environ.get("VLLM_PYTHON", sys.executable),
        "group_size": 4,
        "max_new_tokens": 8,
    }
    keys = {"model": model, "data": "task:word_problems", "eval_data": None}
    return keys | {
        "reward": f"{tiny.__file__}:checksum",
        "steps": 5,
        "batch_size": 1,
        "optim.lr": 1e-4,
        "precision": "fp32",
        "rollout": rollout,
    }


@pytest.mark.vllm
@pytest.mark.parametrize(
    "changes",
    [
        {"rollout.workers": 1},
        {"rollout": {"temperature": 0.7, "top_p": 0.8, "stop": "."}},
        {"lora": {"rank": 4}, "optim.lr": 1e-3, "steps": 3},
    ],
    ids=["on a producer", "tempered", "lora"],
)
def test_vllm_agrees_with_the_trainer_after_every_update(smol, changes):
    before = temporary_copies()
    outcome = burnish.train(smol, **changes)
    print(column(outcome, "logprob_gap"))
    assert all(0 < gap < 1e-3 for gap in column(outcome, "logprob_gap"))
    assert all(column(outcome, "grad_norm")[:2])
    deadline = time.monotonic() + 30
    while temporary_copies() - before:
        assert time.monotonic() < deadline, "the sampler's copy of the weights was left behind"
        time.sleep(0.1)


def temporary_copies():
    return set(Path(tempfile.gettempdir()).glob("burnish-vllm-*"))


@pytest.mark.vllm
@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
def test_with_updates_turned_off_the_check_stops_the_run(smol, monkeypatch, lora):
    real = _Process.call
    monkeypatch.setattr(_Process, "call", lambda *given: None if is_update(*given[1:]) else real(*given))
    with pytest.raises(BurnishError, match=r"weights of step 1: the checksum of .* differs, and its log-probs differ"):
        burnish.train(smol, lora=lora, optim={"lr": 1e-3})


def is_update(name, *arguments):
    return name == "reload" or (name == "use_adapter" and arguments[1] > 1)


def gemma_2(folder):
    """vLLM's class has no output layer of its own."""
    return tiny.make_model(folder, "capped", **WIDE, query_pre_attn_scalar=64, sliding_window=128)


@pytest.mark.vllm
@pytest.mark.parametrize("make", [gemma_2, with_router_bias])
def test_vllm_agrees_on_other_architectures(tmp_path, smol, make):
    outcome = burnish.train(smol, model=make(tmp_path / "model"), data=[{"prompt": "Count: "}], steps=3)
    assert all(0 < gap < 1e-3 for gap in column(outcome, "logprob_gap"))
    assert all(column(outcome, "grad_norm"))


@pytest.mark.vllm
def test_in_16_bits_a_tensor_that_vllm_holds_in_float32_passes_the_check(tmp_path, smol, monkeypatch):
    monkeypatch.setattr("burnish.model.hardware._is_fast", lambda *_: True)
    real, checked = VllmEngine.checksums, {}
    monkeypatch.setattr(VllmEngine, "checksums", lambda *given: checked.update(real(*given)) or checked)
    burnish.train(
        smol, model=with_router_bias(tmp_path / "model"), data=[{"prompt": "Count: "}], steps=2, precision="bf16"
    )
    assert "model.layers.0.mlp.gate.e_score_correction_bias" in checked


def test_a_producer_takes_stored_buffers_and_is_stopped_without_them(tmp_path):
    path = with_router_bias(tmp_path / "model")
    buckets, trainer = [], tiny.load(path, dtype=torch.bfloat16)
    version = publish(trainer, 0, np.arange(1, 40), buckets.append)
    config = load_config({"model": path, "data": "none"})
    sampler = BuiltinEngine(config.rollout, trainer.info, None, trainer.hardware, 64)
    sampler.load(map(tensors_of, buckets))
    buffers = stored_buffers(sampler._model.network)
    for buffer in buffers.values():
        buffer.zero_()
    with pytest.raises(StaleWeights, match=r"checksum of \S+e_score_correction_bias differs"):
        version.verify(sampler.checksums(buffers), sampler.logprobs(version.probe), exact=False)
    sampler.load(map(tensors_of, buckets))
    assert buffers.keys() <= version.checksums.keys()
    assert version.verify(sampler.checksums(version.checksums), sampler.logprobs(version.probe), exact=False) > 0


def test_in_16_bits_a_large_gap_at_one_token_is_rounding_and_a_small_one_at_all_is_not():
    version = Version(0, [], {}, list(range(32)), [-1.0] * 31)
    assert version.verify({}, [-1.05] * 30 + [-2.5], exact=False) == 1.5
    for wrong in ([-1.4] * 31, [-1.0] * 30 + [np.nan]):
        with pytest.raises(StaleWeights, match="log-probs differ"):
            version.verify({}, wrong, exact=False)


@pytest.mark.vllm
def test_vllm_goes_beyond_the_declared_context_on_two_ranks(tmp_path, smol):
    model = tiny.make_model(tmp_path / "short", **WIDE, max_position_embeddings=32)
    keys = {"model": model, "data": [{"prompt": "Count: " * 6}], "max_length": 128, "steps": 2}
    outcome = burnish.train(smol, **keys, rollout={"allow_long": True, "tensor": 2})
    assert all(0 < gap < 1e-3 for gap in column(outcome, "logprob_gap"))


@pytest.mark.vllm
def test_every_rank_samples_its_share_with_a_vllm_of_its_own(tmp_path, grpo):
    rollout = {"engine": "vllm", "python": os.environ.get("VLLM_PYTHON", sys.executable)}
    keys = grpo | {"model": tiny.make_model(tmp_path / "model", **WIDE), "steps": 2, "batch_size": 3}
    outcome = burnish.train(keys, rollout=rollout, parallel={"data": 2, "shard": "full"})
    assert all(gap < 1e-3 for gap in column(outcome, "logprob_gap")) and all(column(outcome, "grad_norm"))
    trace = Path("run/trace.json").read_text()
    assert '"sampler 0"' in trace and '"sampler 1"' in trace


def test_what_vllm_cannot_do_is_refused_before_loading(grpo, cli):
    vllm = grpo | {"rollout.engine": "vllm"}
    assert "is not a program" in cli("check", vllm, "rollout.python=no/python").err
    done = cli("check", vllm, "max_length=900", "rollout.max_new_tokens=800")
    assert done.code == 2 and "rollout.allow_long=true" in done.err
    done = cli("check", vllm | {"model": tiny.make_model("grown", tokenizer=with_new_tokens()), "lora.rank": 2})
    assert done.code == 2 and "the rows of new tokens" in done.err
