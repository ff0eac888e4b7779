"""QLoRA beside PEFT with bitsandbytes, and frozen models in 4 bits."""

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
from burnish.model.quantization import _import_bitsandbytes, packed_weights

from support import tiny
from support.interruptions import interrupt
from support.jobs import backward, batch_of, column, loaded, sequences_of
from support.model_folders import IDS, Causal

QLORA = {"lora": {"rank": 2}, "quantize": "nf4", "optim.lr": 1e-2}


def in_4_bits(base, adapter=None):
    """As users of Transformers and PEFT load it."""
    _import_bitsandbytes()
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    network = Causal.from_pretrained(base, quantization_config=settings, dtype=torch.float32, device_map="cpu")
    for module in network.modules():
        module.support_avx512bf16_for_cpu = False  # or a pass in eval mode repacks the weights, and loses gradients
    return peft.PeftModel.from_pretrained(network, adapter, is_trainable=True).eval() if adapter else network


def cross_entropy(results):
    return {"loss": burnish.Term(-sum(result.logprobs.sum() for result in results), "token", 1.0)}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "biased", "alibi"])
def test_loss_and_gradients_are_those_of_peft_with_bitsandbytes_also_after_sampling(offline, model_of, architecture):
    base = model_of(architecture)
    adapter = burnish.train(offline | QLORA, model=base, method="sft", steps=1).model
    run = loaded(offline | QLORA, model=adapter, method="sft", output="next")
    model, theirs, batch = run.policy.model, in_4_bits(base, adapter), batch_of(run)
    assert (model.backend is None) == (architecture == "alibi")
    expected = -torch.cat([tiny.logprobs_by_hand(theirs, sequence)[1] for sequence in sequences_of(batch)]).mean()
    expected.backward()
    gradients = tiny.gradients(theirs.get_base_model())
    assert all(gradient.any() for gradient in gradients.values())
    assert backward(run, batch=batch)["loss"] == approx(expected.item(), abs=1e-5)
    assert_close(tiny.gradients(model.network), gradients, atol=1e-5, rtol=1e-4)

    engine = burnish.Engine(model=adapter, lora={}, quantize="nf4", device="cpu", precision="fp32")
    engine.sample(["Why?"], group_size=2, max_new_tokens=3)
    engine.forward_backward(batch.groups, cross_entropy)
    assert_close(tiny.gradients(engine._engine.model.network), gradients, atol=1e-5, rtol=1e-4)


def test_the_sampler_and_the_reference_read_the_same_4_bits(grpo):
    outcome = burnish.train(grpo | QLORA, kl=0.1, steps=2)
    assert max(column(outcome, "logprob_gap")) < 1e-3
    first, second = column(outcome, "kl")
    assert first == approx(0, abs=1e-5) and second != approx(0, abs=1e-5)


@pytest.mark.matrix
@pytest.mark.parametrize("lora", [{"rank": 2}, None], ids=["qlora", "reference"])
def test_a_rollout_worker_samples_from_the_trainers_weights(grpo, lora):
    outcome = burnish.train(grpo | QLORA, lora=lora, kl=0.1, steps=2, rollout={"workers": 1})
    assert max(column(outcome, "logprob_gap")) < 1e-3


@pytest.mark.parametrize("method", ["pretrain", "rrhf", "stable_alignment", "kto", "distill", "ppo"])
def test_every_other_method_trains_on_a_quantised_base_in_16_bits(offline, grpo, llama, monkeypatch, method):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: True)
    pairs = [{"prompt": f"Is {n} big?", "chosen": "yes", "rejected": "no"} for n in range(4)]
    keys = {"ppo": grpo | {"critic.model": "policy"}, "distill": offline | {"teacher": llama}}
    keys["kto"] = offline | {"data": pairs}
    run = loaded(keys.get(method, offline) | QLORA, method=method, precision="bf16")
    assert all(len(packed_weights(engine.model.network)) == 14 for engine in run.run.engines.values())
    assert math.isfinite(backward(run)["loss"])
    gradients = tiny.gradients(run.policy.model.network)
    assert gradients.keys() == run.policy.model.trainable().keys()
    assert method == "distill" or all(value.any() for name, value in gradients.items() if "lora_B" in name)


def test_a_run_resumes_exactly_and_evaluates_as_it_did_in_training(offline, cli):
    keys = offline | QLORA | {"method": "dpo", "eval_data": offline["data"], "steps": 2}
    interrupt(keys, 1)
    outcome = burnish.train(keys)
    tiny.assert_identical(outcome.model, burnish.train(keys, output="unbroken").model)
    assert outcome.metrics[0]["loss"] == approx(math.log(2), abs=1e-6)
    assert json.loads(cli("eval", "run").out)["loss"] == approx(outcome.evaluations[-1]["loss"], abs=1e-5)


@pytest.mark.parametrize("method", ["distill", "dpo"])
def test_a_model_that_was_trained_whole_is_evaluated_and_sampled_whole(offline, llama, method):
    keys = offline | {"method": method, "quantize": "nf4", "eval_data": offline["data"], "steps": 1}
    keys |= {"teacher": llama} if method == "distill" else {}
    before, after = (approx(line["loss"], rel=1e-4) for line in burnish.train(keys).evaluations)
    assert burnish.evaluate("run")["loss"] == burnish.evaluate(keys, model="run")["loss"] == after
    if method == "distill":
        assert burnish.evaluate("run", model=llama)["loss"] == before
        rows = {"data": [{"prompt": "Why?"}], "rollout": {"group_size": 4, "max_new_tokens": 16}}
        assert burnish.generate("run", **rows) == burnish.generate("run", quantize=None, **rows)


def test_frozen_models_are_quantised_beside_a_policy_that_is_trained_whole(offline, grpo, llama):
    judge = burnish.train(offline | QLORA, method="reward", steps=1, output="judge").model
    run = loaded(grpo, quantize="nf4", kl=0.1, reward=f"model:{judge}")
    scorer, reference = next(iter(run.job.reward.trained_on())).model, run.run.engines["reference"].model
    assert [len(packed_weights(model.network)) for model in (run.policy.model, reference, scorer)] == [0, 14, 14]
    sequence = tiny.branching_sequences()[0]
    (found,) = run.run.engines["reference"].forward([[sequence]])
    assert_close(found.logprobs, tiny.logprobs_by_hand(in_4_bits(llama), sequence)[1], atol=1e-4, rtol=0)
    assert run.job.plan.memory.reference == sum(weight.nbytes for weight in reference.network.parameters())


def test_the_estimate_is_what_the_weights_take(offline):
    plain, small = (loaded(offline | QLORA, method="sft", quantize=quantize) for quantize in (None, "nf4"))
    held = [sum(weight.nbytes for weight in run.policy.model.network.parameters()) for run in (plain, small)]
    assert [run.job.plan.memory.weights for run in (plain, small)] == held
    assert held[0] - held[1] == 2 * (2 * 32 * 32 + 2 * 16 * 32 + 3 * 32 * 64) * (4 - 1 / 2 - 4 / 64)


def test_a_merged_export_is_the_model_that_was_trained_and_says_what_it_was_merged_into(offline, cli, llama):
    adapter = burnish.train(offline | QLORA, method="sft", steps=1).model
    done = cli("export", "--merge", "run", "merged")
    assert "dequantised" in done.err and "dequantised" in Path("merged/README.md").read_text()
    assert_close(Causal.from_pretrained("merged")(IDS).logits, in_4_bits(llama, adapter)(IDS).logits, atol=1e-4, rtol=0)
    assert_close(tiny.load(str(adapter)).network.state_dict(), Causal.from_pretrained("merged").state_dict())

    done = cli("export", "--merge", "--merge-into", "original", "run", "other")
    assert "original weights" in done.err and "original weights" in Path("other/README.md").read_text()
    expected = peft.AutoPeftModelForCausalLM.from_pretrained(adapter)(IDS).logits
    assert_close(Causal.from_pretrained("other")(IDS).logits, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({}, "no frozen model"),
        ({"lora.rank": 2, "parallel.tensor": 2}, "parallel.tensor cannot split quantised"),
        ({"lora.rank": 2, "rollout.tensor": 2, "rollout.workers": 1}, "rollout.tensor cannot split quantised"),
        ({"lora.rank": 2, "rollout.engine": "vllm"}, "rollout.engine=builtin"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(grpo, cli, keys, message):
    done = cli("check", grpo | keys, "quantize=nf4")
    assert done.code == 2 and message in done.err
