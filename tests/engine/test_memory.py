"""Precision, and what the run says when memory is short."""

import json
from pathlib import Path

import pytest
import torch
import transformers
from pytest import approx

import burnish
from burnish import BurnishError
from burnish.config.loading import load_config
from burnish.config.sections import LossScale
from burnish.engine.optimizer import LossScaler
from burnish.training.job import Job

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import column


def test_the_loss_scale_halves_and_doubles_within_its_bounds():
    scale, seen = LossScaler(LossScale(initial=8, min=3, max=10, growth_interval=2), 8), []
    for overflowed in (True, True, False, False, False, True, False, False, False, False):
        scale.update(overflowed=overflowed)
        seen.append(scale.value)
    assert seen == [4, 3, 3, 6, 6, 3, 3, 6, 6, 10]


def test_fp16_skips_overflows_with_one_scale_per_optimizer_and_resumes(grpo, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_amx_fp16_supported", lambda: True)
    keys = grpo | {"method": "ppo", "precision": "fp16", "steps": 14, "batch_size": 1, "rollout.max_new_tokens": 2}
    keys |= {"optim.loss_scale": {"initial": 2**24, "growth_interval": 3}, "critic.optim.loss_scale": {"initial": 64}}
    outcome = burnish.train(keys, output="unbroken")
    first = column(outcome, "skipped").index(0)
    assert first > 5, "more overflows than the non-finite steps that end a run"
    assert column(outcome, "loss_scale")[: first + 1] == [2 ** (24 - n) for n in range(first + 1)]
    assert set(column(outcome, "critic_loss_scale")) == {64}
    interrupt(keys, 4)
    burnish.train(keys)
    assert_same_run("unbroken", "run")


def test_the_loss_scale_is_taken_out_of_the_gradient(offline, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_amx_fp16_supported", lambda: True)
    keys = offline | {"method": "rrhf", "steps": 1, "micro_tokens": 20}
    half = burnish.train(keys, precision="fp16", optim={"loss_scale": {"initial": 256}})
    assert column(half, "grad_norm") == approx(column(burnish.train(keys, output="exact"), "grad_norm"), rel=0.02)


def test_settings_for_a_gpu_say_that_a_cpu_gains_nothing(offline, cli):
    done = cli("check", offline | {"method": "dpo", "tf32": True, "parallel.offload": "[optimizer,idle]"})
    assert done.code == 0 and done.err.count("changes nothing in this run") == 2


def test_the_result_and_exports_may_be_in_16_bits_while_checkpoints_stay_exact(offline, cli):
    outcome = burnish.train(offline, method="sft", save_precision="bf16")
    exact = tiny.weights(Path("run/checkpoints/step-3/model"))
    assert cli("export", "--precision", "fp16", "run", "half").code == 0
    for folder, dtype in ((outcome.model, torch.bfloat16), (Path("half"), torch.float16)):
        torch.testing.assert_close(tiny.weights(folder), {n: v.to(dtype) for n, v in exact.items()}, rtol=0, atol=0)
        assert transformers.AutoModelForCausalLM.from_pretrained(folder).dtype == dtype
    assert {value.dtype for value in exact.values()} == {torch.float32}


@pytest.fixture
def large(offline, llama):
    """The shape of a 7B Llama, with no weights."""
    Path("large.json").write_text(json.dumps({"model_type": "llama", "vocab_size": 32000}))
    return offline | {"method": "pretrain", "model": "large.json", "tokenizer": llama}


@pytest.mark.parametrize(
    ("layout", "per_parameter"),
    [
        ({}, 16),
        ({"data": 8, "shard": "optimizer"}, 9),
        ({"data": 8, "shard": "full"}, 2),
        ({"tensor": 8}, 2),
        ({"tensor": 2, "pipeline": 2}, 4),
    ],
)
def test_the_estimate_divides_the_state_as_the_layout_does(large, layout, per_parameter):
    estimate = Job(load_config(large, keys={"parallel": layout})).plan.memory
    assert estimate.weights + estimate.optimizer == approx(6.738e9 * per_parameter, rel=0.01)


def test_check_and_an_out_of_memory_error_give_the_same_advice(large, offline, cli, monkeypatch):
    monkeypatch.setattr("burnish.model.hardware.Hardware.memory", 2**35)
    report = cli("check", large).out
    assert "It does not fit in 32.0 GiB. For the gradients and optimizer (75.3 GiB), try more devices" in report
    assert "It fits" in cli("check", offline | {"method": "sft"}).out
    with pytest.raises(BurnishError, match=r"Memory ran out. For the activations .* recompute=true or micro_tokens="):
        burnish.train(offline, method="sft", objective=lambda _: torch.empty(2**60, dtype=torch.uint8))


@pytest.mark.parametrize(
    ("membership", "limits"),
    [
        ("0::/", {"memory.max": 2**26}),
        ("0::/job/step", {"job/step/memory.max": "max", "job/memory.max": 2**26, "other/memory.max": 1}),
        ("5:cpu:/other\n4:memory:/docker/abc\n0::/", {"memory/memory.limit_in_bytes": 2**26}),
    ],
)
def test_check_respects_a_containers_memory_limit(offline, cli, tmp_path, monkeypatch, membership, limits):
    monkeypatch.setattr("burnish.model.hardware._CGROUPS", tmp_path)
    monkeypatch.setattr("burnish.model.hardware._MEMBERSHIP", tmp_path / "cgroup")
    (tmp_path / "cgroup").write_text(f"{membership}\n")
    assert "It fits" in cli("check", offline | {"method": "sft"}).out
    for name, limit in limits.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{limit}\n")
    assert "It does not fit in 0.1 GiB" in cli("check", offline | {"method": "sft"}).out
