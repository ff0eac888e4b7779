"""The reference equals the policy at step 1, in every precision and layout."""

from functools import partial

import pytest
import torch

import burnish
from burnish.model import hardware
from burnish.objectives.terms import Outputs
from burnish.parallel.launcher import launch

from support import tiny
from support.jobs import loaded
from support.layouts import LAYOUTS, PRELOAD, SHAPE, ranks_of, run_all


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_the_reference_equals_the_policy_at_step_1_in_16_bits(offline, grpo, monkeypatch, precision):
    monkeypatch.setattr("burnish.model.hardware._is_fast", lambda *_: True)
    keys = {"precision": precision, "steps": 1, "optim.loss_scale.initial": 1}
    for budget in (20, 100, None):
        outcome = burnish.train(
            offline | keys, method="dpo", batch_size=12, micro_tokens=budget, output=f"dpo-{budget}"
        )
        assert outcome.metrics[0]["margin"] == 0, budget
    assert burnish.train(grpo | keys, kl=0.1).metrics[0]["kl"] == 0


@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_every_architectures_reference_rounds_as_its_policy(offline, model_of, monkeypatch, architecture):
    monkeypatch.setattr("burnish.model.hardware._is_fast", lambda *_: True)
    job = loaded(offline, model=model_of(architecture), method="dpo", precision="bf16")
    reference = job.algorithm.reference.model
    models, sequences = (job.policy.model, reference), tiny.branching_sequences()
    assert torch.equal(*(torch.cat([r.logprobs for r in own.infer(sequences, Outputs(), 999)]) for own in models))
    assert torch.bfloat16 in {weight.dtype for weight in reference.network.parameters()}


def in_any_precision(runs):
    hardware._is_fast = lambda *_: True
    return run_all(runs)


@pytest.mark.matrix
@pytest.mark.parametrize("layout", LAYOUTS)
def test_the_reference_equals_the_policy_under_every_layout(offline, grpo, layout):
    shared = {"model": tiny.make_model("model", **SHAPE), "steps": 1, "parallel": LAYOUTS[layout]}
    dpo = offline | shared | {"method": "dpo"}
    cases = {"dpo": dpo, "lora": dpo | {"lora": {"rank": 2}}}
    # A sample's rounding depends on its micro-batch, and the two models' may differ. So each sample is alone.
    cases["grpo"] = grpo | shared | {"kl": 0.1, "micro_tokens": 1}
    cases["frugal"] = dpo | {"recompute": True, "parallel": LAYOUTS[layout] | {"offload": ["idle"]}}
    precisions = {"fp32": {}, "bf16": {}, "fp16": {"optim.loss_scale.initial": 1}}
    runs = {
        f"{name}-{precision}": keys | own | {"precision": precision, "output": f"{name}-{precision}"}
        for name, keys in cases.items()
        for precision, own in precisions.items()
    }
    outcomes = launch(partial(in_any_precision, runs), ranks_of(layout), "cpu", 600, PRELOAD)
    gaps = {name: outcome.metrics[0]["kl" if "grpo" in name else "margin"] for name, outcome in outcomes.items()}
    assert gaps == dict.fromkeys(runs, 0)
