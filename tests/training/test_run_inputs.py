"""A run knows the weights, functions and rows that it is made from, and keeps the weights that it took from a run."""

import json
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers

import burnish
from burnish import InputError

from support import tiny


@pytest.fixture
def sft(offline):
    return offline | {"method": "sft"}


def merged(cli, source):
    shutil.rmtree("merged", ignore_errors=True)
    done = cli("export", "--merge", source, "merged")
    assert done.code == 0, done.err
    return {name: weight.clone() for name, weight in tiny.weights(Path("merged")).items()}


def assert_equal(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@pytest.mark.parametrize("start", ["run", "run/model", "run/checkpoints/step-3"])
def test_an_adapter_keeps_its_base_while_that_run_goes_on(sft, cli, start):
    burnish.train(sft, checkpoint={"keep": 1})
    base = transformers.AutoModelForCausalLM.from_pretrained(shutil.copytree("run/model", "then"))
    keys = sft | {"model": start, "lora": {}, "output": "adapter"}
    unbroken = burnish.train(keys, steps=4, output="unbroken")
    burnish.train(keys)
    expected = peft.PeftModel.from_pretrained(base, "adapter/model").merge_and_unload().state_dict()
    burnish.train(sft, steps=5)
    torch.testing.assert_close(merged(cli, "adapter"), dict(expected))
    plain = peft.AutoPeftModelForCausalLM.from_pretrained("adapter/model").merge_and_unload()
    torch.testing.assert_close(plain.state_dict(), expected)
    done = cli("train", "adapter", "steps=4")
    assert done.code == 0 and "keeps the weights that it took" in done.err
    tiny.assert_identical(unbroken.model, Path("adapter/model"))


def test_an_adapter_on_an_adapter_outlives_both_earlier_runs_and_can_move(sft, cli):
    burnish.train(sft, output="first")
    burnish.train(sft, model="first", lora={}, output="second")
    burnish.train(sft, model="second", lora={}, output="third")
    expected = merged(cli, "third")
    for name in ("first", "second"):
        shutil.rmtree(name)
    Path("third").rename("moved")
    assert_equal(merged(cli, "moved"), expected)
    assert len(burnish.train("moved", steps=4).metrics) == 4 and not Path("third").exists()


def test_the_reference_and_the_reward_model_stay_when_their_runs_go_on(grpo, sft, offline):
    stages = (sft | {"output": "sft"}, offline | {"method": "reward", "output": "scorer"})
    for stage in stages:
        burnish.train(stage, steps=1)
    keys = grpo | {"model": "sft", "reward": "model:scorer", "kl": 0.1}
    unbroken = burnish.train(keys, output="unbroken")
    burnish.train(keys, steps=2)
    for stage in stages:
        burnish.train(stage, afresh=True, seed=1)
    assert tiny.untimed(burnish.train(keys).metrics) == tiny.untimed(unbroken.metrics)


@pytest.mark.parametrize("change", [{"kl": 0.1}, {"lora": {}}], ids=str)
def test_replaced_weights_are_refused(grpo, cli, change):
    keys = grpo | change | {"model": tiny.make_model(Path("start")), "steps": 1}
    burnish.train(keys)
    tiny.make_model(Path("start"), seed=1)
    commands = [("train", keys, "steps=2")]
    commands += [("export", "--merge", "run", "out"), ("eval", "run"), ("chat", "run")] if "lora" in change else []
    for command in commands:
        done = cli(*command)
        assert done.code == 2 and "no longer has the weights" in done.err
    tiny.make_model(Path("start"))
    assert len(burnish.train(keys, steps=2).metrics) == 2


def test_an_edited_reward_file_is_named_and_a_comment_is_no_edit(grpo, capsys):
    code = "def score(completion_ids, **_):\n    return [sum(ids) % 7 for ids in completion_ids]\n"
    said = []
    for steps, text in enumerate((code, f"# a comment\n{code}", code.replace("7", "5"), code.replace("7", "5")), 1):
        Path("reward.py").write_text(text)
        burnish.train(grpo, reward="reward.py:score", steps=steps)
        said.append("function of reward has changed" in capsys.readouterr().err)
    assert said == [False, False, True, False]
    assert "Steps up to 2 used the old one" in Path("run/report.html").read_text()


def test_a_cell_that_is_run_again_with_a_new_function_is_told_that_its_results_are_old(grpo, capsys):
    first = burnish.train(grpo, reward=tiny.share_from(100))
    burnish.train(grpo, reward=tiny.share_from(100))
    assert "has changed" not in capsys.readouterr().err
    assert burnish.train(grpo, reward=tiny.share_from(200)).metrics == first.metrics
    assert "the old one's results. Set afresh=true" in capsys.readouterr().err
    assert (
        burnish.train(grpo, reward=tiny.share_from(200), afresh=True).metrics[0]["reward"] < first.metrics[0]["reward"]
    )


def test_other_columns_resume_only_if_the_rows_read_the_same(sft):
    burnish.train(sft, steps=1)
    burnish.train(sft, steps=1, columns={"ignore": "safe"})
    assert len(burnish.train(sft, steps=2).metrics) == 2
    assert json.loads(Path("run/checkpoints/step-2/manifest.json").read_text())["columns"] == {"ignore": ["safe"]}
    with pytest.raises(InputError, match=r"the rows.* differ"):
        burnish.train(sft, columns={"answer": "text"})
