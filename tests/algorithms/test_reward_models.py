import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
import transformers
from pytest import approx

import burnish
from burnish.config.loading import load_config
from burnish.objectives.scoring import bradley_terry
from burnish.training.evaluation import run_evaluation

from support import tiny

CHATS = [
    [{"role": role, "content": text} for role, text in zip(("user", "assistant") * 2, texts, strict=False)]
    for texts in (("q", "a", "more", "yes it is"), ("q", "a", "more", "no"), ("q", "b"))
]


@pytest.fixture
def rows(tmp_path):
    rows = [{"prompt": chat[:-1], "completion": chat[-1]["content"]} for chat in CHATS]
    return tiny.write_jsonl(tmp_path / "score.jsonl", rows)


@pytest.fixture
def score(cli, rows, monkeypatch):
    monkeypatch.setattr("torch.cpu._is_avx512_bf16_supported", lambda: False)
    return lambda path: [json.loads(line)["reward"] for line in cli("score", f"model:{path}", rows).out.splitlines()]


def classifier_scores(path, side=None, auto=transformers.AutoModelForSequenceClassification, **options):
    network, tokenizer = auto.from_pretrained(path, **options), transformers.AutoTokenizer.from_pretrained(path)
    tokenizer.padding_side = side or "right"
    batches = [CHATS] if side else [[chat] for chat in CHATS]
    encoded = (tokenizer.apply_chat_template(batch, padding=bool(side), return_tensors="pt") for batch in batches)
    return torch.cat([network(**inputs).logits[:, 0] for inputs in encoded]).tolist()


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "alibi"])
def test_transformers_gives_equal_scores_even_when_pad_was_eos(offline, score, tmp_path, architecture):
    base = tiny.make_model(
        tmp_path / "base", architecture, pad_token_id=tiny.EOS, tokenizer=tiny.make_tokenizer(pad="</s>")
    )
    model = burnish.train(offline, model=base, method="reward", optim={"lr": 1e-2}).model
    ours = score(model)
    assert abs(ours[0] - ours[1]) > 1e-3  # only the last reply differs
    for side in (None, "right") if architecture == "gpt2" else (None, "right", "left"):  # GPT-2 cannot pad left
        assert classifier_scores(model, side) == approx(ours, abs=1e-4)


@pytest.mark.parametrize("lm_coef", [0, 0.1])
def test_a_lora_reward_model_keeps_its_head(offline, cli, score, rows, lm_coef):
    sft = burnish.train(offline, method="sft", lora={"rank": 2}, optim={"lr": 1e-2}, output="sft").model
    keys = offline | {"model": sft, "method": "reward", "lm_coef": lm_coef, "eval_data": offline["data"]}
    outcome = burnish.train(keys, lora={}, steps=2, optim={"lr": 1e-2})
    evaluation = json.loads(cli("eval", keys | {"model": outcome.model}).out)
    assert evaluation["loss"] == approx(outcome.evaluations[-1]["loss"], rel=1e-4)
    assert cli("export", "--merge", "run", "merged").code == 0
    ours = score("run")
    assert score("merged") == approx(ours, abs=1e-4)
    assert classifier_scores("merged") == approx(ours, abs=1e-4)
    if not lm_coef:
        assert classifier_scores(
            outcome.model, auto=peft.AutoPeftModelForSequenceClassification, num_labels=1
        ) == approx(ours, abs=1e-4)
        output = subprocess.run(
            [sys.executable, "-m", "burnish", "score", "model:run", rows], capture_output=True
        ).stdout
        assert [json.loads(line)["reward"] for line in output.splitlines()] == approx(ours, abs=0.02)  # may be bf16


def test_a_score_lm_is_both_a_language_model_and_a_classifier(offline, score):
    outcome = burnish.train(offline, method="reward", lm_coef=1.0, steps=8, optim={"lr": 1e-2})
    assert outcome.metrics[-1]["lm_loss"] < outcome.metrics[0]["lm_loss"] - 1
    _, report = transformers.AutoModelForCausalLM.from_pretrained(outcome.model, output_loading_info=True)
    assert not report["missing_keys"]
    assert classifier_scores(outcome.model) == approx(score(outcome.model), abs=1e-4)


def test_the_normalizer_sees_whole_steps_and_is_applied_when_scoring(offline, score):
    outcome = burnish.train(offline, method="reward", reward_model={"normalizer": "running"}, micro_tokens=1)
    state = json.loads((outcome.model / "scoring.json").read_text())["normalizer"]
    assert state["count"] == 36
    assert state["mean"] == approx(sum(line["score"] for line in outcome.metrics) / 3, abs=1e-6)
    expected = [(raw - state["mean"]) / state["variance"] ** 0.5 for raw in classifier_scores(outcome.model)]
    assert score(outcome.model) == approx(expected, abs=1e-3)


def test_a_frozen_backbone_stays_as_it_was(offline, llama):
    outcome = burnish.train(offline, method="reward", reward_model={"freeze_backbone": True})
    before, after = tiny.weights(Path(llama)), tiny.weights(outcome.model)
    assert [name for name in after if name not in before or not torch.equal(before[name], after[name])] == [
        "score.weight"
    ]
    assert all(line["grad_norm"] > 0 for line in outcome.metrics)


def test_a_model_without_a_head_cannot_score(cli, offline, llama, rows):
    for done in (cli("score", f"model:{llama}", rows), cli("eval", offline | {"method": "reward"})):
        assert done.code == 2
        assert "no score head" in done.err


def test_a_text_that_is_too_long_gets_no_score(offline, cli, tmp_path):
    burnish.train(offline, method="reward", steps=1)
    done = cli(
        "score", "model:run", tiny.write_jsonl(tmp_path / "long.jsonl", [{"prompt": "q", "completion": "x" * 600}])
    )
    assert (done.code, done.out) == (0, '{"reward": null}\n')


def test_grpo_climbs_a_reward_model(offline, grpo):
    model = burnish.train(offline, method="reward", steps=3, optim={"lr": 3e-3}, output="rm").model
    outcome = burnish.train(grpo, reward=f"model:{model}", steps=30, eval_data=grpo["data"], optim={"lr": 5e-3})
    assert outcome.evaluations[1]["reward/model"] > outcome.evaluations[0]["reward/model"] + 0.1


def test_evaluation_applies_the_saved_normalizer_as_scoring_does(offline):
    model = burnish.train(offline, method="reward", reward_model={"normalizer": "running"}).model
    state, keys = json.loads((model / "scoring.json").read_text())["normalizer"], {"method": "reward", "model": model}
    never = {"reward_model": {"normalizer": "running", "normalize": "never"}}
    scaled, raw = (run_evaluation(load_config(offline | keys | own))["score"] for own in ({}, never))
    assert scaled == approx((raw - state["mean"]) / state["variance"] ** 0.5, abs=1e-4) and scaled != approx(raw)


def test_a_custom_objective_gets_normalized_scores_too(offline):
    keys = offline | {"method": "reward", "reward_model": {"normalizer": "running", "normalize": "training"}}
    loss = partial(bradley_terry, settings=load_config(keys).reward_model, lm_coef=0)
    own, built_in = burnish.train(keys, objective=lambda results: loss(results), output="own"), burnish.train(keys)
    assert own.metrics[-1]["score"] == approx(built_in.metrics[-1]["score"])
