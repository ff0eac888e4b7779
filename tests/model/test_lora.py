import json
import math
from pathlib import Path

import peft
import pytest
import torch
import transformers
from pytest import approx
from torch.testing import assert_close

import burnish
from burnish import InputError
from burnish.model import loading
from burnish.objectives.terms import Outputs

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import backward, loaded

IDS = torch.tensor([[1, 40, 50, 60, 70]])


@pytest.fixture
def adapter(offline):
    return burnish.train(offline, method="sft", lora={"rank": 4, "alpha": 16}, optim={"lr": 3e-2}, output="sft").model


def logits(path):
    return transformers.AutoModelForCausalLM.from_pretrained(path)(IDS).logits


@pytest.mark.parametrize(("architecture", "targets"), [("llama", ["q_proj", "v_proj"]), ("gpt2", None)])
def test_peft_loads_the_adapter_and_a_merged_export_equals_it(offline, cli, model_of, architecture, targets):
    base, lora = model_of(architecture), {"rank": 2, "alpha": 6, "targets": targets}
    outcome = burnish.train(offline, model=base, method="sft", lora=lora, optim={"lr": 3e-2})
    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(outcome.model)
    settings = loaded.peft_config["default"]
    assert (settings.r, settings.lora_alpha) == (2, 6)
    assert not targets or settings.target_modules == set(targets)
    assert cli("export", "--merge", "run", "merged").code == cli("export", "run", "apart").code == 0
    tiny.assert_identical(Path("apart"), outcome.model)
    assert not Path("merged/adapter_config.json").exists()
    assert_close(logits("merged"), loaded(IDS).logits, atol=1e-4, rtol=1e-4)
    assert (logits("merged") - logits(base)).abs().max() > 0.1


def test_adapter_gradients_equal_the_plain_paths(offline, adapter):
    found = []
    for forward in ("auto", "plain"):
        run = loaded(offline, model=adapter, method="sft", lora={}, forward=forward)
        assert (run.policy.model.backend is None) == (forward == "plain")
        backward(run, 100)
        found.append(tiny.gradients(run.policy.model.network))
    assert all("lora_" in name for name in found[0])
    assert_close(*found, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("lora", [{}, None], ids=["continued", "merged"])
def test_the_reference_is_the_starting_adapter(offline, grpo, adapter, lora, monkeypatch):
    real, loads = loading.pretrained_network, []
    monkeypatch.setattr(loading, "pretrained_network", lambda *given: loads.append(1) or real(*given))
    keys = offline | {"model": adapter, "method": "dpo", "lora": lora, "steps": 10, "optim.lr": 1e-2}
    assert burnish.train(keys).metrics[0]["loss"] == approx(math.log(2), abs=1e-5)
    assert len(loads) == (1 if lora is not None else 2)

    resumed, sequences = loaded(keys, Path("run/checkpoints/step-10")), tiny.branching_sequences()
    models = (tiny.load(adapter), resumed.algorithm.reference.model, resumed.policy.model)
    start, reference, policy = (torch.cat([r.logprobs for r in m.infer(sequences, Outputs(), 999)]) for m in models)
    assert_close(reference, start, atol=1e-4, rtol=0)
    assert (policy - start).abs().max() > 0.1

    outcome = burnish.train(grpo, model=adapter, lora=lora, kl=0.1, optim={"lr": 1e-2}, output="grpo")
    assert outcome.metrics[0]["kl"] < 1e-8 < 1e-4 < outcome.metrics[2]["kl"]
    assert max(line["logprob_gap"] for line in outcome.metrics) < 1e-3


def test_dropout_acts_in_the_training_pass_only(offline, grpo, adapter):
    keys = offline | {"model": adapter, "method": "sft", "eval_data": offline["data"], "steps": 1}
    off, on = (burnish.train(keys, lora={"dropout": rate}, output=f"run-{rate}") for rate in (0, 0.5))
    assert off.evaluations[0] == on.evaluations[0]
    assert off.metrics[0]["loss"] != approx(on.metrics[0]["loss"], rel=1e-3)

    keys = grpo | {"model": adapter, "lora": {"dropout": 0.5}, "kl": 0.1}
    assert max(line["logprob_gap"] for line in burnish.train(keys, output="unbroken").metrics) < 1e-3
    interrupt(keys, 1)
    burnish.train(keys)
    assert_same_run("unbroken", "run")


def test_a_group_in_pieces_meets_the_same_dropout_twice(offline, adapter, monkeypatch):
    run = loaded(offline, model=adapter, method="rrhf", lora={"dropout": 0.5}, batch_size=1)
    real, seen = run.policy.model.run, []
    monkeypatch.setattr(run.policy.model, "run", lambda *given: seen.append(real(*given)) or seen[-1])
    backward(run, 1)
    values = [results[0].logprobs.detach() for results in seen]
    assert len(values) == 6
    assert_close(values[:3], values[3:])


def test_what_cannot_work_is_refused_by_name(offline, adapter, llama):
    keys = offline | {"method": "sft"}
    with pytest.raises(InputError, match=r"no layer 'v_prj'\. Did you mean 'v_proj'"):
        burnish.train(keys, lora={"targets": ["q_proj", "v_prj"]})
    with pytest.raises(InputError, match="adapter to train further has 4"):
        burnish.train(keys, model=adapter, lora={"rank": 8})
    base = transformers.AutoModelForCausalLM.from_pretrained(llama)
    peft.get_peft_model(base, peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)).save_pretrained(
        "prefix"
    )
    with pytest.raises(InputError, match="PREFIX_TUNING"):
        burnish.train(keys, model="prefix")


def test_a_dora_adapter_from_peft_is_trained_further(offline, cli, llama):
    settings = peft.LoraConfig(target_modules=["q_proj", "up_proj"], use_dora=True, init_lora_weights=False)
    theirs = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), settings)
    theirs.save_pretrained("dora")
    theirs.merge_and_unload().save_pretrained("merged")
    expected = json.loads(cli("eval", offline | {"method": "sft", "model": "merged", "tokenizer": llama}).out)["loss"]
    outcome = burnish.train(offline, method="sft", model="dora", lora={}, eval_data=offline["data"])
    assert outcome.evaluations[1]["loss"] < outcome.evaluations[0]["loss"] == approx(expected, rel=1e-5)
    assert json.loads((outcome.model / "adapter_config.json").read_text())["use_dora"]


def test_an_adapter_on_a_tied_layer_is_refused(offline, model_of):
    with pytest.raises(InputError, match="one matrix"):
        burnish.train(offline, method="sft", model=model_of("qwen2"), lora={"targets": ["q_proj", "lm_head"]})
