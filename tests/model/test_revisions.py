"""Hub models at a revision, from a cache that the test fills: `main` and the tag `v1` have different weights."""

import json
import math
from pathlib import Path

import datasets
import huggingface_hub
import pytest
from pytest import approx
from torch.testing import assert_close

import burnish

from support import tiny
from support.interruptions import interrupt
from support.jobs import loaded

MAIN, TAGGED = "a" * 40, "b" * 40
AT_V1 = {"model": "org/tiny", "revision": "v1"}


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (repository := tmp_path / "hub" / "models--org--tiny").joinpath("refs").mkdir(parents=True)
    for seed, (name, commit) in enumerate({"main": MAIN, "v1": TAGGED}.items()):
        tiny.make_model(repository / "snapshots" / commit, seed=seed)
        (repository / "refs" / name).write_text(commit)
    return repository


def test_the_policy_the_reference_and_the_critic_start_from_the_revision(grpo, cache):
    run = loaded(grpo | AT_V1, method="ppo", kl=0.1, critic={"model": "policy"})
    expected = tiny.weights(cache / "snapshots" / TAGGED)["model.embed_tokens.weight"]
    assert len(run.run.engines) == 3 and run.job.policy.spec.path == f"org/tiny@{TAGGED}"  # which workers are given
    for engine in run.run.engines.values():
        assert_close(engine.model.network.get_input_embeddings().weight, expected)


def test_an_adapter_and_its_run_keep_the_commit_when_the_tag_moves(offline, cli, cache):
    keys = offline | AT_V1 | {"method": "dpo", "lora.rank": 2, "steps": 2, "eval_data": offline["data"]}
    expected = burnish.train(keys, model=cache / "snapshots" / TAGGED, revision=None, output="local")
    interrupt(keys, 1)
    (cache / "refs" / "v1").write_text(MAIN)
    with pytest.raises(burnish.InputError, match=f"revision was '{TAGGED}' and is now '{MAIN}'"):
        burnish.train(keys)
    outcome = burnish.train(keys, revision=TAGGED)
    tiny.assert_identical(outcome.model, expected.model)
    loss = json.loads(cli("eval", "run").out)["loss"]
    assert loss == approx(outcome.evaluations[-1]["loss"], abs=1e-5) and loss != approx(math.log(2), abs=1e-4)

    assert cli("export", "run", "adapter").code == 0
    settings = json.loads(Path("adapter/adapter_config.json").read_text())
    assert (settings["base_model_name_or_path"], settings["revision"]) == ("org/tiny", TAGGED)
    assert "base_model: org/tiny\n" in Path("adapter/README.md").read_text()
    assert_close(tiny.load("adapter").network.state_dict(), tiny.load(str(expected.model)).network.state_dict())


@pytest.mark.parametrize("key", ["teacher", "tokenizer"])
def test_other_hub_models_keep_their_commit_too(offline, cache, key):
    keys = offline | {"method": "distill", "teacher": offline["model"], key: "org/tiny@v1", "steps": 1}
    burnish.train(keys)
    burnish.train(keys, steps=2)
    (cache / "refs" / "v1").write_text(MAIN)
    with pytest.raises(burnish.InputError, match=f"{key} was 'org/tiny@{TAGGED}' and is now 'org/tiny@{MAIN}'"):
        burnish.train(keys, steps=3)
    assert burnish.train(keys | {key: f"org/tiny@{TAGGED}"}, steps=3).step == 3


def test_a_revision_that_cannot_apply_is_refused(offline, cli, cache):
    for settings, message in [
        (AT_V1 | {"revision": "v2"}, "no model 'org/tiny' at 'v2'"),
        ({"revision": "v1"}, "revision is for a hub id"),
        ({"data": f"{{path: {offline['data']}, revision: v1}}"}, "revision is for a hub dataset"),
    ]:
        done = cli("check", offline | settings, "method=sft")
        assert done.code == 2 and message in done.err


def test_a_datasets_revision_goes_to_the_library(offline, monkeypatch):
    def load_dataset(path, name=None, *, revision=None, **_):
        return datasets.Dataset.from_list([{"prompt": path, "completion": "!"}] * {"v1": 3, None: 5}[revision])

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    assert len(loaded(offline, method="sft", data={"path": "org/rows", "revision": "v1"}).job.data) == 3
