"""What a run's name means in each command, and which rows and settings an evaluation takes."""

import json
import re
import shutil
from pathlib import Path

import pytest
import yaml
from pytest import approx

import burnish
from burnish.cli.evaluate import evaluation_config

from support import tiny
from support.interruptions import interrupt

CPU = {"device": "cpu", "precision": "fp32"}


@pytest.fixture
def sft(offline):
    return offline | {"method": "sft"}


@pytest.fixture
def others():
    rows = [{"prompt": f"Name {n}.", "completion": f"{n}", "chosen": f"{n}", "rejected": "no"} for n in range(5)]
    return tiny.write_jsonl(Path("others.jsonl"), rows)


@pytest.fixture
def evaluate(cli):
    def run(*arguments):
        done = cli("eval", *arguments, CPU)
        assert done.code == 0, done.err
        return json.loads(done.out)

    return run


def test_a_run_is_its_newest_whole_weights_in_every_command(sft, cli, evaluate, others):
    def assert_is_step(step):
        weights = Path(shutil.copytree(f"run/checkpoints/step-{step}/model", f"copy-{step}"))
        assert cli("export", "run", f"out-{step}").code == 0
        tiny.assert_identical(Path(f"out-{step}"), weights)
        loss = evaluate(weights, "method=sft", {"data": others})["loss"]
        assert evaluate("run", {"data": others})["loss"] == evaluate({"model": "run", "data": others})["loss"] == loss
        later = burnish.train(sft, model="run", output=f"later-{step}", steps=1, eval_data=others)
        assert later.evaluations[0]["loss"] == approx(loss)

    burnish.train(sft)
    interrupt(sft | {"steps": 9}, 5)
    Path("run/checkpoints/step-5/state.safetensors").unlink()
    assert_is_step(5)
    Path("run/checkpoints/step-5/model/model.safetensors").write_text("cut")
    assert_is_step(3)


def test_a_run_is_evaluated_with_its_method_and_prompt_on_all_of_a_file(sft, evaluate, others):
    burnish.train(sft, system_prompt="Be brief.", eval={"split": 0.3, "limit": 2})
    plain = shutil.copytree("run/model", "plain")
    expected = evaluate({"model": plain, "method": "sft", "data": others, "system_prompt": "Be brief."})
    assert (expected["records"], expected["data"]) == (5, "others")
    for words in (["run"], ["model=run"], ["run/checkpoints/step-3"], ["model=run/model"]):
        assert evaluate(*words, {"data": others}) == expected
    assert evaluate("run", {"eval_data": others}) == expected
    assert evaluate("run", {"data": others, "system_prompt": "Be long."})["loss"] != expected["loss"]


@pytest.mark.parametrize("method", ["sft", "reward", "dpo", "grpo"])
def test_a_run_alone_repeats_its_last_evaluation_and_with_its_start_the_first(offline, grpo, evaluate, method):
    keys = (grpo | {"rollout.stop": "e"} if method == "grpo" else offline) | {"method": method, "eval.split": 0.4}
    first, last = burnish.train(keys, chat_template="plain", system_prompt="Hi.").evaluations
    assert last["data"].endswith(", held out")
    assert {"step": 3, **evaluate("run")} == {"step": 3, **evaluate("model=run")} == approx(last, abs=1e-5)
    if method in ("sft", "grpo"):
        assert {"step": 0, **evaluate("run", {"model": keys["model"]})} == approx(first, abs=1e-5)


def test_keys_imply_another_method_and_a_new_run_takes_only_the_prompting(sft, grpo):
    burnish.train(sft, system_prompt="Hi.", output="sft", steps=1)
    implied = {"seed=1": "sft", "reward=number": "grpo", "eval.samples=2": "grpo", "dpo.beta=1": "dpo"}
    implied |= {"critic.model=head": "ppo", "method=rrhf": "rrhf", "method=pretrain": "pretrain"}
    assert {key: evaluation_config(None, ["model=sft", key]).method for key in implied} == implied

    stopping = {"rollout.eos_ids": [9], "rollout.stop": "x"}
    burnish.train(grpo | stopping, model="sft", steps=1)
    burnish.train(grpo, model="run", output="next", steps=1)
    assert len(burnish.train(grpo, model="run", output="next", steps=2).metrics) == 2
    stored = yaml.safe_load(Path("next/config.yaml").read_text())
    assert (stored["method"], stored["system_prompt"]) == ("grpo", "Hi.")
    assert (stored["rollout"]["eos_ids"], stored["rollout"]["stop"]) == ([9], ["x"])


def test_a_model_from_elsewhere_runs_none_of_its_runs_code(grpo, cli):
    Path("reward.py").write_text("open('ran', 'w').close()\ndef score(completions, **_): return [1] * len(completions)")
    burnish.train(grpo, reward="reward.py:score", steps=1)
    shutil.copytree("run", "downloaded")
    for words, runs_it in ((["model=downloaded"], False), (["model=run"], True), (["downloaded"], True)):
        Path("ran").unlink(missing_ok=True)
        done = cli("eval", *words)
        assert done.code == 0 and Path("ran").exists() == runs_it != ("reward is left out" in done.err)


def test_a_job_is_evaluated_on_its_eval_data_unless_the_command_names_rows(sft, evaluate, others):
    Path("job.yaml").write_text(yaml.safe_dump(sft | {"eval_data": others, "from_scratch": True}))
    results = [evaluate("job.yaml", *words) for words in ([], [f"data={sft['data']}"], ["eval.split=0.5"])]
    assert [own["data"] for own in results] == ["others", "rows", "rows, held out"]
    assert [own["records"] for own in results[:2]] == [5, 12] and results[2]["records"] < 12
    last = burnish.train("job.yaml").evaluations[-1]
    assert evaluate("job.yaml", "model=run")["loss"] == evaluate("run")["loss"] == approx(last["loss"])


def test_dpo_of_an_export_takes_its_reference_or_gives_no_figure(offline, cli, evaluate, others):
    keys = offline | {"method": "dpo", "eval_data": others}
    for name, change in {"whole": {}, "adapter": {"lora": {}}}.items():
        last = burnish.train(keys | change, output=f"{name}-run").evaluations[-1]
        cli("export", f"{name}-run", name)
        reference = {} if change else {"eval.against": keys["model"]}
        assert evaluate(keys | reference | {"model": name})["margin"] == approx(last["margin"], abs=1e-5) != 0
    done = cli("eval", keys | {"model": "whole"})
    assert (done.code, done.out) == (2, "") and "eval.against=" in done.err


def test_two_runs_are_compared_on_one_split_each_with_its_own_prompt(sft, evaluate):
    keys = sft | {"eval.split": 0.4, "steps": 1}
    a, b = (burnish.train(keys, output=name, system_prompt=name * 9).evaluations[-1] for name in "ab")
    both = evaluate("a", "eval.against=b")
    assert (both["loss"], both["against/loss"]) == approx((a["loss"], b["loss"]))
    assert both["records"] == both["against/records"] == a["records"]


def reported_evaluations():
    data = re.search(r'id="data">(.*?)</script>', Path("run/report.html").read_text())[1]
    return [(line["data"], line["step"]) for line in json.loads(data)["runs"][0]["evaluations"]]


def test_other_eval_data_is_evaluated_anew_and_starts_another_curve(sft, evaluate, others):
    burnish.train(sft, eval_data=sft["data"])
    [line] = burnish.train(sft, eval_data=others).evaluations
    assert (line["step"], line["loss"]) == (3, approx(evaluate("run", {"data": others})["loss"]))
    assert reported_evaluations() == [("others", 3)]

    tiny.write_jsonl(Path(others), tiny.read_jsonl(Path(others))[:2])  # the same name, and other rows
    assert [(own["step"], own["records"]) for own in burnish.train(sft, steps=5).evaluations] == [(3, 2), (5, 2)]
    assert reported_evaluations() == [("others", 3), ("others", 5)]
    assert [own["data"] for own in tiny.read_jsonl(Path("run/eval.jsonl"))] == ["rows"] * 2 + ["others"] * 3
