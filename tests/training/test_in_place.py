"""`burnish.train` and its siblings on a model and a tokenizer that the caller has loaded."""

import math
from pathlib import Path

import peft
import pytest
import torch
from pytest import approx
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import burnish
from burnish import InputError

from support import families, tiny
from support.interruptions import interrupt
from support.multimodal import Seeing, make_multimodal

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def model(llama):
    return AutoModelForCausalLM.from_pretrained(llama)


@pytest.fixture
def sft(offline):
    return offline | {"method": "sft", "steps": 2}


@torch.no_grad()
def logits(network):
    return network(IDS).logits


def assert_same(first, second):
    torch.testing.assert_close(logits(first), logits(second), atol=1e-5, rtol=0)


def test_an_edited_model_trains_as_its_folder_would_and_stays_a_stock_model(offline, model, llama):
    model.model.norm.weight.data *= 1.5
    model.save_pretrained("edited")
    AutoTokenizer.from_pretrained(llama).save_pretrained("edited")
    weights, attributes = list(model.parameters()), [set(vars(module)) for module in model.modules()]
    seen = []

    class Watching:
        def on_train_end(self, *_, **keywords):
            seen.append(logits(model))

    outcome = burnish.train(offline, method="dpo", model=model, callbacks=Watching)
    named = burnish.train(offline, method="dpo", model="edited", output="named")
    assert outcome.metrics[0]["loss"] == approx(math.log(2), abs=1e-5)  # the reference is the edited model
    assert tiny.untimed(outcome.metrics) == tiny.untimed(named.metrics)
    assert_same(model, AutoModelForCausalLM.from_pretrained(named.model))
    assert torch.equal(seen[0], logits(model))
    assert all(old is new for old, new in zip(weights, model.parameters(), strict=True))
    assert [set(vars(module)) for module in model.modules()] == attributes
    assert model.config._attn_implementation == "sdpa" and model.generate(IDS, max_new_tokens=2).shape[1] > 4
    rows = {"data": offline["data"]}
    assert burnish.evaluate("run", **rows)["loss"] == approx(burnish.evaluate("named", **rows)["loss"])
    by_object = burnish.evaluate(model=model, method="sft", **rows)
    assert by_object["loss"] == approx(burnish.evaluate("named", method="sft", **rows)["loss"])


def test_a_run_resumes_with_the_same_object_a_newly_loaded_one_or_none(sft, model, llama):
    keys = sft | {"steps": 4}
    unbroken = burnish.train(keys, output="unbroken").model
    interrupt(keys | {"model": model}, 1)
    assert_same(model, AutoModelForCausalLM.from_pretrained("run/checkpoints/step-1/model"))
    interrupt(keys | {"model": model}, 2)
    interrupt(keys | {"model": AutoModelForCausalLM.from_pretrained(llama)}, 3)
    Path("run").rename("moved")
    tiny.assert_identical(burnish.train("moved").model, unbroken)

    model.model.norm.weight.data += 1
    before = logits(model)
    with pytest.raises(InputError, match="began with another model"):
        burnish.train(keys, model=model, output="moved")
    assert torch.equal(logits(model), before)
    burnish.train(sft, model=model, output="moved", afresh=True)
    assert len(list(Path("moved/inputs").iterdir())) == 1


@pytest.mark.parametrize("is_edited", [False, True])
def test_a_peft_model_trains_its_adapter_against_itself_as_it_came(offline, model, llama, is_edited):
    model.model.norm.weight.data += is_edited
    settings = peft.LoraConfig(r=4, target_modules=["q_proj"], modules_to_save=["lm_head"], init_lora_weights=False)
    model = peft.get_peft_model(model, settings, adapter_name="mine")
    before = {name: weight.clone() for name, weight in model.named_parameters()}
    outcome = burnish.train(offline, method="dpo", model=model)
    assert outcome.metrics[0]["loss"] == approx(math.log(2), abs=1e-5)
    changed = {name for name, weight in model.named_parameters() if not torch.equal(weight, before[name])}
    assert changed == {name for name in before if ".mine." in name}
    assert_same(model, peft.AutoPeftModelForCausalLM.from_pretrained(outcome.model))
    assert (peft.PeftConfig.from_pretrained(outcome.model).base_model_name_or_path == llama) != is_edited
    assert len(burnish.train(offline, method="dpo", model=model, steps=4).metrics) == 4


def test_new_tokens_and_a_template_reach_the_run_and_lora_is_merged_into_a_plain_model(sft, model, llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.add_tokens(["yes,"])
    named = burnish.train(sft, tokenizer=tokenizer, lora={}, output="named", system_prompt="Be brief.")
    burnish.train(sft, model=model, tokenizer=tokenizer, lora={}, system_prompt="Be brief.")
    assert logits(model).shape[-1] == len(tokenizer) == tiny.VOCABULARY + 1
    assert_same(model, AutoModelForCausalLM.from_pretrained(burnish.export(named.output, "merged", merge=True)))
    assert "Be brief." in tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)


@pytest.mark.parametrize("layout", [{}, pytest.param({"data": 2, "shard": "full"}, marks=pytest.mark.matrix)])
def test_frozen_weights_stay_and_so_does_the_models_type(sft, llama, layout):
    model = AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16)
    embedding = model.get_input_embeddings().requires_grad_(False).weight.clone()
    model.gradient_checkpointing_enable()
    outcome = burnish.train(sft, model=model, parallel=layout)
    assert "\nrecompute: true" in Path("run/config.yaml").read_text()
    assert torch.equal(model.get_input_embeddings().weight, embedding)
    trained = AutoModelForCausalLM.from_pretrained(outcome.model, dtype=torch.bfloat16)
    torch.testing.assert_close(model.state_dict(), trained.state_dict(), atol=0, rtol=0)


def test_a_classifier_becomes_a_reward_model(offline, llama):
    model = AutoModelForSequenceClassification.from_pretrained(llama, num_labels=1)
    before = logits(model)
    outcome = burnish.train(offline, method="reward", model=model)
    assert not torch.equal(logits(model), before)
    assert_same(model, AutoModelForSequenceClassification.from_pretrained(outcome.model))


def test_what_cannot_be_trained_in_place_is_refused_and_leaves_no_copy(sft, model, monkeypatch):
    def refused(message, **keys):
        with pytest.raises(InputError, match=message):
            burnish.train(sft | {"model": model} | keys)
        assert not list(Path("run").rglob("*.*"))

    refused("not a Linear", model=torch.nn.Linear(1, 1))
    refused("AutoModelForSequenceClassification and num_labels=1", method="reward")
    refused("save cannot be false", save=False)
    refused("not a int", tokenizer=3)
    refused("No usable row", data=[{"prompt": "Hi", "completion": ""}])
    with monkeypatch.context() as patch:
        patch.setenv("TORCHELASTIC_RUN_ID", "job")
        refused("plain python")
    model.model.layers[1].mlp.act_fn = torch.nn.Tanh()
    refused("layers.1.mlp.act_fn is not as its config describes it")


def test_a_peft_model_with_a_token_that_its_embedding_lacks_is_refused(sft, model, llama):
    tokenizer = AutoTokenizer.from_pretrained(llama)
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    with pytest.raises(InputError, match="resize_token_embeddings"):
        burnish.train(sft, model=peft.get_peft_model(model, peft.LoraConfig()), tokenizer=tokenizer)


@pytest.mark.parametrize("name", ["qwen3_next", "gpt2", "qwen3_5", "mistral3"])
def test_experts_recurrent_layers_and_towers_come_back_and_run_unpatched_in_a_callback(sft, name):
    makers = {"qwen3_next": families.make_family, "gpt2": tiny.make_model}
    auto = Seeing if name == "mistral3" else AutoModelForCausalLM
    model, seen = auto.from_pretrained(makers.get(name, make_multimodal)("base", name)), []

    class Watching:
        def on_train_end(self, *_, model, **keywords):
            seen.append(logits(model))

    before = logits(model)
    outcome = burnish.train(sft, model=model, steps=1, callbacks=Watching)
    assert not torch.equal(logits(model), before)
    assert_same(model, auto.from_pretrained(outcome.model))
    torch.testing.assert_close(seen[0], logits(model), atol=1e-4, rtol=0)


def test_generate_gives_a_loaded_models_own_greedy_replies(model, llama):
    tokenizer, chat = AutoTokenizer.from_pretrained(llama), [{"role": "user", "content": "Hi"}]
    model.lm_head.weight.data.neg_()
    settings = {"group_size": 1, "temperature": 0, "max_new_tokens": 5}
    [row] = burnish.generate(model=model, data=[{"prompt": "Hi", "id": 7}], reward=tiny.checksum, rollout=settings)
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    reply = model.generate(**inputs, max_new_tokens=5)[0, inputs["input_ids"].shape[1] :].tolist()
    assert (row["id"], row["completion"], [row["reward"]]) == (7, tokenizer.decode(reply), tiny.checksum([reply]))
