import json
from itertools import combinations

import numpy as np
import pytest
from pytest import approx

from burnish.objectives.estimates import interval, pass_at, pass_rates

from support import tiny


@pytest.mark.parametrize(("k", "right"), [(1, 2), (2, 1), (3, 2), (4, 0), (5, 1)])
def test_pass_at_k_is_the_share_of_subsets_with_a_right_answer(k, right):
    assert pass_at(k, 5, right) == approx(np.mean([min(own) < right for own in combinations(range(5), k)]))


def test_intervals():
    assert interval([1] * 81 + [0] * 182) == approx((0.2553, 0.3662), abs=1e-4)  # Newcombe's example of Wilson's
    assert interval([1.0, 2.0, 3.0, 6.0]) == approx(
        (3 - 1.96 * (14 / 3) ** 0.5 / 2, 3 + 1.96 * (14 / 3) ** 0.5 / 2), abs=1e-3
    )
    summary = pass_rates([[True, False, False], [False, False, False], [True, True, False]])
    assert [summary[f"pass@{k}"] for k in (1, 2, 3)] == approx([1 / 3, 5 / 9, 2 / 3])


def test_two_models_are_compared_on_the_same_prompts(tmp_path, grpo, offline, cli):
    other, keys = tiny.make_model(tmp_path / "other", seed=1), grpo | {"eval.samples": 2, "eval.passing": 0.5}
    first, second, same = (
        json.loads(cli("eval", keys, own).out)
        for own in ({"eval.against": other}, {"model": other}, {"eval.against": grpo["model"]})
    )
    assert (first["against/reward"], first["against/pass@2"]) == (second["reward"], second["pass@2"])
    assert first["difference_low"] < first["difference"] == approx(first["reward"] - second["reward"])
    assert first["reward_low"] < first["reward"] < first["reward_high"]
    assert (same["difference_low"], same["difference_high"]) == (0, 0)
    losses = json.loads(cli("eval", offline, "method=sft", {"eval.against": other}).out)
    assert losses["difference"] == approx(losses["loss"] - losses["against/loss"])
    assert "burnish eval" in cli("train", offline, "method=sft", {"eval.against": other}).err
