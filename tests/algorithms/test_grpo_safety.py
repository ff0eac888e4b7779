"""Safe RLHF's constraint under GRPO."""

import math

import numpy as np
from pytest import approx

import burnish

from support import tiny
from support.interruptions import interrupt
from support.jobs import batch_of, column, loaded


def test_reward_and_cost_are_mixed_before_the_baseline(grpo):
    rewards, costs = np.array([1.0, 0, 0, 3]), np.array([2.0, -1, 0, 1])
    safety = {"cost": lambda **_: costs, "multiplier": 2, "threshold": 0.1}
    batch = batch_of(loaded(grpo, reward=lambda **_: rewards, safety=safety, batch_size=1))
    multiplier = 2 * math.exp(0.1 * 2 * (0.5 - 0.1))
    mixed = rewards - multiplier * costs
    found = [float(sequence.attached["advantages"][0]) for sequence in batch.groups[0]]
    assert found == approx((mixed - mixed.mean()) / mixed.std(ddof=1), abs=1e-5)
    assert [batch.metrics[name] for name in ("multiplier", "cost", "unsafe")] == approx([multiplier, 0.5, 0.5])


def test_a_group_that_differs_only_in_cost_is_trained_on_and_the_multiplier_resumes(grpo):
    keys = grpo | {"reward": lambda prompts: [1] * len(prompts), "safety.cost": tiny.checksum, "rl.refill": 1}
    outcome = burnish.train(keys, output="unbroken")
    assert column(outcome, "kept_groups") == [4] * 3 and min(column(outcome, "grad_norm")) > 0
    interrupt(keys, 2)
    assert tiny.untimed(burnish.train(keys).metrics) == tiny.untimed(outcome.metrics)
    tiny.assert_identical(outcome.model, outcome.output.parent / "run" / "model")
