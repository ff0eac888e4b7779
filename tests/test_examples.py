import math
from pathlib import Path
from typing import get_args

import pytest

import burnish
from burnish.config.files import read_config_file
from burnish.config.functions import load_function
from burnish.config.loading import load_config
from burnish.config.methods import Method
from burnish.training.job import Job

from support import tiny
from support.servers import serving

EXAMPLES = Path(__file__).parents[1] / "examples"
ORDER = ["pretrain", "sft", "sft-lora", "reward", "dpo", "kto", "rrhf", "stable_alignment", "ppo", "grpo", "distill"]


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


def test_the_agent_example_trains_with_its_tool_and_evaluates_without(tmp_path, capsys):
    model = tiny.make_model(tmp_path / "long", max_position_embeddings=1024)
    load_function(f"{EXAMPLES}/agent.py:main", "")(model=model, sft_steps=1, rl_steps=1, held_out=2)
    assert "0.00 without the tool" in capsys.readouterr().out
    assert all("messages" in sample for sample in tiny.read_jsonl(Path("runs/agent-0/rl/samples.jsonl")))
    [alone] = Path("runs/agent-0/rl").glob("eval_samples-*.jsonl")
    assert not any("messages" in sample for sample in tiny.read_jsonl(alone))


def _said(role, text, *replies, **more):
    return {"role": role, "text": text, "replies": list(replies), **more}


_FOLLOW_UP = _said("prompter", "r", _said("assistant", "d", rank=1), _said("assistant", "c", rank=0))
_TREE = _said("prompter", "q", _said("assistant", "b", rank=1), _said("assistant", "a", _FOLLOW_UP, rank=0))
_VOTES = {"annotator1": 2, "annotator2": 0, "annotator3": 2}
_PREDICTIONS = {f"prediction {number}": text for number, text in enumerate("bcad", 1)}


@pytest.mark.parametrize(
    ("layout", "row", "best"),
    [
        ("ranked_replies", {"prompt": _TREE}, ["u:qa:a", "u:qa:au:ra:c"]),
        ("majority_vote", {"instruction": "q", "input": "", "response1": True, "response2": "a", **_VOTES}, ["u:qa:a"]),
        (
            "most_wins",
            {"question": "q", "passages": [["Title", "Text."]], "preference": [1, 2, 0, 2, 1, 1], **_PREDICTIONS},
            ["u:Title Text.\n\nqa:a"],
        ),
    ],
)
def test_the_layouts_of_public_datasets_rank_the_right_answer_first(llama, layout, row, best):
    data = {"path": [row], "layout": f"{EXAMPLES}/layouts.py:{layout}"}
    job = Job(load_config({"model": llama, "method": "dpo", "data": data}))
    assert [job.template.decode(max(group, key=lambda s: s.score).ids) for group in job.data] == best
