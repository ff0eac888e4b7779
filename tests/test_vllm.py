"""Real vLLM: `VLLM_PYTHON=its/bin/python scripts/test -m vllm`. SmolLM2-135M-Instruct must have been downloaded."""

import os
import sys
from pathlib import Path

import pytest
import tiny
from huggingface_hub import hf_hub_download
from test_grpo import column

import burnish
from burnish import BurnishError
from burnish.rollout.vllm_engine import VllmEngine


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
    outcome = burnish.train(smol, **changes)
    print(column(outcome, "logprob_gap"))
    assert all(0 < gap < 1e-3 for gap in column(outcome, "logprob_gap"))
    assert all(column(outcome, "grad_norm")[:2])


@pytest.mark.vllm
def test_with_updates_turned_off_the_check_stops_the_run(smol, monkeypatch):
    real = VllmEngine.load
    monkeypatch.setattr(VllmEngine, "load", lambda engine, buckets: engine._loads or real(engine, buckets))
    with pytest.raises(BurnishError, match=r"weights of step 1: the checksum of .* differs, and its log-probs differ"):
        burnish.train(smol)


@pytest.mark.vllm
def test_vllm_goes_beyond_the_declared_context_on_two_ranks(tmp_path, smol):
    model = tiny.make_model(tmp_path / "short", hidden_size=128, head_dim=64, max_position_embeddings=32)
    keys = {"model": model, "data": [{"prompt": "Count: " * 6}], "max_length": 128, "steps": 2}
    outcome = burnish.train(smol, **keys, rollout={"allow_long": True, "tensor": 2})
    assert all(0 < gap < 1e-3 for gap in column(outcome, "logprob_gap"))


def test_what_vllm_cannot_do_is_refused_before_loading(grpo, cli):
    vllm = grpo | {"rollout.engine": "vllm"}
    assert "is not a program" in cli("check", vllm, "rollout.python=no/python").err
    done = cli("check", vllm, "max_length=900", "rollout.max_new_tokens=800")
    assert done.code == 2 and "rollout.allow_long=true" in done.err
