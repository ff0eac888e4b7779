"""What users stored keeps working. Add to tests/formats with its make.py; never change or remove what is there."""

import json
import shutil
from pathlib import Path

import pytest
import yaml
from pytest import approx

import burnish
from burnish.config.schema import FORMAT

from support import tiny
from support.stored_runs import FORMATS, unpack

KINDS = ["sft-lora", "dpo-sharded", "ppo", "grpo-asynchronous", "grpo-mid-batch"]
EVERY_FORMAT = pytest.mark.parametrize("version", range(1, FORMAT + 1))


def assert_has_figures(ours, stored):
    assert len(ours) == len(stored)
    for line, expected in zip(ours, stored, strict=True):
        figures = {name: value for name, value in expected.items() if not name.startswith(("pass@", "fingerprint"))}
        assert {name: line[name] for name in figures} == approx(figures, abs=1e-4)


@EVERY_FORMAT
@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_run_exports_evaluates_and_goes_on_as_it_did_then(version, kind, cli):
    continuation = unpack(version, kind)
    assert json.loads(Path(kind, "checkpoints/step-3/manifest.json").read_text())["format"] == version
    assert [cli(*words).code for words in (["export", kind, "out"], ["report", kind])] == [0, 0]
    tiny.assert_identical(Path("out"), Path(kind, "checkpoints/step-3/model"))

    alone = {"parallel": "null"} if kind == "dpo-sharded" else {"rollout.workers": 0} if "async" in kind else {}
    evaluation = json.loads(cli("eval", kind, alone).out)
    assert evaluation["records"] > 0
    if stored := [line for line in continuation["evaluations"] if line["step"] == 3]:
        main = "reward" if "reward" in evaluation else "loss"
        assert (evaluation[main], evaluation["records"]) == approx((stored[0][main], stored[0]["records"]), abs=1e-4)

    outcome = burnish.train(kind, steps=5, parallel=None)
    for ours, stored in ((outcome.metrics, "metrics"), (outcome.evaluations, "evaluations")):
        on_any_layout = [{k: v for k, v in line.items() if k != "computed_tokens"} for line in continuation[stored]]
        assert_has_figures(ours, on_any_layout)
    assert yaml.safe_load(Path(kind, "config.yaml").read_text())["format"] == FORMAT
    assert not list(Path(kind).rglob("*.kept-*"))  # all of the old result was known as Burnish's


def test_a_run_from_before_some_of_format_1s_keys_resumes_in_the_middle_of_a_rollout_batch(cli):
    shutil.copytree(FORMATS / "1", ".", dirs_exist_ok=True)
    assert [cli(*words).code for words in (["export", "run", "out"], ["timeline", "run"])] == [0, 0]
    unbroken = tiny.untimed(tiny.read_jsonl(Path("unbroken.jsonl")))
    assert_has_figures(burnish.train("run/config.yaml", steps=5).metrics, unbroken)


@EVERY_FORMAT
def test_a_stored_run_that_is_finished_stays_as_it_is_and_keeps_a_users_files(version):
    unpack(version, "ppo")
    Path("ppo/model/README.md").write_text("mine")
    before = {path: path.read_bytes() for path in Path("ppo").rglob("*") if path.is_file()}
    assert [line["step"] for line in burnish.train("ppo").evaluations] == [0, 3]
    assert before == {path: path.read_bytes() for path in before}
    burnish.train("ppo", steps=4)
    assert Path("ppo/model/README.md").read_text() == "mine"


@EVERY_FORMAT
def test_a_stored_run_is_prompted_in_the_next_stage_as_it_was_trained(version, cli):
    unpack(version, "sft-lora")
    assert "Hi." in cli("check", "model=sft-lora", "data=rows.jsonl").out.partition("# First record")[2]


@pytest.mark.parametrize(("kind", "name"), [("ppo", "model-q4.safetensors"), ("sft-lora", "model.safetensors")])
def test_weights_that_a_user_put_beside_format_1s_result_stay(kind, name):
    unpack(1, kind)
    Path(kind, "model", name).write_text("mine")
    burnish.train(kind, steps=4)
    assert Path(kind, "model", name).read_text() == "mine" and not list(Path(kind).rglob("*.kept-*"))


def test_a_newer_format_is_refused(cli):
    unpack(FORMAT, "ppo")
    manifest = Path("ppo/checkpoints/step-3/manifest.json")
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": FORMAT + 1}))
    done = cli("train", "ppo", "steps=5")
    assert done.code == 2 and "Upgrade Burnish" in done.err
