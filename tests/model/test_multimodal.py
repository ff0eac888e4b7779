"""Checkpoints that also see, trained on text."""

import json
from pathlib import Path

import pytest
import torch
from pytest import approx
from torch.testing import assert_close

import burnish
from burnish.model.multimodal import is_in_tower

from support import tiny
from support.jobs import batch_of, loaded, sequences_of
from support.multimodal import MULTIMODAL, Seeing, make_multimodal


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.matrix)], ids=["whole", "lora"])
@pytest.mark.parametrize("name", MULTIMODAL)
def test_the_export_keeps_the_architecture_and_all_that_was_not_trained(offline, cli, name, lora):
    keys = offline | {"model": make_multimodal("base", name), "method": "sft", "lora": lora, "steps": 1}
    burnish.train(keys, optim={"lr": 1e-2, "weight_decay": 0.5})
    assert cli("export", "--merge", "run", "plain").code == 0
    before, after = (json.loads(Path(folder, "config.json").read_text()) for folder in ("base", "plain"))
    assert all(after[key] == before[key] for key in ("architectures", "model_type"))
    assert json.loads(Path("plain/preprocessor_config.json").read_text()) == {"patch_size": 4}

    before, after = tiny.weights(Path("base")), tiny.weights(Path("plain"))
    changed = {key for key, value in before.items() if not torch.equal(value, after[key])}
    assert after.keys() == before.keys() and any(map(is_in_tower, before))
    assert changed and not any(is_in_tower(key) or key.startswith("mtp.") for key in changed)

    run = loaded(keys, model="run", lora=lora and {}, output="next")
    assert run.policy.model.backend
    sequence, (network, report) = (
        sequences_of(batch_of(run))[0],
        Seeing.from_pretrained("plain", output_loading_info=True),
    )
    assert not report["missing_keys"]
    assert_close(
        run.policy.forward([[sequence]])[0].logprobs, tiny.logprobs_by_hand(network, sequence)[1], atol=1e-4, rtol=0
    )


@pytest.mark.parametrize("name", ["qwen3_vl", "mistral3"])
def test_a_model_without_a_class_for_text_samples(grpo, name):
    outcome = burnish.train(grpo, model=make_multimodal("base", name), steps=1)
    assert outcome.metrics[0]["logprob_gap"] == approx(0, abs=1e-3)


def test_a_reward_model_without_a_class_for_scores_keeps_its_language_head(offline):
    keys = offline | {"model": make_multimodal("base", "mistral3"), "method": "reward", "steps": 1}
    with pytest.raises(burnish.InputError, match="Give a reward model lm_coef"):
        burnish.train(keys)
    assert "score.weight" in tiny.weights(burnish.train(keys, lm_coef=0.1).model)
