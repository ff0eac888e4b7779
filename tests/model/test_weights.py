"""Weights on the way in: every tensor is loaded or the run is refused, and new tokens get rows."""

import json
import math
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from pytest import approx
from torch.testing import assert_close

import burnish
from burnish import InputError
from burnish.model.info import read_model_info
from burnish.model.spec import ModelSpec
from burnish.parallel.launcher import launch

from support import tiny
from support.interruptions import assert_same_run, interrupt
from support.jobs import backward, loaded
from support.layouts import LAYOUTS, PRELOAD, assert_same_curve, run_all
from support.model_folders import IDS, Causal, edit_json, edit_weights, with_new_tokens

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")

NEW_IDS = torch.tensor([[1, 260, 50, 261, 259]])
ROWS = [
    {"prompt": f"Is {n} <a> big?", "completion": f"<b> {n}" + "<a>" * n, "responses": [f"<a>{n}", "no <b>"]}
    | {"scores": [1, 0]}
    for n in range(6)
]
BOTH_ENDS = ["embed_tokens", "lm_head"]


def peft_adapter(base, size=None, targets=("q_proj",), **settings):
    """Saves what a user of PEFT would, and returns the model as they had it."""
    network = Causal.from_pretrained(base)
    if size:
        network.resize_token_embeddings(size, mean_resizing=False)
    if size or "embed_tokens" in targets:  # PEFT then stores the embedding
        network.get_input_embeddings().weight.data[11:13] += 1
    config = peft.LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=list(targets), **settings)
    model = peft.get_peft_model(network, config)
    for weight in model.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    model.save_pretrained("adapter")
    (with_new_tokens() if size == 262 else tiny.make_tokenizer()).save_pretrained("adapter")
    return model.eval()


ADAPTERS = {
    "changed embedding": ({}, {"targets": ["q_proj", "embed_tokens"]}),
    "whole ends on a tied model": ({"tie_word_embeddings": True}, {"modules_to_save": BOTH_ENDS}),
    "a head alone on a tied model": ({"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    "lora on a tied embedding": ({"tie_word_embeddings": True}, {"targets": ["q_proj", "embed_tokens"]}),
    "cut vocabulary": ({"vocab_size": 288}, {"size": 260}),
    "grown, with whole ends": ({}, {"size": 262, "modules_to_save": BOTH_ENDS}),
    "grown and tied, with token rows": (
        {"tie_word_embeddings": True},
        {"size": 262, "trainable_token_indices": [11, 261]},
    ),
}


@pytest.mark.parametrize(("shape", "settings"), ADAPTERS.values(), ids=ADAPTERS)
def test_an_adapter_from_peft_is_merged_and_trained_further_whole(offline, cli, tmp_path, shape, settings):
    expected = peft_adapter(tiny.make_model(tmp_path / "base", **shape), **settings)(IDS).logits
    assert cli("export", "--merge", "adapter", "merged").code == 0
    assert_close(Causal.from_pretrained("merged")(IDS).logits, expected, atol=1e-4, rtol=0)
    is_tied = json.loads(Path("merged/config.json").read_text())["tie_word_embeddings"]
    assert is_tied == ("lm_head.weight" not in tiny.weights(Path("merged")))

    burnish.train(offline, model="adapter", method="sft", lora={}, steps=1, optim={"lr": 1e-9})
    assert cli("export", "--merge", "run", "again").code == 0
    assert_close(Causal.from_pretrained("again")(IDS).logits, expected, atol=1e-4, rtol=0)


def test_an_adapter_with_a_stray_or_misshapen_tensor_is_refused(llama, cli):
    peft_adapter(llama)
    layer, change = "base_model.model.model.layers.0.self_attn", partial(edit_weights, name="adapter_model.safetensors")
    change("adapter", lambda tensors: tensors.update({f"{layer}.k_proj.base_layer.weight": torch.ones(16, 32)}))
    assert f"no place for: {layer}.k_proj.base_layer.weight" in cli("export", "--merge", "adapter", "merged").err
    peft_adapter(llama)
    change("adapter", lambda tensors: tensors.update({f"{layer}.q_proj.lora_A.weight": torch.ones(4, 31)}))
    assert "has the shape [4, 31], not [4, 32]" in cli("export", "--merge", "adapter", "merged").err


@pytest.mark.parametrize(
    ("architecture", "config", "removed", "message"),
    [
        ("llama", {"num_hidden_layers": 1}, None, r"9 tensors that a llama .* such as model\.layers\.1\."),
        ("biased", {"qk_layernorm": True}, None, r"lacks weights, such as model\.layers\.0\.self_attn\.k_layernorm"),
        ("llama", {"intermediate_size": 48}, None, r"down_proj\.weight has the shape \[32, 64\], not \[32, 48\]"),
        ("experts", {}, "model.layers.1.block_sparse_moe.experts.1.w1.weight", r"layers\.1\.mlp\.experts\.gate_up"),
    ],
)
def test_files_that_do_not_fit_their_config_are_refused_by_name(architecture, config, removed, message):
    edit_json(Path(tiny.make_model("model", architecture), "config.json"), **config)
    edit_weights("model", lambda tensors: tensors.pop(removed, None))
    with pytest.raises(InputError, match=message):
        tiny.load("model")


def test_two_matrices_under_a_config_that_ties_them_are_both_kept(offline):
    edit_json(Path(tiny.make_model("model"), "config.json"), tie_word_embeddings=True)
    outcome = burnish.train(offline, model="model", method="sft", steps=1, optim={"lr": 1e-9})
    assert_close(tiny.weights(outcome.model), tiny.weights(Path("model")))
    assert not json.loads((outcome.model / "config.json").read_text())["tie_word_embeddings"]


@pytest.mark.parametrize(
    "file", ["model.pt", "original/consolidated.00.pth", "weights.safetensors", "small.gguf", "model.safetensors.part"]
)
def test_weights_in_a_form_that_is_not_read_are_not_replaced_by_random_ones(offline, cli, file):
    Path(tiny.make_model("model"), "original").mkdir()
    Path("model/model.safetensors").rename(Path("model", file))
    done = cli("check", offline | {"model": "model", "method": "pretrain"})
    assert done.code == 2 and file in done.err and "from_scratch=true" in done.err
    assert cli("check", offline | {"model": "model", "method": "pretrain", "from_scratch": True}).code == 0


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_a_pad_token_beyond_the_embedding_does_not_stop_reward_training(offline, cli, lora):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    burnish.train(offline, model=tiny.make_model("base", tokenizer=tokenizer), method="reward", lora=lora)
    assert cli("export", "--merge", "run", "merged").code == 0
    network = transformers.AutoModelForSequenceClassification.from_pretrained("merged")
    assert_close(network(torch.tensor([[1, 50, 2, 260]])).logits, network(torch.tensor([[1, 50, 2]])).logits)


def test_new_tokens_get_the_mean_row_in_the_policy_and_the_reference(offline, llama):
    with_new_tokens().save_pretrained("tokenizer")
    keys = offline | {"data": ROWS, "tokenizer": "tokenizer", "method": "dpo"}
    start = tiny.load(llama, tokenizer="tokenizer").network.state_dict()
    outcome = burnish.train(keys, output="unbroken")
    assert outcome.metrics[0]["loss"] == approx(math.log(2), abs=1e-6)
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        stored = tiny.weights(Path(llama))[name]
        assert_close(start[name], torch.cat([stored, stored.mean(0).expand(2, -1)]), atol=0, rtol=2**-8)
        assert (tiny.weights(outcome.model)[name] != start[name])[260:].all()
    interrupt(keys, 1)
    burnish.train(keys)
    assert_same_run("unbroken", "run")


@pytest.mark.parametrize(
    ("architecture", "rows", "targets"),
    [
        ("llama", 260, None),
        ("capped", 260, None),
        ("biased", 260, None),
        ("llama", 288, None),
        ("llama", 260, ["q_proj", "lm_head"]),
    ],
    ids=["untied", "tied and scaled", "biased", "spare rows", "an adapted end"],
)
def test_lora_trains_and_saves_the_new_rows_and_no_others(offline, cli, tmp_path, architecture, rows, targets):
    base = tiny.make_model(tmp_path / "base", architecture, vocab_size=rows)
    with_new_tokens().save_pretrained("tokenizer")
    keys = offline | {"model": base, "tokenizer": "tokenizer", "data": ROWS, "method": "sft", "optim.lr": 1e-2}
    keys |= {"lora": {"rank": 2, "targets": targets}}
    interrupt(keys, 1)
    outcome = burnish.train(keys)
    tiny.assert_identical(burnish.train(keys, output="unbroken").model, outcome.model)
    assert cli("export", "--merge", "run", "merged").code == 0
    merged, start = Causal.from_pretrained("merged"), tiny.load(base, tokenizer="tokenizer").network
    ends = zip(*((own.get_input_embeddings(), own.get_output_embeddings()) for own in (merged, start)), strict=True)
    for after, before in list(ends)[: 1 if targets else 2]:
        assert (after.weight != before.weight).any(1).nonzero()[:, 0].tolist() == [260, 261]
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained(outcome.model)
    assert_close(merged(NEW_IDS).logits, theirs(NEW_IDS).logits, atol=1e-4, rtol=0)
    burnish.train(keys, model="run", tokenizer=None, method="reward", lora={}, output="next")


@pytest.mark.parametrize("architecture", ["llama", "capped"])
def test_new_rows_on_the_fast_path_have_pefts_own_gradients(offline, grpo, monkeypatch, architecture):
    model = tiny.make_model("base", architecture, tokenizer=with_new_tokens())
    outcome = burnish.train(grpo, model=model, lora={"rank": 2}, kl=0.1, optim={"lr": 3e-2})
    assert max(line["logprob_gap"] for line in outcome.metrics) < 1e-3
    burnish.train(grpo, model=model, lora={"rank": 2}, method="ppo", critic={"model": "head"}, steps=1, output="ppo")
    found, keys = [], offline | {"model": outcome.model, "data": ROWS, "method": "sft", "lora": {}, "output": "next"}
    for forward in ("auto", "plain"):
        if forward == "plain":
            monkeypatch.setattr("burnish.model.adapters.spare_copies", lambda _: None)
        run = loaded(keys, forward=forward)
        assert (run.policy.model.backend is None) == (forward == "plain")
        backward(run, 100)
        found.append(tiny.gradients(run.policy.model.network))
    assert all(value.any() for name, value in found[0].items() if "trainable_tokens" in name)
    assert_close(*found, atol=1e-5, rtol=1e-4)


def test_a_text_models_unused_image_token_grows_nothing():
    tokenizer = with_new_tokens("<image>")
    tokenizer.save_pretrained(tiny.make_model("model"))
    edit_json("model/tokenizer_config.json", extra_special_tokens={"image_token": "<image>"})
    assert read_model_info(ModelSpec("model")).vocabulary == 260


@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["whole", "lora"])
def test_a_run_that_began_with_a_smaller_vocabulary_resumes_with_it(offline, monkeypatch, lora):
    keys = offline | {"model": tiny.make_model("base", tokenizer=with_new_tokens()), "method": "dpo", "lora": lora}
    with monkeypatch.context() as before:
        before.setattr("burnish.model.info._grow_vocabulary", lambda *_: range(0))
        unbroken = burnish.train(keys, output="unbroken")
        interrupt(keys, 1)
    tiny.assert_identical(burnish.train(keys).model, unbroken.model)


def with_16_bits(runs):
    torch.cpu._is_avx512_bf16_supported = lambda: True
    return run_all(runs)


def test_new_tokens_and_the_16_bit_reference_under_layouts(offline):
    tied = tiny.make_model("tied", tie_word_embeddings=True, tokenizer=with_new_tokens("<a>", "<b>", "<c>"))
    untied = tiny.make_model("untied", tokenizer=with_new_tokens())
    keys = offline | {"data": ROWS, "method": "dpo", "steps": 2, "optim.eps": 1e-5}
    cases = {"whole": keys | {"model": tied}, "lora": keys | {"model": tied, "lora": {"rank": 2}}}
    cases["untied"] = cases["lora"] | {"model": untied}
    layouts, halves = ("shard-full", "tensor2", "pipeline2"), cases["whole"] | {"precision": "bf16", "steps": 1}
    runs = {(name, own): case | {"parallel": LAYOUTS[own]} for name, case in cases.items() for own in layouts}
    runs |= {("bf16", own): halves | {"parallel": LAYOUTS[own]} for own in (*layouts, "shard-gradients")}
    runs = {name: run | {"output": "-".join(name)} for name, run in runs.items()}
    alone = {name: burnish.train(case, output=name + "-alone") for name, case in cases.items()}
    for (name, layout), outcome in launch(partial(with_16_bits, runs), 2, "cpu", 240, PRELOAD).items():
        if name == "bf16":
            assert outcome.metrics[0]["margin"] == 0, layout
        else:
            assert_same_curve(outcome, alone[name], (name, layout))
