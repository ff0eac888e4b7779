import math
from pathlib import Path
from typing import get_args

import pytest
import tiny
from servers import serving

import burnish
from burnish.config.files import read_config_file
from burnish.config.functions import load_function
from burnish.config.methods import Method

EXAMPLES = Path(__file__).parents[1] / "examples"
ORDER = ["pretrain", "sft", "sft-lora", "reward", "dpo", "rrhf", "stable_alignment", "ppo", "grpo"]


def test_the_examples_chain_from_nothing_on_a_tiny_tokenizer(llama):
    assert sorted([*ORDER, "extending"]) == sorted(path.stem for path in EXAMPLES.glob("*.yaml"))
    assert {read_config_file(EXAMPLES / f"{name}.yaml")["method"] for name in ORDER} == set(get_args(Method))
    Path("examples").symlink_to(EXAMPLES)
    Path("shape.json").write_text((EXAMPLES / "small-llama.json").read_text().replace("49152", "260"))
    pretrained = {"model": "runs/pretrain/model"}
    changes = {"pretrain": {"model": "shape.json", "tokenizer": llama}, "sft": pretrained, "sft-lora": pretrained}
    for name in ORDER:
        if name == "ppo":
            with serving("model:runs/reward/model") as url:
                outcome = burnish.train("examples/ppo.yaml", steps=2, reward=url, critic={"head_start": 0})
            local = burnish.train("examples/ppo.yaml", steps=1, reward="model:runs/reward/model", output="local")
            assert local.evaluations[0]["reward"] == pytest.approx(outcome.evaluations[0]["reward"], abs=1e-6)
        else:
            outcome = burnish.train(f"examples/{name}.yaml", steps=2, **changes.get(name, {}))
        assert all(math.isfinite(line["loss"]) and line["grad_norm"] > 0 for line in outcome.metrics), name


def test_a_custom_layout_reward_and_objective(llama):
    Path("examples").symlink_to(EXAMPLES)
    outcome = burnish.train("examples/extending.yaml", model=llama, steps=2)
    samples = tiny.read_jsonl(outcome.output / "samples.jsonl")
    assert {(sample["prompt"], sample["answer"]) for sample in samples} > {("What is 9 + 5 + 1?", 15)}
    assert all(line["loss"] == line["imitation_loss"] > 0 and "reward/closeness" in line for line in outcome.metrics)
    assert load_function("examples/extending.py:closeness", "")(["it is 7", "9", "no"], [7] * 3) == [1, 1 / 3, 0]
