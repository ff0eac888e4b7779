"""Compared runs are ranked, and advice fits the run."""

import re
from collections import defaultdict

import pytest

from burnish.config.loading import load_config
from burnish.reporting.ranking import rank
from burnish.reporting.remedies import memory_advice, time_advice


def config(*settings):
    return load_config({"model": "m", "data": "d"}, settings)


def lines(name, *values, **keys):
    return [{"step": step, name: value, **keys} for step, value in enumerate(values)]


def test_runs_are_ranked_by_the_evaluation_of_their_result():
    rl, steps = [config()] * 3, [lines("reward", 9)] * 3
    ranking = rank(rl, [lines("reward", 9, 1), lines("reward", 0, 3), lines("reward", 0, 2)], steps)
    assert ranking["rows"] == [[1, 3, 1], [2, 2, 1], [0, 1, 1]] and "evaluation" in ranking["basis"]
    keeps_best = config("method=sft", "eval.split=0.1", "checkpoint.best=loss")
    evaluations = [lines("loss", 0, 3, 2), lines("loss", 0, 1, 5)]
    assert rank([config("method=sft"), keeps_best], evaluations, steps[:2])["rows"] == [[1, 1, 1], [0, 2, 2]]


def test_figures_that_mean_different_things_are_not_compared():
    on_other_rows = [lines("reward", 9, fingerprint="a"), lines("reward", 1, fingerprint="b")]
    ranking = rank([config(), config("reward=boxed")], on_other_rows, [lines("reward", 0, 2), lines("reward", 2, 2)])
    assert ranking["rows"] == [[1, 2, 1], [0, 1, 1]]
    assert "training steps" in ranking["basis"] and "rewards differ" in ranking["basis"]
    assert rank([config("method=sft"), config("method=dpo")], [[], []], [lines("loss", 1)] * 2)["rows"] == []


@pytest.mark.parametrize(
    "settings",
    [
        "method=dpo",
        "method=sft recompute=true lora={} quantize=nf4 parallel.offload=[optimizer,idle]",
        "method=ppo critic.model=head parallel.data=2 parallel.shard=optimizer",
        "method=grpo rollout.engine=vllm rollout.workers=1 rollout.max_staleness=1",
    ],
)
def test_every_advised_setting_is_accepted_and_changes_the_run(settings):
    run = config(*settings.split())
    phases = ["infer", "train", "update", "evaluate", "save", *(["sample", "score", "sync"] * run.is_online)]
    parts = ["weights", "gradients and optimizer", "reference", "critics and reward models", "activations"]
    advice = [time_advice(run, phase) for phase in phases]
    advice += [memory_advice(run, defaultdict(int, {part: 1})) for part in parts]
    advised = set(re.findall(r"[\w.]+=(?:\{\}|[a-z0-9]+)", " ".join(advice)))
    assert len(advised) >= 2
    for setting in advised:
        needed = ["rollout.workers=1"] if "max_staleness" in setting else []
        assert config(*settings.split(), *needed, setting) != run, setting
