"""Whole runs on models with recurrent layers."""

import pytest
import torch

import burnish
from burnish.config.layout import Parallel
from burnish.model.memory import MemoryEstimate
from burnish.objectives.terms import Outputs

from support import tiny
from support.hybrids import make_hybrid, needs_fast_tiers


def test_a_family_with_no_classifier_in_transformers_trains_a_reward_model_that_grpo_uses(tmp_path, offline, grpo):
    path = make_hybrid(tmp_path / "lfm2", "lfm2")
    burnish.train(**offline | {"method": "reward", "model": path, "steps": 1, "output": "judge"})
    outcome = burnish.train(**grpo | {"model": path, "reward": "model:judge/model", "steps": 2})
    assert all(line["logprob_gap"] < 1e-4 and line["grad_norm"] > 0 for line in outcome.metrics)


@pytest.mark.parametrize("has_kernels", [True, False])
def test_check_names_the_tier_that_the_run_takes(tmp_path, offline, cli, monkeypatch, has_kernels):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    path, precision = make_hybrid(tmp_path / "lfm2", "lfm2"), "fp32" if has_kernels else "bf16"
    [kind] = tiny.load(path, dtype=torch.float32 if has_kernels else torch.bfloat16).recurrence.kinds.values()
    described = cli("check", offline | {"method": "sft", "model": path, "precision": precision}).out
    cost = ", with recurrent layers once for each branch" if kind.tier == "general" else ""
    assert f"model: the tree forward{cost}; the conv layers take the {kind.tier} tier\n" in described


def test_every_adapter_of_a_mamba_learns(model_of):
    model = tiny.load(model_of("recurrent"), **{"lora.rank": 2})
    sum(result.logprobs.sum() for result in model.run(tiny.branching_sequences(), Outputs())).backward()
    gradients = [weight.grad for name, weight in model.trainable().items() if "lora_B" in name]
    assert gradients and all(gradient is not None and gradient.any() for gradient in gradients)


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "granitemoehybrid"])
@needs_fast_tiers
def test_the_memory_estimate_is_near_what_a_token_keeps(tmp_path, name):
    model, storages = tiny.load(make_hybrid(tmp_path / name, name)), {}
    tree = model.tree_of(tiny.branching_sequences(scale=20), Outputs())

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    inputs = model.tensor(tree.ids), model.tensor(tree.positions), model.backend(tree, model.hardware.device)
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        hidden = model.hidden_states(*inputs, mixing=model.mixing_over(tree))
    estimate = MemoryEstimate.of(model.info, model.hardware, Parallel()).activations_per_token
    assert 0.6 < sum(storages.values()) / len(hidden) / estimate < 1.5
