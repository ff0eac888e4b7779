"""Where features meet: hybrids, experts, QLoRA, freezing, distillation, KTO and the best checkpoint."""

import shutil

import pytest
import torch
from pytest import approx
from safetensors.torch import load_file

import burnish

from support.families import make_family
from support.jobs import column
from support.marks import OLD_TRANSFORMERS

PROMPTS = [{"prompt": f"Is {n} big?"} for n in range(4)]


@pytest.mark.parametrize("family", ["qwen3_next", "granitemoehybrid"])
def test_a_quantised_hybrid_samples_as_it_trains_and_learns_from_experts(tmp_path, offline, family):
    if OLD_TRANSFORMERS and family == "granitemoehybrid":
        pytest.skip("this Transformers does not declare its routers, so the balancing loss is refused")
    keys = {"method": "distill", "model": make_family(tmp_path / "student", family), "data": PROMPTS, "steps": 2}
    keys |= {"teacher": make_family(tmp_path / "teacher", "gpt_oss"), "lora": {"rank": 2}, "quantize": "nf4"}
    keys |= {"router_aux_loss_coef": 0.1, "rollout.max_new_tokens": 4, "optim.lr": 1e-2}
    outcome = burnish.train(offline | keys)
    assert max(column(outcome, "logprob_gap")) < 1e-3 and min(column(outcome, "grad_norm")) > 0
    for line in outcome.metrics:
        assert line["loss"] == approx(line["divergence"] + line["balance_loss"])


def test_kto_keeps_a_hybrids_frozen_mixers_and_its_best_step(tmp_path, offline):
    rows = [row | {"completion": "yes" * (1 + n), "label": n % 2} for n, row in enumerate(PROMPTS)]
    keys = {"method": "kto", "model": make_family(tmp_path, "qwen3_next"), "freeze": ["linear_attn", "experts"]}
    keys |= {"data": rows, "eval_data": {"a": rows[:2], "b": rows[2:]}, "eval.every": 1, "steps": 2}
    outcome = burnish.train(offline | keys, checkpoint={"best": "min:b/margin"})
    assert outcome.step == min(outcome.evaluations[1:], key=lambda line: line["b/margin"])["step"] == 1
    before, after = (load_file(f"{folder}/model.safetensors") for folder in (keys["model"], outcome.model))
    kept = {name for name in before if torch.equal(before[name], after[name])}
    assert kept == {name for name in before if ".linear_attn." in name or ".experts." in name}


def test_a_student_is_evaluated_against_the_teacher_that_it_learnt_from(offline):
    teaching = offline | {"method": "sft", "output": "teacher", "optim.lr": 1e-2}
    burnish.train(teaching, steps=1)
    outcome = burnish.train(offline, method="distill", teacher="teacher", eval_data=offline["data"], steps=1)
    burnish.train(teaching, steps=3)
    expected = approx(outcome.evaluations[-1]["divergence"], rel=1e-4)
    assert burnish.evaluate("run")["divergence"] == expected
    assert burnish.evaluate("run", teacher="teacher")["divergence"] != expected


def test_a_policy_is_evaluated_by_the_reward_model_that_it_learnt_from(offline, grpo):
    scoring = offline | {"method": "reward", "output": "scorer", "optim.lr": 1e-2}
    burnish.train(scoring, steps=1)
    outcome = burnish.train(grpo, reward="model:scorer", eval_data=grpo["data"], eval={"limit": 2}, steps=1)
    burnish.train(scoring, steps=3)
    expected = approx(outcome.evaluations[-1]["reward"], abs=1e-5)
    assert burnish.evaluate("run")["reward"] == expected
    assert burnish.evaluate("run", reward="model:scorer")["reward"] != expected
    shutil.rmtree("scorer")
    assert burnish.evaluate("run")["reward"] == expected


@pytest.mark.parametrize("metric", ["loss", "reward"])
def test_a_lone_set_with_a_name_can_pick_the_best_checkpoint(offline, grpo, metric):
    keys = (grpo if metric == "reward" else offline | {"method": "sft"}) | {"steps": 1, "eval.limit": 2}
    outcome = burnish.train(keys, eval_data={"dev": keys["data"]}, checkpoint={"best": f"dev/{metric}"})
    assert [line[f"dev/{metric}"] for line in outcome.evaluations] == approx([e[metric] for e in outcome.evaluations])
    assert burnish.evaluate("run")["dev/records"] == 2


def test_another_plain_model_needs_its_reference_named(offline):
    burnish.train(offline, method="dpo", steps=1)
    with pytest.raises(burnish.InputError, match=r"eval\.against=MODEL"):
        burnish.evaluate("run", model=offline["model"])
    assert burnish.evaluate("run", model=offline["model"], eval={"against": offline["model"]})["margin"] == approx(0)
